use crate::check::one_core;
use crate::{command, fields, finish, run};

#[test]
fn json_keeps_its_names_and_no_bar_is_drawn_without_a_terminal() {
    let perf = run("perf --json --sizes '0, 100K' --time 0.002 --via './ssh plain'", 0);
    assert_eq!(perf.stderr, "");
    let perf = perf.json();
    assert_eq!((fields(&perf).as_str(), &perf["transport"]), ("results transport version", &"shm".into()));
    let long = &perf["results"][1];
    assert_eq!(fields(long), "bytes bytes_per_second latency_us messages_per_second");
    let figure = |name: &str| long[name].as_f64().unwrap();
    assert!(figure("bytes") == 102_400.0 && figure("latency_us") > 0.0);
    assert!((figure("bytes_per_second") / figure("messages_per_second") - 102_400.0).abs() < 1.0);
}

#[test]
fn one_core_gives_a_table_and_a_warning() {
    let perf = finish(&mut command(&["taskset", "-c", &one_core()], "perf --sizes 8,64k --time 0.002"), 0);
    perf.says("share one core").says(" on shm\n").says("latency (us)  messages/s").says("\n64 KiB ");
}

#[test]
fn a_terminal_gets_a_progress_bar() {
    let terminal =
        ["sh", "-c", r#"TERM=xterm PROGRAM=$3 script -qec '"$PROGRAM" perf --sizes 8,9 --time 0.002' /dev/null"#, "sh"];
    finish(&mut command(&terminal, ""), 0).says("9 B on shm").says("1/2");
}

#[test]
fn it_says_why_it_cannot_measure() {
    run("perf --sizes 8 --time 0.002 --via './ssh other-node'", 0).says(" on tcp\n");
    run("perf --set transports=shm --via './ssh other-node'", 1)
        .says("is unreachable")
        .says("shm: it is on another node");
    run("perf --time 30", 1).says("--timeout must be at least");
}
