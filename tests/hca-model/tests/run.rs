//! The promises of `run` itself.

mod support;

use std::io::{BufRead, BufReader, Read};
use std::process::Stdio;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use support::{RIG, command, run};

#[test]
fn passes_on_the_status() {
    assert_eq!(run("", &["sh", "-c", "exit 7"]).status, Some(7));
    assert_eq!(run("", &["sh", "-c", "kill -9 $$"]).status, Some(137));
    let missing = run("", &["no such program"]);
    assert!(missing.status == Some(125) && missing.stderr.contains("cannot run no such program"));
}

#[test]
fn explains_bad_options() {
    for (options, remedy) in [
        ("--device mtu=1500", "256, 512, 1024, 2048 or 4096"),
        ("--device ethernet", "none of ib, roce"),
        ("--device max-msg=2g", "from 1 to 1g"),
        ("--fault loss=1", "ud-loss, ud-duplicate"),
        ("--fault rnr=2", "like 0.05 or 5%"),
        ("--fault rnr@0", "counts from 1"),
        ("--memlock lots", "like 64k"),
        (&"--device ib ".repeat(33), "at most 32"),
    ] {
        let outcome = run(options, &["true"]);
        assert!(outcome.status != Some(0) && outcome.stderr.contains(remedy), "{options}: {}", outcome.stderr);
    }
}

#[test]
fn a_process_chooses_its_devices() {
    let seen = |choice: &str| {
        let text = run("--device ib --device RoCE --device ib", &["env", choice, "ibv_devices"]).passed().stdout;
        [0, 1, 2].map(|index| text.contains(&format!("mlx5_{index}")))
    };
    assert_eq!(seen("OTHER=1"), [true; 3]);
    assert_eq!(seen("HCA_MODEL_DEVICES=mlx5_2, MLX5_0"), [true, false, true]);
    assert_eq!(seen("HCA_MODEL_DEVICES=none"), [false; 3]);
}

#[test]
fn a_rank_may_have_namespaces_of_its_own() {
    run("", &["unshare", "-rnupf", &RIG, "sandboxed_sleeper"]).passed();
}

#[test]
fn a_shell_controls_the_card() {
    let script = r#""$HCA_MODEL" ctl port-down mlx5_0; ibv_devinfo; "$0" paused 2>&1 &
        until [ "$("$HCA_MODEL" ctl counter mlx5_0.wr_write)" = 2 ]; do sleep 0.01; done; "$HCA_MODEL" ctl counter nope"#;
    let outcome = run("", &["sh", "-c", script, &RIG]);
    assert!(outcome.stdout.contains("PORT_DOWN") && outcome.stderr.contains("no counter is named 'nope'"));
}

#[test]
fn the_manual_lists_every_counter() {
    let table = run("", &["sh", "-c", r#""$HCA_MODEL" ctl counters"#]).passed().stdout;
    let names: Vec<_> =
        table.lines().filter(|line| !line.contains('.')).filter_map(|line| line.split(' ').next()).collect();
    assert!(names.contains(&"qps"));
    for name in names {
        assert!(include_str!("../../../docs/contributing/hca-model.md").contains(&format!("`{name}`")), "{name}");
    }
}

#[test]
fn leaves_nothing_behind() {
    let endings = [
        ("setsid sleep 400 & echo $PPID", None),
        ("sleep 400 & echo $PPID; wait", Some(Signal::TERM)),
        ("echo $PPID; exec sleep 400", Some(Signal::KILL)),
    ];
    for (script, signal) in endings {
        let folder = tempfile::tempdir().unwrap();
        let mut child = command(&[])
            .env("TMPDIR", folder.path())
            .args(["sh", "-c", script])
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let (mut output, mut card) = (BufReader::new(child.stdout.take().unwrap()), String::new());
        output.read_line(&mut card).unwrap();
        if let Some(signal) = signal {
            kill_process(Pid::from_raw(card.trim().parse().unwrap()).unwrap(), signal).unwrap();
        }
        // The pipe closes when the last process that holds it has ended.
        let started = Instant::now();
        output.read_to_end(&mut Vec::new()).unwrap();
        child.wait().unwrap();
        while folder.path().read_dir().unwrap().next().is_some() && started.elapsed().as_secs() < 60 {
            std::thread::sleep(Duration::from_millis(10));
        }
        assert!(started.elapsed().as_secs() < 60, "{script}");
    }
}
