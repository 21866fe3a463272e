//! The public API on the software card: `cargo test -p rustmx --test endpoint_on_card`.

mod support;

use std::process::Command;

use support::a_dead_peer_fails_alone;

/// Runs itself again with a card present.
#[test]
fn a_dead_peer_on_the_model() {
    if std::env::var_os("HCA_MODEL").is_some() {
        return ["rc_mlx5", "dc_mlx5", "rc_verbs"].into_iter().for_each(a_dead_peer_fails_alone);
    }
    let mut model = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/hca-model/run"));
    model.args(["--retry-time", "200ms"]).arg(std::env::current_exe().unwrap());
    let output = model.args(["--exact", "a_dead_peer_on_the_model"]).output().unwrap();
    assert!(output.status.success() && String::from_utf8_lossy(&output.stdout).contains(" 1 passed"), "{output:?}");
}
