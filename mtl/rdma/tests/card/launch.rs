//! Puts a card under a test, and talks to the model of one.

use std::env;
use std::ffi::{CStr, CString, c_char};
use std::process::Command;

pub const IB: &str = "--device ib";
pub const ROCE: &str = "--device roce";

const INSIDE: &str = "RUSTMX_TEST_INSIDE";

pub fn is_real() -> bool {
    env::var("RUSTMX_TEST_CARD").is_ok_and(|card| card == "real")
}

pub fn run(path: &str, option_lists: &[&str], body: fn()) {
    if env::var_os(INSIDE).is_some() {
        return body();
    }
    let (_, name) = path.split_once("::").unwrap();
    assert!(!is_real() || name.starts_with("anywhere::"), "{name} needs the model; select `anywhere::`");
    for options in &option_lists[..if is_real() { 1 } else { option_lists.len() }] {
        let model = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/hca-model/run");
        let mut command = Command::new(if is_real() { "env" } else { model });
        command.args(options.split(' ').filter(|_| !is_real())).args(["timeout", "200"]);
        command.arg(env::current_exe().unwrap()).args(["--exact", name, "--nocapture"]).env(INSIDE, "1");
        let output = command.output().unwrap();
        let [stdout, stderr] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
        assert!(
            output.status.success() && stdout.contains(" 1 passed"),
            "{options}: {}\n{stdout}{stderr}",
            output.status
        );
    }
}

fn call<T>(function: &CStr, argument: &str) -> T {
    let argument = CString::new(argument).unwrap();
    // SAFETY: each caller names a function of the model that takes a string and returns a `T`.
    unsafe {
        let function = libc::dlsym(libc::RTLD_DEFAULT, function.as_ptr());
        assert!(!function.is_null(), "the model is not loaded");
        std::mem::transmute::<*mut libc::c_void, extern "C" fn(*const c_char) -> T>(function)(argument.as_ptr())
    }
}

pub fn control(line: &str) {
    assert_eq!(call::<i32>(c"hca_model_control", line), 0, "{line}");
}

pub fn card_counter(name: &str) -> u64 {
    call::<i64>(c"hca_model_counter", name).try_into().expect(name)
}
