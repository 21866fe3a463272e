//! Turns sends into frames, as the transport has room.

use rustmx_transport::{Lane, Pace, PeerId, Reads, SendError, Stores, Transport};
use zerocopy::{Immutable, IntoBytes};

use crate::buffer::Buffer;
use crate::operation::{Mode, Outcome};
use crate::records::{Send, Stage};
use crate::remote;
use crate::slab::Handle;
use crate::state::State;
use crate::wire::{Announcement, LongHeader, MAX_EAGER, PieceHeader, ShortHeader};

impl<B: Buffer> State<B> {
    /// Sends all that goes before the receiver answers. After an error, a later call carries on.
    ///
    /// `alone` says that the receiver is likely to be idle, waiting for this message.
    pub(crate) fn launch(
        &mut self,
        transport: &mut impl Transport,
        handle: Handle,
        lane: &Lane,
        alone: bool,
    ) -> Result<(), SendError> {
        if self.offload.is_some() && self.launch_tagged(transport, handle, lane)? {
            return Ok(());
        }
        let only_send = self.sends.len() == 1;
        let send = self.sends.at(handle.slot()).1;
        let (to, len) = (send.peer, send.buffer.size());
        let must_hold = self.must_hold(to, len);
        let send = self.sends.at(handle.slot()).1;
        let envelope = send.envelope;
        let synchronous = send.mode == Mode::Synchronous;

        let cut = Cut::new(lane, transport.pace(to), len, alone);

        if send.stage == Stage::Queued {
            let small = len <= (lane.eager_limit as usize).min(MAX_EAGER);
            let held = small && must_hold;
            if !small || held {
                offer(transport, send, handle, lane)?;
                send.stage = Stage::Offered { held };
                // With other sends under way, the round trip is not idle. Nor is it worth staging what will be read.
                let will_be_read = send.exposed.is_some() && send.buffer.gpu().is_some();
                if only_send && !held && !will_be_read && send.buffer.rewinds() {
                    let end = len.min(lane.lead as usize);
                    while send.position < end
                        && send_piece(transport, send, PieceHeader::lead(send.position), cut).is_ok()
                    {
                    }
                }
                return Ok(());
            }
            if len <= cut.piece && !synchronous {
                send_piece(transport, send, ShortHeader::new(envelope), cut)?;
            } else {
                let header = LongHeader::begin(Announcement { envelope, len, send: synchronous.then_some(handle) });
                send_piece(transport, send, header, cut)?;
            }
            send.stage = Stage::Pushing;
        }
        while send.position < len {
            send_piece(transport, send, PieceHeader::more(), cut)?;
        }
        if synchronous {
            send.stage = Stage::Pushed;
        } else {
            self.finish_send(handle, Outcome::Sent);
        }
        Ok(())
    }

    /// Sends one piece that was pulled, and says whether it was the last.
    pub(crate) fn stream(
        &mut self,
        transport: &mut impl Transport,
        handle: Handle,
        lane: &Lane,
    ) -> Result<bool, SendError> {
        let alone = self.sends.len() == 1 && self.receives.is_empty();
        let send = self.sends.at(handle.slot()).1;
        let Stage::Streaming { receive, end } = send.stage else { return Ok(true) };
        let cut = Cut::new(lane, transport.pace(send.peer), end.next_multiple_of(64), alone);
        // The last piece may run past `end`, which could lie inside an element. The receiver clips it.
        if send.position < end {
            send_piece(transport, send, PieceHeader::data(receive, send.position), cut)?;
        }
        if send.position < end {
            return Ok(false);
        }
        send.stage = Stage::Streamed;
        if send.exposed.is_none() {
            self.finish_send(handle, Outcome::Sent);
        }
        Ok(true)
    }
}

/// How a payload goes into frames.
#[derive(Clone, Copy)]
struct Cut {
    piece: usize,
    stores: Stores,
    gathers: bool,
}

impl Cut {
    /// An idle receiver waits for the first piece, and each further piece costs a frame. The sum is least when a piece
    /// is the geometric mean of the message and that cost. A busy receiver is best served by the longest pieces.
    #[inline]
    fn new(lane: &Lane, Pace { stores, frame_cost, gathers }: Pace, len: usize, alone: bool) -> Self {
        let longest = lane.frame_limit as usize - size_of::<LongHeader>();
        let best = if alone { (len as f32 * frame_cost as f32).sqrt() as usize } else { longest };
        let piece = best.max(lane.min_piece as usize).min(longest);
        // Whole cache lines keep every piece aligned as the first is.
        let even = || len.div_ceil(len.div_ceil(piece & !63)).next_multiple_of(64);
        Self { piece: if len <= piece { len } else { even() }, stores, gathers }
    }
}

/// Lets the receiver read the payload, if that is worth while, and returns the key.
#[inline(always)]
pub(crate) fn expose<'s, B: Buffer>(transport: &mut impl Transport, send: &'s mut Send<B>, lane: &Lane) -> &'s [u8] {
    let len = send.buffer.size();
    let readable = match lane.reads {
        Reads::Never => false,
        Reads::OnStall => true,
        Reads::From(least) => len >= least as usize,
    };
    if send.exposed.is_none() {
        let exposed = match send.buffer.gpu() {
            Some(gpu) => remote::expose_gpu(transport, send.peer, lane, gpu),
            None if readable => remote::expose(transport, send.peer, &send.buffer).map(|(it, key)| (Some(it), key)),
            None => None,
        };
        send.exposed = exposed.map(Box::new);
    }
    send.exposed.as_ref().map_or(&[][..], |exposed| &exposed.1)
}

fn offer<B: Buffer>(
    transport: &mut impl Transport,
    send: &mut Send<B>,
    handle: Handle,
    lane: &Lane,
) -> Result<(), SendError> {
    let header =
        LongHeader::offer(Announcement { envelope: send.envelope, len: send.buffer.size(), send: Some(handle) });
    let (to, key) = (send.peer, expose(transport, send, lane));
    let fill = |body: &mut [u8]| {
        body.copy_from_slice(key);
        key.len()
    };
    send_frame(transport, to, header, key.len(), fill)
}

/// Packs the send's next piece behind `header`.
fn send_piece<B: Buffer>(
    transport: &mut impl Transport,
    send: &mut Send<B>,
    header: impl IntoBytes + Immutable,
    cut: Cut,
) -> Result<(), SendError> {
    let room = cut.piece.min(send.buffer.size() - send.position);
    if cut.gathers
        && let Some(bytes) = send.buffer.as_slice()
    {
        let divisible = size_of_val(&header) == size_of::<PieceHeader>();
        transport.send_gathered(send.peer, header.as_bytes(), &bytes[send.position..][..room], divisible)?;
        send.position += room;
        return Ok(());
    }
    send_frame(transport, send.peer, header, room, |body| {
        let len = if room == 0 { 0 } else { send.buffer.pack(send.position, body, cut.stores) };
        send.position += len;
        len
    })
}

#[inline]
fn send_frame<H: IntoBytes + Immutable>(
    transport: &mut impl Transport,
    to: PeerId,
    header: H,
    room: usize,
    fill: impl FnOnce(&mut [u8]) -> usize,
) -> Result<(), SendError> {
    transport.send_with(to, size_of::<H>() + room, |frame| {
        let (front, body) = frame.split_at_mut(size_of::<H>());
        // The header goes last: if its store misses the cache, it holds up every streaming store behind it.
        let len = fill(body);
        front.copy_from_slice(header.as_bytes());
        size_of::<H>() + len
    })
}
