//! What the benchmarks of rustmx's parts share.

use std::time::Duration;

use criterion::Criterion;

/// There are many cases, and each settles within milliseconds.
pub fn quick() -> Criterion {
    let criterion = Criterion::default().sample_size(20).nresamples(2000);
    criterion.warm_up_time(Duration::from_millis(20)).measurement_time(Duration::from_millis(100))
}
