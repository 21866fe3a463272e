//! The command and all that it starts. None of it outlives the card.

use std::error::Error;
use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use rustix::process::{self, Pid, Signal, WaitId, WaitIdOptions, WaitOptions};
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGTERM};

pub const PRELOAD: &str = "libhca_model_preload.so";
/// Between SIGTERM and SIGKILL. mpirun takes about two seconds to stop its ranks and remove its files.
const GRACE: Duration = Duration::from_secs(4);

pub struct Job {
    leader: Pid,
    status: Option<u8>,
    /// Removes the run's folder when its input closes, which it does even if this process is killed.
    janitor: Child,
    child_ended: Arc<AtomicBool>,
    signal: Arc<AtomicUsize>,
    ending_since: Option<Instant>,
    warned: Vec<Pid>,
}

impl Job {
    pub fn start(command: &[OsString], folder: &Path) -> Result<Self, Box<dyn Error>> {
        let (child_ended, signal) = (Arc::default(), Arc::default());
        signal_hook::flag::register(SIGCHLD, Arc::clone(&child_ended))?;
        for number in [SIGHUP, SIGINT, SIGTERM] {
            signal_hook::flag::register_usize(number, Arc::clone(&signal), number as usize)?;
        }
        // Orphans stay our descendants, so that we can end them, and so that Yama lets us reach their memory.
        process::set_child_subreaper(Some(process::getpid()))?;

        let mut janitor = Command::new("sh");
        janitor.args(["-c", r#"read -r _; exec rm -rf -- "$0""#]).arg(folder).process_group(0);
        let janitor = janitor.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;

        // LD_PRELOAD cannot hold the spaces that a checkout's path may have.
        let program = std::env::current_exe()?;
        std::os::unix::fs::symlink(program.with_file_name(PRELOAD), folder.join(PRELOAD))?;
        let mut preload = std::env::var_os("LD_PRELOAD").map_or_else(OsString::new, |mut others| {
            others.push(":");
            others
        });
        preload.push(folder.join(PRELOAD));

        let mut leader = Command::new(&command[0]);
        leader.args(&command[1..]).env("LD_PRELOAD", preload).env("SYSFS_PATH", folder.join("sys"));
        leader.env(crate::message::FOLDER_VARIABLE, folder).env("HCA_MODEL", program);
        end_with_parent(&mut leader);
        let leader = leader.spawn().map_err(|error| format!("cannot run {}: {error}", command[0].display()))?;
        let leader = Pid::from_child(&leader);
        Ok(Self { leader, status: None, janitor, child_ended, signal, ending_since: None, warned: Vec::new() })
    }

    /// Returns the command's exit status once nothing of it is left.
    pub fn finished(&mut self, must_stop: bool) -> Option<u8> {
        if self.child_ended.swap(false, SeqCst) {
            while let Ok(Some((pid, status))) = process::wait(WaitOptions::NOHANG) {
                if pid == self.leader {
                    let by_signal = status.terminating_signal().map(|signal| 128 + signal);
                    self.status = status.exit_status().or(by_signal).map(|status| status as u8);
                }
            }
        }
        let signal = self.signal.load(SeqCst) as u8;
        if !must_stop && signal == 0 && self.status.is_none() {
            return None;
        }
        let overdue = self.ending_since.get_or_insert_with(Instant::now).elapsed() > GRACE;
        let children = self.children();
        for &child in &children {
            if overdue || !self.warned.contains(&child) {
                let _ = process::kill_process(child, if overdue { Signal::KILL } else { Signal::TERM });
            }
        }
        self.warned = children;
        self.status.filter(|_| self.warned.is_empty()).map(|status| if signal == 0 { status } else { 128 + signal })
    }

    fn children(&self) -> Vec<Pid> {
        let listed = std::fs::read_to_string("/proc/thread-self/children").unwrap_or_default();
        let listed = listed.split_whitespace().filter_map(|pid| Pid::from_raw(pid.parse().ok()?));
        // /proc may number processes as another PID namespace does, so the kernel must confirm each.
        let peek = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        let others = listed.filter(|&pid| pid != self.leader && pid != Pid::from_child(&self.janitor));
        others.chain([self.leader]).filter(|&pid| process::waitid(WaitId::Pid(pid), peek).is_ok()).collect()
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        while self.finished(true).is_none() {
            std::thread::sleep(Duration::from_millis(10));
        }
        let _ = self.janitor.wait();
    }
}

#[allow(unsafe_code)]
fn end_with_parent(command: &mut Command) {
    // SAFETY: the closure makes one system call.
    unsafe { command.pre_exec(|| Ok(process::set_parent_process_death_signal(Some(Signal::TERM))?)) };
}
