//! The features that only some cards have, and whether a port can give each.

use crate::{Error, Kind, LinkLayer, Port, Registration, Settings};
use rustmx_verbs_sys::Offloads;
use rustmx_verbs_sys::abi::{IBV_ODP_SUPPORT_READ, IBV_ODP_SUPPORT_WRITE, IBV_QPF_GRH_REQUIRED};

#[derive(Clone, Copy, Debug, derive_more::Display, PartialEq, Eq)]
pub enum Feature {
    #[display("atomics")]
    Atomics,
    #[display("masked atomics")]
    MaskedAtomics,
    #[display("compact address vectors")]
    CompactAvs,
    #[display("on-demand paging")]
    Paging,
    #[display("tag matching")]
    TagMatching,
}

impl Feature {
    pub const ALL: [Self; 5] = [Self::Atomics, Self::MaskedAtomics, Self::CompactAvs, Self::Paging, Self::TagMatching];
}

/// Whether a service with these `IBV_ODP_SUPPORT_` bits can read and write memory that is paged on demand.
pub fn pages_on_demand(operations: u32) -> bool {
    operations & IBV_ODP_SUPPORT_READ != 0 && operations & IBV_ODP_SUPPORT_WRITE != 0
}

impl Port {
    pub fn features(&self) -> Vec<Feature> {
        let offloads = self.context().map(|context| context.offloads()).unwrap_or_default();
        Feature::ALL.into_iter().filter(|&feature| self.lack_of(feature, &offloads).is_none()).collect()
    }

    /// Says which feature that the settings ask for this port lacks.
    pub fn offers(&self, settings: &Settings) -> Result<(), Error> {
        if settings.registration != Registration::OnDemand && !settings.tag_offload {
            return Ok(());
        }
        let offloads = self.context().map(|context| context.offloads());
        offloads.and_then(|offloads| self.check_features(settings, &offloads)).map_err(|error| error.on(self.name()))
    }

    pub(crate) fn check_features(&self, settings: &Settings, offloads: &Offloads) -> Result<(), Error> {
        let asked = [
            (settings.registration == Registration::OnDemand, Feature::Paging, "mtl_rustmx_registration to auto"),
            (settings.tag_offload, Feature::TagMatching, "mtl_rustmx_tag_offload to 0"),
        ];
        for (_, feature, remedy) in asked.into_iter().filter(|(asked, ..)| *asked) {
            if let Some(why) = self.lack_of(feature, offloads) {
                return Err(Error(format!(
                    "it has no {feature}, since {why}; set {remedy}, or choose other ports with mtl_rustmx_devices"
                )));
            }
        }
        Ok(())
    }

    fn lack_of(&self, feature: Feature, offloads: &Offloads) -> Option<&'static str> {
        let needs_grh = self.link_layer() == LinkLayer::Ethernet || self.attributes.flags & IBV_QPF_GRH_REQUIRED != 0;
        let (reported, is_local_only) = match feature {
            Feature::Atomics => (offloads.atomics, false),
            Feature::MaskedAtomics => (offloads.masked_atomics, false),
            Feature::CompactAvs => (offloads.compact_avs, true),
            Feature::Paging => (pages_on_demand(offloads.rc_paging), false),
            // libmlx5 connects a QP of its own to the list, without a GRH.
            Feature::TagMatching => (offloads.tags > 0 && self.supports(Kind::RcMlx5).is_ok(), true),
        };
        if !reported {
            return Some("the card or its driver does not report it");
        }
        (is_local_only && needs_grh).then_some("that needs an InfiniBand port which does not require a GRH")
    }
}
