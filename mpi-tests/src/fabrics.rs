//! Jobs on the software card, and on two pretend hosts.

use std::{process::Command, sync::Once, time::Duration};

use crate::Launcher;

const MODEL: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/hca-model/run");
const TWO_HOSTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/two-hosts");

/// Gives each of four ranks transports of its own. Ranks 0 and 2 then meet on RC, 1 and 2 on DC, and 3 meets both on UD.
const MIX: &str = r#"case $OMPI_COMM_WORLD_RANK in
    0) list=rc_mlx5,ud_mlx5;; 1) list=dc_mlx5,ud_verbs;; 2) list=rc_verbs,dc_mlx5;; 3) list=ud_mlx5;; esac
    OMPI_MCA_mtl_rustmx_transports=self,shm,$list exec "$@""#;

/// With `--enable-recovery`, Open MPI 4.1's `mpirun` stays on after a job on two hosts whose ranks did not finalize.
const END_AT_THE_VERDICT: &str = r#""$@" & job=$!
    trap 'kill $job; exit 1' INT TERM
    until grep -qE '^(the others go on|FAIL )' "$RUSTMX_TEST_SCRATCH/output"; do kill -0 $job || exit; sleep 0.1; done
    sleep 0.3; kill $job; wait $job"#;

impl Launcher {
    /// Runs the job under the model, with these options of `tests/hca-model/run`.
    pub fn on_model(self, options: &str) -> Self {
        // Building may need crates, which the job's network namespace cannot fetch.
        static BUILD: Once = Once::new();
        BUILD.call_once(|| assert!(Command::new(MODEL).arg("true").status().unwrap().success(), "the model fails"));
        self.around_mpirun(&[MODEL]).around_mpirun(&options.split_whitespace().collect::<Vec<_>>())
    }

    /// Puts the first `each` ranks on the host `east` and as many on `west`, which see these devices of the model.
    pub fn on_two_hosts(self, each: usize, [east, west]: [&str; 2]) -> Self {
        self.ranks(2 * each)
            .around_mpirun(&[TWO_HOSTS, east, west])
            .options(&["--host", &format!("east:{each},west:{each}")])
    }

    /// Four ranks on two hosts of two rails each, among which are self, shm, RC, DC, UD and both drivers.
    pub fn on_mixed_transports(self, model_options: &str) -> Self {
        self.on_model(&format!("--device ib --device ib --device ib --device ib {model_options}"))
            .on_two_hosts(2, ["mlx5_0,mlx5_1", "mlx5_2,mlx5_3"])
            .around_ranks(&["sh", "-c", MIX, "sh"])
    }
}

/// Judgements that the ordinary tests share with the long ones.
impl Launcher {
    /// Runs a case in which rank 0 loses rank 2, and returns how long it took to notice.
    ///
    /// # Errors
    /// Unless it took at most `seconds`, one message held all the `words`, and the other ranks went on.
    pub fn loses_a_peer(self, case: &str, words: &[&str], seconds: u64) -> Result<Duration, String> {
        let outcome =
            self.options(&["--enable-recovery"]).around_mpirun(&["sh", "-c", END_AT_THE_VERDICT, "sh"]).run(&[case]);
        outcome.require_says(&["the others go on"])?;
        let words = [&["rustmx: rank 0 on ", ": rank 2 on "], words].concat();
        let once = outcome.lines_with(&words) == 1 && outcome.lines_with(&words[..1]) == 1;
        outcome.require(once, &format!("one message from rank 0, with {words:?}"))?;
        let time = |line: &str| line.strip_prefix("failed after ")?.strip_suffix(" ms")?.parse().ok();
        let taken = outcome.output.lines().find_map(time).map_or(Duration::MAX, Duration::from_millis);
        outcome.require(taken <= Duration::from_secs(seconds), &format!("a failure within {seconds} s"))?;
        Ok(taken)
    }

    /// # Errors
    /// Unless a short job, whose last datagrams may be lost, delivers everything and ends without a word from rustmx.
    pub fn finalizes_on_mixed_transports(self, seed: usize) -> Result<(), String> {
        let job = self.on_mixed_transports(&format!("--seed {seed} --fault ud-loss=3% --fault rnr=1%"));
        let outcome = job.pass(&["cluster::every_pair_has_last_words"])?;
        outcome.require(outcome.lines_with(&["rustmx: "]) == 0, "no message from rustmx")
    }
}
