//! The three ways into the library. The other tests take the first: our table, swapped in for cm's.

use rustmx_mpi_tests::Launcher;
use rustmx_mpi_tests::cases::{self, Case, Isolation};

use crate::{JobTest, Verdict, job_test, launcher};

pub const TESTS: &[JobTest] = &[
    job_test!(the_cases_pass_on_the_plain_mtl, only_shm),
    job_test!(the_cases_pass_on_the_plain_mtl_under_thread_multiple, only_shm),
    job_test!(the_cases_pass_on_the_named_pml, only_shm),
    job_test!(the_named_pml_takes_the_mtls_settings),
    job_test!(the_log_says_when_cm_keeps_its_table),
    job_test!(monitoring_sees_every_message),
    job_test!(callbacks_finish_receives),
];

const SHORTCUT: &str = "mtl_rustmx_shortcut";
const MESSAGES: &[&str] = &["requests::a_hundred_short_messages"];

/// The subjects in which requests matter.
fn pass_cases(launcher: Launcher, threaded: bool) -> Verdict {
    let subjects = ["cancel::", "layouts::", "modes::", "probe::", "requests::", "threads::", "truncation::"];
    let fits = |case: &&Case| {
        let shares = case.ranks == 2 && case.isolation == Isolation::Shareable && !case.huge;
        shares && (threaded || !case.threaded) && subjects.iter().any(|subject| case.name().starts_with(subject))
    };
    launcher.pass(&cases::all().filter(fits).map(Case::name).collect::<Vec<_>>()).map(drop)
}

fn the_cases_pass_on_the_plain_mtl() -> Verdict {
    pass_cases(launcher().on_plain_mtl(), false)
}

fn the_cases_pass_on_the_plain_mtl_under_thread_multiple() -> Verdict {
    pass_cases(launcher().on_plain_mtl(), true)
}

fn the_cases_pass_on_the_named_pml() -> Verdict {
    pass_cases(launcher().on_named_pml(), false)
}

fn the_named_pml_takes_the_mtls_settings() -> Verdict {
    let job = launcher().on_named_pml().mca("mtl_rustmx_stats", "Yes").mca("mtl_rustmx_stat", 1);
    job.pass(MESSAGES)?.require_says(&["_eager_messages", "did you mean mtl_rustmx_stats?"])
}

fn the_log_says_when_cm_keeps_its_table() -> Verdict {
    let job = launcher().on_plain_mtl().without_mca(SHORTCUT).mca("mtl_rustmx_verbose", 1);
    let usual = job.pass(MESSAGES)?;
    usual.require(usual.lines_with(&["through cm"]) == 0, "our own table")?;
    job.mca(SHORTCUT, " Off").pass(MESSAGES)?.require_says(&["passes through cm, since mtl_rustmx_shortcut is off"])
}

fn monitoring_sees_every_message() -> Verdict {
    // At 2, the collectives' messages are counted apart.
    let job = launcher().mca("pml_monitoring_enable", 2).mca("pml_monitoring_enable_output", 1);
    let job = job.mca("pml", "cm,monitoring").expecting_layer("monitoring").mca("mtl_rustmx_verbose", 1);
    let (cm, named) = (job.clone().mca("mtl", "rustmx").without_mca(SHORTCUT), job.mca("pml", "rustmx,monitoring"));
    cm.pass(MESSAGES)?.require_says(&["another component watches cm's calls", "1300 bytes\t100 msgs sent"])?;
    named.pass(MESSAGES)?.require_says(&["1300 bytes\t100 msgs sent"])
}

fn callbacks_finish_receives() -> Verdict {
    let job = launcher().ranks(4).mca("coll_adapt_priority", 100);
    let job = job.mca("coll_adapt_bcast_segment_size", 1024).mca("coll_adapt_reduce_segment_size", 1024);
    job.pass(&["requests::segmented_collectives"]).map(drop)
}
