//! Engines on several pretend nodes in one process. Each test runs itself again under `tests/hca-model/run`.

/// Declares tests whose bodies run under the model with the given options.
macro_rules! model_tests {
    ($(#[on($options:expr)] fn $name:ident() $body:block)*) => {$(
        #[test]
        fn $name() {
            crate::model::run(concat!(module_path!(), "::", stringify!($name)), &$options, || $body);
        }
    )*};
}

mod choice;
mod failures;
#[allow(unsafe_code)]
mod heap;
mod model;
mod neighbours;
mod nodes;
mod polling;
mod rails;
mod scale;
mod tags;
mod wrong_port;
