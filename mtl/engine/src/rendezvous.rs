//! The receiver's side of an offered message.
//!
//! Pulled fragments fill the buffer from the front, and remote reads from the back. Usually one of the two does it all.
//! When a sender stalls, reads take over until it wakes or they meet its fragments. Between the GPUs of a node, a copy
//! from a mapping of the sender's memory takes the place of a read.

use std::time::Instant;

use rustmx_fabric::{Fabric, GpuWay, Health, Peers, Violation, gpu_way};
use rustmx_memory::copy_ahead_of;
use rustmx_transport::{PeerId, ReadFailed, Reads, Transport};

use crate::buffer::Buffer;
use crate::flow::Arriving;
use crate::records::Transfer;
use crate::remote;
use crate::slab::Handle;
use crate::state::{Pulled, State};
use crate::wire::{Control, Lead};

/// Read at a time from a stalled sender. The first read is soon over if the sender wakes, and later ones grow, so that
/// their system calls count for little.
const RESCUE_LENS: (usize, usize) = (64 << 10, 4 << 20);
/// Polls that find something, between checks for a stalled sender.
const BUSY_POLLS: u32 = 64;

impl<B: Buffer> State<B> {
    /// Chooses how a newly matched offer's payload will come.
    pub(crate) fn fetch(&mut self, fabric: &mut Fabric<impl Transport>, receive: Handle) {
        let Some((buffer, transfer)) = self.transfer(receive) else { return };
        let peer = transfer.peer;
        let Some(lane) = fabric.lane(peer) else { return };
        transfer.owes_done = !transfer.key.is_empty();
        let missing = transfer.front..transfer.back;
        if let Some(gpu) = buffer.gpu()
            && gpu_way(&lane) == GpuWay::Mapping
            && gpu.import(&transfer.key, missing.clone())
        {
            (transfer.back, transfer.reading, transfer.lead) = (missing.start, missing.len(), Lead::Dropped);
            self.imports.push_back(receive);
            self.pulled.entry(peer).or_default();
            return;
        }
        let readable = buffer.as_slice().is_some() || (buffer.gpu().is_some() && gpu_way(&lane) == GpuWay::Card);
        if !readable || lane.reads == Reads::Never {
            transfer.key.clear();
        }
        if transfer.lead == Lead::Trusted {
            transfer.owes_done = false;
            self.pull(receive);
            return;
        }
        if matches!(lane.reads, Reads::From(_)) && self.read_back(&mut fabric.transport, receive, usize::MAX) {
            return;
        }
        if !self.pull(receive) {
            self.pulled.entry(peer).or_default().receives.push_back(receive);
        }
    }

    /// Goes back to watching for a stall, if the receive of this send has trusted its lead.
    #[cold]
    pub(crate) fn on_paused(&mut self, from: PeerId, send: Handle) {
        let trusts =
            |transfer: &Transfer| (transfer.peer, transfer.send, transfer.lead) == (from, Some(send), Lead::Trusted);
        for receive in self.receives.handles(|receive| receive.transfer.as_deref().is_some_and(trusts)) {
            let (_, transfer) = self.transfer(receive).expect("just found");
            (transfer.lead, transfer.owes_done) = (Lead::Kept, true);
            if transfer.has_pulled {
                self.pulled.entry(from).or_default().receives.push_back(receive);
            }
        }
    }

    /// Starts to read up to `most` of the last missing bytes, if that can be done.
    fn read_back(&mut self, transport: &mut impl Transport, receive: Handle, most: usize) -> bool {
        let (buffer, transfer) = self.transfer(receive).expect("a matched receive");
        let range = transfer.back.saturating_sub(most).max(transfer.front)..transfer.back;
        let key = &transfer.key;
        if key.is_empty() || remote::read(transport, transfer.peer, key, buffer, range.clone(), receive).is_err() {
            transfer.key.clear();
            return false;
        }
        (transfer.back, transfer.reading, transfer.lead) = (range.start, range.len(), Lead::Dropped);
        true
    }

    /// Does for the receives of offered messages what no transport's event will prompt.
    #[inline(never)]
    pub(crate) fn tend_transfers(&mut self, fabric: &mut Fabric<impl Transport>, events: usize) -> usize {
        let imported = if self.imports.is_empty() { 0 } else { self.finish_imports(fabric) };
        imported + self.rescue_stalled(fabric, events)
    }

    /// A context's copies finish in order, so only the oldest is asked about.
    #[cold]
    fn finish_imports(&mut self, fabric: &mut Fabric<impl Transport>) -> usize {
        let waiting = self.imports.len();
        while let Some(&receive) = self.imports.front()
            && self.transfer(receive).and_then(|(buffer, _)| buffer.gpu()).expect("an import's buffer").has_imported()
        {
            self.imports.pop_front();
            self.on_read(&fabric.peers, receive, Ok(()));
        }
        waiting - self.imports.len() + fabric.settle(self)
    }

    /// Starts a read from a sender that has sent no fragment since the last check.
    fn rescue_stalled(&mut self, fabric: &mut Fabric<impl Transport>, events: usize) -> usize {
        // A rank with other things to do loses more by a needless read, and looks at the clock only now and then.
        if events > 0 && self.next_stall_check.is_some() {
            self.busy_polls = self.busy_polls.wrapping_add(1);
            self.was_busy = true;
            if !self.busy_polls.is_multiple_of(BUSY_POLLS) {
                return 0;
            }
        }
        let now = Instant::now();
        if events == 0 && std::mem::take(&mut self.was_busy) {
            self.next_stall_check = Some(now + self.options.stall);
        }
        if self.next_stall_check.is_some_and(|next| now < next) {
            return 0;
        }
        let mut pulled = std::mem::take(&mut self.pulled);
        let mut rescuing = false;
        pulled.retain(|&peer, Pulled { receives, fragments }| {
            let count = Some(self.flows.of(peer).fragments);
            let stalled = !rescuing && std::mem::replace(fragments, count) == count;
            while let Some(&receive) = receives.front() {
                match self.transfer(receive) {
                    Some((_, transfer)) if !stalled || transfer.reading > 0 => break,
                    Some((_, transfer)) => {
                        let len = (3 * (transfer.wanted - transfer.back)).clamp(RESCUE_LENS.0, RESCUE_LENS.1);
                        rescuing = self.read_back(&mut fabric.transport, receive, len);
                    }
                    None => {}
                }
                if rescuing && stalled {
                    break;
                }
                receives.pop_front();
            }
            !receives.is_empty() || !self.imports.is_empty()
        });
        self.pulled = pulled;
        // One read at a time, with a poll between, shows whether the sender has woken.
        self.next_stall_check = (!rescuing).then(|| now + self.options.stall);
        usize::from(rescuing)
    }

    /// Asks the sender for the missing bytes, and says whether only the sender can supply them.
    fn pull(&mut self, receive: Handle) -> bool {
        let (_, transfer) = self.transfer(receive).expect("a matched receive");
        let send = transfer.send.expect("an offer names its send");
        let (peer, keyless) = (transfer.peer, transfer.key.is_empty());
        let lead = if std::mem::replace(&mut transfer.has_pulled, true) { Lead::Dropped } else { transfer.lead };
        let pull = Control::Pull { send, receive, start: transfer.front, end: transfer.back, lead };
        self.tell(peer, pull);
        keyless
    }

    pub(crate) fn on_data(
        &mut self,
        from: PeerId,
        receive: Handle,
        offset: usize,
        bytes: &[u8],
    ) -> Result<(), Violation> {
        let flow = self.flows.of(from);
        flow.fragments = flow.fragments.wrapping_add(1);
        let eager = flow.arriving == Some(Arriving::Receive(receive));
        let bytes_wanted = self.bytes_wanted;
        // Fragments may trail a receive that reads have finished.
        let Some((buffer, transfer)) = self.transfer(receive) else { return Ok(()) };
        if transfer.peer != from || eager || (offset != transfer.front && !transfer.owes_done) {
            return Err("a fragment that nobody asked for");
        }
        // After a failed read, the first pull's last fragments may come before or overlap the second's.
        let end = (offset + bytes.len()).min(transfer.back);
        if offset <= transfer.front && transfer.front < end {
            let piece = &bytes[transfer.front - offset..end - offset];
            match buffer.as_mut_slice() {
                Some(all) => copy_ahead_of(bytes_wanted - end, piece, &mut all[transfer.front..end]),
                None => buffer.unpack(transfer.front, piece),
            }
            transfer.front = end;
            if end == transfer.back && transfer.reading == 0 {
                self.finish_transfer(receive);
            }
        }
        Ok(())
    }

    pub(crate) fn on_read(&mut self, peers: &Peers, receive: Handle, result: Result<(), ReadFailed>) {
        let peer = self.transfer(receive).expect("a receive outlives its read").1.peer;
        // A sender that has failed may have given its buffer back to the user while we read it.
        let sound = peers.health(peer) == Health::Sound;
        let (buffer, transfer) = self.transfer(receive).expect("still matched");
        let len = std::mem::take(&mut transfer.reading);
        if result.is_err() || !sound {
            transfer.back += len;
            transfer.key.clear();
        } else if let Some(gpu) = buffer.gpu() {
            gpu.note_read(len);
        }
        debug_assert!(transfer.back <= buffer.size());
        if transfer.front == transfer.back || !sound {
            self.finish_transfer(receive);
        } else if result.is_err() {
            self.pull(receive);
        }
    }
}
