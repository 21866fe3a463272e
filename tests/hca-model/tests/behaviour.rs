//! The cases of `programs/behaviour.c` and `programs/processes.c`, which check themselves.

mod support;

use support::{RIG, run};

const STEPPED: &str = "--step manual --device ib --device ib";
const ROCE: &str = "--step manual --device roce --device roce";

macro_rules! cases {
    ($($case:ident: $($options:expr),+;)*) => {$(
        #[test]
        fn $case() {
            $(run(&$options, &[&RIG, stringify!($case)]).passed();)+
        }
    )*};
}

fn with(more: &str) -> String {
    format!("{STEPPED} {more}")
}

cases! {
    rc_64: STEPPED, ROCE, with("--lag-rate 50%");
    rc_128: STEPPED;
    dc_64: STEPPED, ROCE;
    dc_128: STEPPED;
    ud_128: STEPPED, ROCE, "--step manual --device grh --device grh";
    thread_domain: STEPPED;
    compact_vector: STEPPED;
    write_and_read: STEPPED;
    split_lists: STEPPED;
    huge_read: STEPPED;
    reads_buffer_late: STEPPED;
    last_wqe_event: STEPPED;
    srq_limit_event: STEPPED;
    flush_on_error: STEPPED;
    solicited_event: STEPPED;
    waits_for_receive: STEPPED;
    rnr_fault: with("--fault rnr=1");
    retry_fault: with("--fault retry-exceeded@2");
    dead_peer_fault: with("--fault dead-peer@2");
    port_fault: with("--fault port-down@2");
    short_outage: STEPPED;
    unreachable: "--step manual --retry-time 5ms --device ib --device fabric=1",
        "--step manual --retry-time 5ms --device ib --device down";
    aborted_receive: with("--lag 1h --lag-rate 1");
    third_registration_fails: "--fault reg-fail@3", "--memlock 2112k";
    registration_needs_pages: "";
    no_dc: "--device no-dc";
    gid_table: ROCE;
    sandboxed_sleeper: "";
    forks: "";
    paused: "";
    uncached_doorbells: STEPPED;
    no_blueflame: "--device no-bf";
    killed_peer: STEPPED;
    racing_threads: "";
}

fn printed(case: &str, options: &str) -> String {
    run(&with(options), &[&RIG, case]).passed().stdout
}

#[test]
fn dcis_overtake_one_another_as_the_seed_says() {
    let order = |seed| printed("overtaking", &format!("--lag-rate 0.3 --seed {seed}"));
    assert_eq!(order(1), order(1));
    assert_ne!(order(1), order(2));
}

#[test]
fn datagram_faults_strike_where_they_are_told() {
    let arrivals = |options| printed("numbered_datagrams", options);
    assert_eq!(arrivals(""), "123456");
    assert_eq!(arrivals("--fault ud-loss@2 --fault ud-loss@5"), "1346");
    assert_eq!(arrivals("--fault ud-duplicate@3"), "1234563");
    assert_eq!(arrivals("--fault ud-reorder@1"), "234561");
}

#[test]
fn datagram_faults_follow_the_seed() {
    let arrivals =
        |seed| printed("numbered_datagrams", &format!("--fault ud-loss=30% --fault ud-reorder=0.5 --seed {seed}"));
    assert_eq!(arrivals(1), arrivals(1));
    assert_ne!(arrivals(1), arrivals(2));
}
