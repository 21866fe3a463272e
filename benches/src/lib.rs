//! Benchmarks of rustmx's parts. They are all in `benches/`.
