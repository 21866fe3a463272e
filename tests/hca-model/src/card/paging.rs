//! On-demand paging. The card reaches any page that is mapped, but its first touch of each takes a while.

use std::time::Duration;

use super::counters::Counter;
use super::locked::pages_of;
use super::memory::{Pages, Place, Region, Scope, Span, Use};
use super::rules::{Breach, require};
use super::{Card, ContextId, Handle};
use crate::abi::*;

/// About what a fault that goes through the driver takes.
pub const FAULT_TIME: Duration = Duration::from_micros(200);

pub fn capabilities() -> ib_uverbs_odp_caps {
    let general_caps = (IBV_ODP_SUPPORT | IBV_ODP_SUPPORT_IMPLICIT).into();
    let mut caps = ib_uverbs_odp_caps { general_caps, ..Default::default() };
    caps.per_transport_caps.ud_odp_caps = IBV_ODP_SUPPORT_SEND;
    caps.per_transport_caps.rc_odp_caps = IBV_ODP_SUPPORT_SEND
        | IBV_ODP_SUPPORT_RECV
        | IBV_ODP_SUPPORT_WRITE
        | IBV_ODP_SUPPORT_READ
        | IBV_ODP_SUPPORT_ATOMIC
        | IBV_ODP_SUPPORT_SRQ_RECV;
    caps
}

impl Card {
    /// Returns how many pages of a checked span were missing.
    fn map_pages(&mut self, device: usize, span: Span) -> i64 {
        let Some(Region { pages: Pages::OnDemand(present), .. }) = self.regions.get_mut(&(device, span.key)) else {
            return 0;
        };
        let pages = pages_of(&(span.address..span.address + span.len)).step_by(rustix::param::page_size());
        pages.filter(|&page| present.insert(page)).count() as i64
    }

    /// Returns whether the access must wait for the driver.
    pub(super) fn faults_in(&mut self, context: ContextId, span: Span) -> bool {
        let missing = span.len > 0 && self.map_pages(self.contexts[&context].device, span) > 0;
        self.count(context, Counter::PageFaults, missing.into());
        missing
    }

    pub(super) fn prefetch(
        &mut self,
        context: ContextId,
        domain: Handle,
        span: Span,
        advice: u32,
    ) -> Result<(), Breach> {
        let device = self.contexts[&context].device;
        let purpose =
            if advice == IB_UVERBS_ADVISE_MR_ADVICE_PREFETCH_WRITE { Use::LocalWrite } else { Use::LocalRead };
        let place = self.translate((device, domain), span, purpose)?;
        require!(matches!(place, Place::OnDemand(..)), Paging, "key {:#x} is not of an on-demand region", span.key);
        let pages = self.map_pages(device, span);
        self.count(context, Counter::PrefetchedPages, pages);
        Ok(())
    }

    /// For the buffers whose faults the driver does not serve.
    pub(super) fn check_pinned(&self, scope: Scope, span: Span, what: &str) -> Result<(), Breach> {
        let place = self.translate(scope, span, Use::LocalWrite)?;
        require!(!matches!(place, Place::OnDemand(..)), Paging, "{what} cannot be paged on demand");
        Ok(())
    }
}
