//! The cases in `programs` that break no rule, which check themselves.

mod support;

use support::{RIG, run};

const STEPPED: &str = "--step manual --device ib --device ib";
const ROCE: &str = "--step manual --device roce --device roce";
const ROUTED: &str = "--step manual --device roce --device roce,subnet=1";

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
    rc_64: STEPPED, ROCE, ROUTED, with("--lag-rate 50%");
    rc_128: STEPPED;
    dc_64: STEPPED, ROCE, ROUTED;
    dc_128: STEPPED;
    ud_128: STEPPED, ROCE, ROUTED, "--step manual --device grh --device grh";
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
        "--step manual --retry-time 5ms --device ib --device down",
        "--step manual --retry-time 5ms --device roce,gateway --device roce,gateway,fabric=1";
    no_next_hop: "--device roce --device roce,fabric=1", "--device roce,gateway --device roce,fabric=1,subnet=0";
    link_local_is_not_routed: "--device roce,no-ip --device roce,no-ip,subnet=1";
    stray_datagram: "--step manual --device lid=1 --device lid=2 --device lid=2,fabric=1,subnet=0";
    wrong_class: "--step manual --device roce,tclass=96 --device roce";
    aborted_receive: with("--lag 1h --lag-rate 1");
    third_registration_fails: "--fault reg-fail@3";
    queues_and_regions_share_the_limit: "--memlock 3m";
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
    standard_atomics: STEPPED;
    masked_atomics: STEPPED;
    late_write: with("--fault late-write=1");
    write_overtakes_read: with("--fault overtake=1");
    bus_atomics_overtake: "--step manual --device pci-atomics --fault overtake=1";
    dmabuf: STEPPED;
    on_demand: "--step manual --device odp --memlock 4m";
    no_paging_or_dmabuf: "--device no-dmabuf";
    eager_matches: STEPPED;
    dormant_until_counted: STEPPED;
    rendezvous: STEPPED;
}

#[test]
fn a_port_tells_its_rate_its_lids_and_its_cores() {
    let script = "ibv_devinfo -v; cd $SYSFS_PATH/class/infiniband/mlx5_0; cat device/local_cpus tc/1/traffic_class";
    let said = run("--device rate=200,lid=9,sm-lid=4,cpus=31-33,tclass=96", &["sh", "-c", script]).passed().stdout;
    let said = said.split_whitespace().collect::<Vec<_>>().join(" ");
    for words in ["sm_lid: 4 port_lid: 9", "4X (2) active_speed: 50.0 Gbps", "00000003,80000000 Global tclass=96"] {
        assert!(said.contains(words), "{words} is not in {said}");
    }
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
