//! Tests that need a card. Each runs itself again, in a process of its own, under `tests/hca-model/run`.
//!
//! With `RUSTMX_TEST_CARD=real`, those in `anywhere` use the machine's own first port instead.

/// Declares tests whose bodies run once for each list of the model's options.
macro_rules! card_tests {
    ($(#[on($($options:expr),+)] fn $name:ident() $body:block)*) => {$(
        #[test]
        fn $name() {
            crate::launch::run(concat!(module_path!(), "::", stringify!($name)), &[$($options),+], || $body);
        }
    )*};
}

mod job;
#[allow(unsafe_code)]
mod launch;
#[allow(unsafe_code)]
mod memory;

mod anywhere {
    mod failures;
    mod frames;
    mod reads;
    mod windows;
}

mod model {
    mod costs;
    mod faults;
    mod locked;
    mod offloads;
    mod ports;
    mod silence;
    mod slow_peers;
    mod windows;
}
