//! When rustmx runs, on which transports, and what it says about wrong settings.

use rustmx_mpi_tests::Launcher;

use crate::{JobTest, Verdict, job_test, launcher};

pub const TESTS: &[JobTest] = &[
    job_test!(a_plain_mpirun_does_not_pick_rustmx),
    job_test!(a_raised_priority_picks_rustmx),
    job_test!(the_suite_notices_another_layer),
    job_test!(transports_take_any_case_and_spacing, only_shm),
    job_test!(a_wrong_transport_lists_the_valid_ones),
    job_test!(self_alone_names_the_rank_that_it_cannot_reach),
    job_test!(self_alone_serves_one_rank),
    job_test!(shm_alone_serves_sends_to_self, only_shm),
    job_test!(a_misspelt_parameter_names_the_real_one),
    job_test!(a_hang_report_shows_the_queues),
];

const TRANSPORTS: &str = "mtl_rustmx_transports";
const TRAFFIC: &[&str] = &["memory::every_size_each_way"];
const NO_TRAFFIC: &[&str] = &["ending::no_traffic"];

/// The component is on the path, but the job does not ask for it.
fn plain() -> Launcher {
    launcher().without_mca("pml").without_mca("mtl")
}

fn a_plain_mpirun_does_not_pick_rustmx() -> Verdict {
    // Where there is a card, Open MPI would prefer these two to ob1.
    plain().mca("pml", "^ucx").mca("mtl", "^ofi").expecting_layer("ob1").pass(NO_TRAFFIC).map(drop)
}

fn a_raised_priority_picks_rustmx() -> Verdict {
    plain().mca("mtl_rustmx_priority", 100).pass(TRAFFIC).map(drop)
}

fn the_suite_notices_another_layer() -> Verdict {
    let outcome = launcher().mca("pml", "ob1").run(NO_TRAFFIC);
    outcome.require(!outcome.status.success(), "the job to fail")?;
    outcome.require_says(&["the job runs on the wrong layer"])
}

fn transports_take_any_case_and_spacing() -> Verdict {
    for list in ["SHM,Self", " self , shm ", "shm, shm,self,"] {
        launcher().mca(TRANSPORTS, list).pass(TRAFFIC)?;
    }
    Ok(())
}

/// Runs a job that must fail by itself, saying `phrases`.
pub fn refused(launcher: Launcher, phrases: &[&str]) -> Verdict {
    let outcome = launcher.run(TRAFFIC);
    outcome.require(!outcome.status.success(), "the job to fail")?;
    outcome.require(!["stuck for", "Signal: "].iter().any(|sign| outcome.output.contains(sign)), "no hang or crash")?;
    outcome.require_says(phrases)
}

fn a_wrong_transport_lists_the_valid_ones() -> Verdict {
    refused(launcher().mca(TRANSPORTS, "vader"), &["vader", "self", "shm"])
}

fn self_alone_names_the_rank_that_it_cannot_reach() -> Verdict {
    refused(
        launcher().mca(TRANSPORTS, "self"),
        &["rank 1 on ", "is unreachable", "mtl_rustmx_transports leaves it out"],
    )
}

fn self_alone_serves_one_rank() -> Verdict {
    launcher().ranks(1).mca(TRANSPORTS, "self").pass(&["ending::one_message_to_self"]).map(drop)
}

fn shm_alone_serves_sends_to_self() -> Verdict {
    let cases = ["modes::sends_to_self", "cancel::an_unmatched_send_to_self", "truncation::of_sends_to_self"];
    launcher().ranks(1).mca(TRANSPORTS, "shm").pass(&cases).map(drop)
}

fn a_misspelt_parameter_names_the_real_one() -> Verdict {
    launcher().mca("mtl_rustmx_trnasports", "shm").run(NO_TRAFFIC).require_says(&["mtl_rustmx_trnasports", TRANSPORTS])
}

/// The report names the tag that is awaited and the one that came.
fn a_hang_report_shows_the_queues() -> Verdict {
    let job = launcher().mca("mtl_rustmx_hang_report", 1);
    job.pass(&["ending::a_long_wait_for_the_wrong_tag"])?.require_says(&["4711", "4712"])
}
