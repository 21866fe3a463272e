//! The types that a message may be a slice of.

use zerocopy::{FromBytes, Immutable, IntoBytes};

/// A type that is sent as its bytes: it has no padding and no pointer, and any bytes are a valid value.
///
/// Integers, floats and arrays of them are elements. So is a struct of your own that derives the three traits of
/// `zerocopy` 0.8. Nothing is converted, so both ranks must lay the type out alike.
///
/// ```
/// #[derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable)]
/// #[repr(C)]
/// struct Particle {
///     position: [f64; 3],
///     id: u64,
/// }
///
/// fn is_element<T: rustmx::Element>() {}
/// is_element::<Particle>();
/// ```
pub trait Element: FromBytes + IntoBytes + Immutable {}

impl<T: FromBytes + IntoBytes + Immutable> Element for T {}

/// An element of no size does not compile, since no length would say how many were sent.
pub fn size<T: Element>() -> usize {
    const { assert!(size_of::<T>() > 0, "an element must have a size") };
    size_of::<T>()
}
