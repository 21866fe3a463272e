//! MPI's predefined operators, on packed elements of any alignment.

use zerocopy::{FromBytes, Immutable, IntoBytes, TryFromBytes};

#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes)]
#[repr(u8)]
pub enum Operator {
    Sum,
    Replace,
    None,
    Max,
    Min,
    Product,
    And,
    Or,
    Xor,
    LogicalAnd,
    LogicalOr,
    LogicalXor,
    MaxLocation,
    MinLocation,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Element {
    /// One of the three below, or from `FOREIGN` up the host's own number for a type.
    pub kind: u8,
    /// Packed, and above zero.
    pub len: u8,
}

impl Element {
    pub const SIGNED: u8 = 0;
    pub const UNSIGNED: u8 = 1;
    pub const FLOAT: u8 = 2;
    pub const FOREIGN: u8 = 3;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reduction {
    pub operator: Operator,
    pub element: Element,
}

/// Combines the first bytes into the second, for the types that only the host knows: pairs, complex and long doubles.
pub type ForeignReducer = fn(Reduction, &[u8], &mut [u8]);

#[inline(always)]
fn each<T: FromBytes + IntoBytes + Immutable>(from: &[u8], into: &mut [u8], combine: impl Fn(T, T) -> T) {
    let read = |bytes: &[u8]| T::read_from_bytes(bytes).expect("an element's bytes");
    for (from, into) in from.chunks_exact(size_of::<T>()).zip(into.chunks_exact_mut(size_of::<T>())) {
        into.copy_from_slice(combine(read(into), read(from)).as_bytes());
    }
}

macro_rules! integers {
    ($type:ty, $operator:expr, $from:expr, $into:expr) => {
        match $operator {
            Operator::Sum => each($from, $into, <$type>::wrapping_add),
            Operator::Product => each($from, $into, <$type>::wrapping_mul),
            Operator::Max => each($from, $into, <$type>::max),
            Operator::Min => each($from, $into, <$type>::min),
            Operator::LogicalAnd => each($from, $into, |a: $type, b| (a != 0 && b != 0).into()),
            Operator::LogicalOr => each($from, $into, |a: $type, b| (a != 0 || b != 0).into()),
            Operator::LogicalXor => each($from, $into, |a: $type, b| ((a != 0) != (b != 0)).into()),
            _ => {}
        }
    };
}

macro_rules! floats {
    ($type:ty, $operator:expr, $from:expr, $into:expr) => {
        match $operator {
            Operator::Sum => each($from, $into, |a: $type, b| a + b),
            Operator::Product => each($from, $into, |a: $type, b| a * b),
            Operator::Max => each($from, $into, |a: $type, b| if a > b { a } else { b }),
            Operator::Min => each($from, $into, |a: $type, b| if a < b { a } else { b }),
            _ => {}
        }
    };
}

impl Reduction {
    /// Both hold the same whole number of elements. MPI has refused an operator that does not suit the type.
    pub(crate) fn apply(self, foreign: ForeignReducer, from: &[u8], into: &mut [u8]) {
        apply(self, foreign, from, into);
    }
}

/// Wider vectors keep more of a far core's lines on their way at once.
#[multiversion::multiversion(targets("x86_64+avx2"))]
fn apply(reduction: Reduction, foreign: ForeignReducer, from: &[u8], into: &mut [u8]) {
    match (reduction.operator, reduction.element.kind, reduction.element.len) {
        (Operator::None, ..) => {}
        (Operator::Replace, ..) => into.copy_from_slice(from),
        (Operator::And, ..) => each(from, into, |a: u8, b| a & b),
        (Operator::Or, ..) => each(from, into, |a: u8, b| a | b),
        (Operator::Xor, ..) => each(from, into, |a: u8, b| a ^ b),
        (operator, Element::SIGNED, 1) => integers!(i8, operator, from, into),
        (operator, Element::SIGNED, 2) => integers!(i16, operator, from, into),
        (operator, Element::SIGNED, 4) => integers!(i32, operator, from, into),
        (operator, Element::SIGNED, 8) => integers!(i64, operator, from, into),
        (operator, Element::UNSIGNED, 1) => integers!(u8, operator, from, into),
        (operator, Element::UNSIGNED, 2) => integers!(u16, operator, from, into),
        (operator, Element::UNSIGNED, 4) => integers!(u32, operator, from, into),
        (operator, Element::UNSIGNED, 8) => integers!(u64, operator, from, into),
        (operator, Element::FLOAT, 4) => floats!(f32, operator, from, into),
        (operator, Element::FLOAT, 8) => floats!(f64, operator, from, into),
        _ => foreign(reduction, from, into),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reduced<T: IntoBytes + FromBytes + Immutable>(
        operator: Operator,
        kind: u8,
        mut into: [T; 2],
        from: [T; 2],
    ) -> [T; 2] {
        let element = Element { kind, len: size_of::<T>() as u8 };
        Reduction { operator, element }.apply(|_, _, _| unreachable!(), from.as_bytes(), into.as_mut_bytes());
        into
    }

    #[test]
    fn small_integers_wrap_and_signs_count() {
        assert_eq!(reduced(Operator::Sum, Element::SIGNED, [100i8, -100], [100, -100]), [-56, 56]);
        assert_eq!(reduced(Operator::Max, Element::SIGNED, [-1i16, 5], [1, 4]), [1, 5]);
        assert_eq!(reduced(Operator::Max, Element::UNSIGNED, [u16::MAX, 5], [1, 6]), [u16::MAX, 6]);
        assert_eq!(reduced(Operator::LogicalXor, Element::SIGNED, [2i32, 0], [3, 7]), [0, 1]);
        assert_eq!(reduced(Operator::Product, Element::FLOAT, [1.5f64, -2.0], [2.0, 4.0]), [3.0, -8.0]);
    }
}
