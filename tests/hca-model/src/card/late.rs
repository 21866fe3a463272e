//! Writes that a card has acknowledged, and that are still on the bus.
//!
//! They reach memory in order, and before the same card reads for a peer or completes a receive.

use std::time::Duration;

use super::faults::Fault;
use super::memory::Place;
use super::rules::Breach;
use super::{Card, QpId};

/// Far longer than on a bus, so that a process which looks too soon is sure to.
const DELAY: Duration = Duration::from_millis(5);

pub struct Write {
    pub due: Duration,
    device: usize,
    place: Place,
    bytes: Vec<u8>,
}

impl Card {
    /// Writes for a peer of `responder`, now or late.
    pub(super) fn write_remotely(&mut self, responder: QpId, place: Place, bytes: &[u8]) -> Result<(), Breach> {
        let device = responder.0;
        let behind = self.late_writes.iter().any(|write| write.device == device);
        if !behind && !self.strikes(Fault::LateWrite, self.qps[&responder].context) {
            return place.write(bytes);
        }
        self.late_writes.push_back(Write { due: self.now + DELAY, device, place, bytes: bytes.into() });
        Ok(())
    }

    pub(super) fn land_writes(&mut self, device: usize) {
        self.land_writes_if(|write| write.device == device);
    }

    pub(super) fn land_due_writes(&mut self) -> bool {
        let now = self.now;
        self.land_writes_if(|write| write.due <= now)
    }

    fn land_writes_if(&mut self, lands: impl Fn(&Write) -> bool) -> bool {
        let before = self.late_writes.len();
        self.late_writes.retain(|write| {
            if lands(write) {
                // Its requester has long been answered, and a card would write to the pages that it had pinned.
                let _ = write.place.write(&write.bytes);
            }
            !lands(write)
        });
        self.late_writes.len() < before
    }
}
