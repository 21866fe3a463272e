//! Turns sends into frames, as the transport has room.

use rustmx_transport::{Lane, Pace, PeerId, Reads, SendError, Transport};
use zerocopy::{Immutable, IntoBytes};

use crate::buffer::Buffer;
use crate::operation::{Mode, Outcome};
use crate::records::{Send, Stage};
use crate::remote;
use crate::slab::Handle;
use crate::state::State;
use crate::wire::{Announcement, Control, LongHeader, MAX_EAGER, PieceHeader, ShortHeader};

/// Of a long message, sent in one turn.
const TURN_BYTES: usize = 128 << 10;

/// How a send comes to be launched.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Start {
    /// The receiver is likely to be idle, waiting for this message.
    Alone,
    /// In a burst of sends, or in an exchange.
    Busy,
    Queued,
}

impl<B: Buffer> State<B> {
    /// Sends all that goes before the receiver answers. After an error, a later call carries on.
    pub(crate) fn launch(
        &mut self,
        transport: &mut impl Transport,
        handle: Handle,
        lane: &Lane,
        start: Start,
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

        let cut = Cut::new(lane, transport.pace(to), len, start == Start::Alone);

        if send.stage == Stage::Queued {
            let small = len <= (lane.eager_limit as usize).min(MAX_EAGER);
            let held = small && must_hold;
            if !small || held {
                // With other sends under way, the round trip is not idle. Nor is it worth staging what will be read.
                let will_be_read = !expose(transport, send, lane).is_empty() && send.buffer.gpu().is_some();
                let leads = only_send && !held && !will_be_read && send.buffer.rewinds();
                // From a queue, this may be running unattended, and a `Paused` could then leave too late.
                let leads_all = leads && len <= lane.lead as usize && send.exposed.is_some() && start != Start::Queued;
                if leads
                    && cut.pace.gathers
                    && send.buffer.as_slice().is_some()
                    && send.exposed.is_none()
                    && lane.lead > 0
                {
                    // The offer then shares a system call with its lead.
                    transport.reserve_pieces(to, cut.piece);
                }
                offer(transport, send, handle, leads_all)?;
                send.stage = Stage::Offered { held };
                if leads {
                    let end = len.min(lane.lead as usize);
                    while send.position < end
                        && send_pieces(transport, send, PieceHeader::lead(send.position), cut, end).is_ok()
                    {
                    }
                }
                if leads_all && send.position < len {
                    self.tell(to, Control::Paused(handle));
                }
                return Ok(());
            }
            // An envelope that goes ahead is matched while the first piece is being copied.
            let ahead = cut.pace.first_step.is_some()
                && cut.is_long
                && send.buffer.as_slice().is_some()
                && (transport.reserve_pieces(to, len) || !cut.pace.gathers);
            if len <= cut.piece && !synchronous && !ahead {
                send_piece(transport, send, ShortHeader::new(envelope), cut)?;
            } else {
                let header = LongHeader::begin(Announcement { envelope, len, send: synchronous.then_some(handle) });
                send_piece(transport, send, header, if ahead { Cut { piece: 0, ..cut } } else { cut })?;
            }
            send.stage = Stage::Pushing;
        }
        while send.position < len {
            send_pieces(transport, send, PieceHeader::more(send.position), cut, len)?;
        }
        if synchronous {
            send.stage = Stage::Pushed;
        } else {
            self.finish_send(handle, Outcome::Sent);
        }
        Ok(())
    }

    /// Sends a turn's worth of what was pulled, and says whether that was the last.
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
        let (start, stop) = (send.position, end.min(send.position + TURN_BYTES));
        while send.position < stop {
            match send_pieces(transport, send, PieceHeader::data(receive, send.position), cut, stop) {
                Err(error) if send.position == start => return Err(error),
                Err(_) => break,
                Ok(()) => {}
            }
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
    pace: Pace,
    alone: bool,
    /// It is too long to be best sent whole.
    is_long: bool,
}

impl Cut {
    /// An idle receiver waits for the first piece, and each further piece costs a frame. The sum is least when a piece
    /// is the geometric mean of the message and that cost. A busy receiver is best served by the longest pieces.
    #[inline]
    fn new(lane: &Lane, pace: Pace, len: usize, alone: bool) -> Self {
        let longest = lane.frame_limit as usize - size_of::<LongHeader>();
        let best = if alone { (len as f32 * pace.frame_cost as f32).sqrt() as usize } else { longest };
        let piece = best.max(lane.min_piece as usize).min(longest);
        // Whole cache lines keep every piece aligned as the first is.
        let even = || len.div_ceil(len.div_ceil(piece & !63)).next_multiple_of(64);
        Self { piece: if len <= piece { len } else { even() }, pace, alone, is_long: len > lane.min_piece as usize }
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
    leads_all: bool,
) -> Result<(), SendError> {
    let announcement = Announcement { envelope: send.envelope, len: send.buffer.size(), send: Some(handle) };
    let header = if leads_all { LongHeader::led_offer(announcement) } else { LongHeader::offer(announcement) };
    let (to, key) = (send.peer, send.exposed.as_ref().map_or(&[][..], |exposed| &exposed.1));
    let fill = |body: &mut [u8]| {
        body.copy_from_slice(key);
        key.len()
    };
    send_frame(transport, to, header, key.len(), fill)
}

/// Sends the next piece, or several if the transport can, but starts none at or past `end`.
fn send_pieces<B: Buffer>(
    transport: &mut impl Transport,
    send: &mut Send<B>,
    header: PieceHeader,
    cut: Cut,
    end: usize,
) -> Result<(), SendError> {
    let is_worth_it = cut.pace.gathers || (cut.pace.first_step.is_some() && cut.is_long);
    let Some(bytes) = send.buffer.as_slice().filter(|_| is_worth_it) else {
        return send_piece(transport, send, header, cut);
    };
    let payload = &bytes[send.position..end.max(send.position + cut.piece).min(bytes.len())];
    let first = cut.pace.first_step.filter(|_| cut.alone && send.position == 0).map_or(cut.piece, |step| step as usize);
    send.position += transport.send_pieces(send.peer, zerocopy::transmute!(header), payload, first)?;
    Ok(())
}

/// Packs the send's next piece behind `header`.
fn send_piece<B: Buffer>(
    transport: &mut impl Transport,
    send: &mut Send<B>,
    header: impl IntoBytes + Immutable,
    cut: Cut,
) -> Result<(), SendError> {
    let room = cut.piece.min(send.buffer.size() - send.position);
    if cut.pace.gathers
        && let Some(bytes) = send.buffer.as_slice()
    {
        transport.send_gathered(send.peer, header.as_bytes(), &bytes[send.position..][..room])?;
        send.position += room;
        return Ok(());
    }
    send_frame(transport, send.peer, header, room, |body| {
        let len = if room == 0 { 0 } else { send.buffer.pack(send.position, body, cut.pace.stores) };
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
    transport.send_in_parts::<H>(to, room, |front: &mut [u8], body: &mut [u8]| {
        // The header goes last: if its store misses the cache, it holds up every streaming store behind it.
        let len = fill(body);
        front.copy_from_slice(header.as_bytes());
        len
    })
}
