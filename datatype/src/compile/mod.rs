//! From a description to kernels: `measure` checks it, `simplify` and `patterns` rewrite it, and `choose` picks
//! a kernel for each shape that is left.

mod choose;
mod measure;
mod patterns;
mod simplify;

pub(crate) use choose::Chooser;
pub(crate) use measure::Measure;
pub(crate) use simplify::simplify;
