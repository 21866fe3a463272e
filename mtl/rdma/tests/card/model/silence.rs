//! Time in which a rank does not run.

use crate::job::{Job, kinds};
use crate::launch::{IB, control};
use rustmx_rdma::{Service, Settings};
use std::process::Command;
use std::time::Duration;

/// Jobs on each transport that counts silence itself, in which rank 0 is owed an answer that cannot come.
fn unanswered(timeout: Duration) -> Vec<Job> {
    let settings = Settings { peer_timeout: Some(timeout), ..Settings::default() };
    let kinds = kinds().into_iter().filter(|kind| kind.service() != Service::Dc);
    let mut jobs: Vec<_> = kinds.map(|kind| Job::with(&[(kind, 0); 2], &settings)).collect();
    control("fault ud-loss=1");
    jobs.iter_mut().for_each(|job| _ = job.try_send(0, 1, 8));
    jobs
}

card_tests! {
    #[on(IB)]
    fn time_in_which_the_whole_job_was_stopped_is_nobodys_silence() {
        let jobs = unanswered(Duration::from_secs(3));
        let script = format!("kill -STOP {0}; sleep 4; kill -CONT {0}; sleep 0.1", std::process::id());
        assert!(Command::new("sh").args(["-c", &script]).status().unwrap().success());
        control("fault ud-loss=0");
        for mut job in jobs {
            job.send(0, 1, 8);
            job.settle();
        }
    }

    #[on(IB)]
    fn a_silent_peer_is_given_up_after_the_timeout_that_was_set() {
        for mut job in unanswered(Duration::from_millis(500)) {
            job.until(|job| !job.ranks[0].engine.failures.is_empty());
            let (_, cause) = &job.ranks[0].engine.failures[0];
            assert!(cause.contains("does not answer for 0.5 s") && cause.contains("mtl_rustmx_peer_timeout"), "{cause}");
        }
    }
}
