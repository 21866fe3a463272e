//! The features that are off until a setting turns them on, which `check` tries on each lane whose ports have them.

use rustmx_rdma::Feature;

pub struct Trial {
    pub feature: Feature,
    pub transports: &'static [&'static str],
    pub setting: (&'static str, &'static str),
    /// It shows that the feature was used.
    pub counter: &'static str,
}

/// Shorter messages leave a feature with little or nothing to do.
pub const LEAST_MAX_SIZE: usize = 64 << 10;

pub const TRIALS: [Trial; 2] = [
    Trial {
        feature: Feature::Paging,
        transports: &["rc_mlx5", "rc_verbs"],
        setting: ("registration", "on_demand"),
        counter: "on_demand_transfers",
    },
    Trial {
        feature: Feature::TagMatching,
        transports: &["rc_mlx5"],
        setting: ("tag_offload", "yes"),
        counter: "offloaded_matches",
    },
];
