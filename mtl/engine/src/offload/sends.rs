//! Starts sends to a peer whose card matches them, and ends those that it fetches.

use rustmx_transport::{Fetchable, Lane, PeerId, Region, SendError, Stores, Transport, WHOLE_LIMIT};
use zerocopy::IntoBytes;

use super::{is_mostly_stale, tag};
use crate::buffer::Buffer;
use crate::operation::{Mode, Outcome};
use crate::outgoing::expose;
use crate::records::{Send, Stage};
use crate::slab::Handle;
use crate::state::State;
use crate::wire::{Announcement, LongHeader, MAX_EAGER};

const TAGGED: &str = "the lane takes tags";

impl<B: Buffer> State<B> {
    /// Sends the envelope, if the peer's card must see it, and says whether nothing more goes before an answer.
    #[cold]
    pub(crate) fn launch_tagged(
        &mut self,
        transport: &mut impl Transport,
        handle: Handle,
        lane: &Lane,
    ) -> Result<bool, SendError> {
        let &mut Send { ref buffer, peer: to, envelope, mode, stage, .. } = self.sends.at(handle.slot()).1;
        let (len, synchronous) = (buffer.size(), mode == Mode::Synchronous);
        let Some(tag) = tag::encode(envelope).filter(|_| stage == Stage::Queued) else { return Ok(false) };
        if !transport.takes_tags(to)? {
            return Ok(false);
        }
        let small = len <= (lane.eager_limit as usize).min(MAX_EAGER);
        let held = small && self.must_hold(to, len);
        let send = self.sends.at(handle.slot()).1;
        if !small || held {
            let header = LongHeader::offer(Announcement { envelope, len, send: Some(handle) });
            let frame = [header.as_bytes(), expose(transport, send, lane)].concat();
            let (exposure, cookie) = (send.exposed.as_ref().and_then(|exposed| exposed.0), handle.generation());
            let region = send.buffer.as_slice().map(|bytes| Region::new(bytes.as_ptr(), len));
            let source = exposure.zip(region).map(|(exposure, region)| Fetchable { exposure, region, cookie });
            transport.tag_offload().expect(TAGGED).announce(to, tag, &frame, source)?;
            send.stage = Stage::Offered { held };
            source.into_iter().for_each(|_| self.note_fetchable(handle));
        } else if len <= WHOLE_LIMIT && !synchronous {
            let mut fill = |payload: &mut [u8]| _ = send.buffer.pack(0, payload, Stores::Cached);
            transport.tag_offload().expect(TAGGED).send_whole(to, tag, len, &mut fill)?;
            self.finish_send(handle, Outcome::Sent);
        } else {
            let header = LongHeader::begin(Announcement { envelope, len, send: synchronous.then_some(handle) });
            transport.tag_offload().expect(TAGGED).announce(to, tag, header.as_bytes(), None)?;
            send.stage = Stage::Pushing;
            return Ok(false);
        }
        Ok(true)
    }

    fn note_fetchable(&mut self, send: Handle) {
        let Self { offload: Some(offload), sends, .. } = self else { return };
        if is_mostly_stale(offload.fetchable.len(), sends.len()) {
            offload.fetchable.retain(|_, &mut send| sends.get_mut(send).is_some());
        }
        offload.fetchable.insert(send.generation(), send);
    }

    /// The receiver says `Done` too, since its card's word may be lost if it ends. Whichever comes first ends the send.
    pub(super) fn on_fetched(&mut self, by: PeerId, cookie: u32) {
        let Some(handle) = self.offload().fetchable.remove(&cookie) else { return };
        if self.sends.get_mut(handle).is_some_and(|send| send.peer == by) {
            self.offload().fetched.insert((by, handle));
            self.finish_send(handle, Outcome::Sent);
        }
    }

    /// Whether an answer that names no send is that second word.
    #[cold]
    pub(crate) fn card_has_answered(&mut self, from: PeerId, send: Handle) -> bool {
        self.offload.as_mut().is_some_and(|offload| offload.fetched.remove(&(from, send)))
    }
}
