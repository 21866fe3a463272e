//! Turns sends and replies into frames, as the transport has room.

use rustmx_transport::{Lane, PeerId, Reads, SendError, Stores, Transport};
use zerocopy::{Immutable, IntoBytes};

use crate::peers::{Backlog, Health};
use crate::send::{Send, Stage};
use crate::slab::Handle;
use crate::wire::{Announcement, ControlFrame, LongHeader, MAX_EAGER, PieceHeader, ShortHeader};
use crate::{Buffer, Engine, Mode, Outcome, remote};

/// Frames to one peer between polls: few enough that a two-way transfer drains as fast as it fills.
const STREAM_BURST: usize = 8;
/// The same for sends that had to wait, which are mostly short.
const SEND_BURST: usize = 256;
/// A message is cut in about this many, so that the two sides' copies overlap. More would cost more to start than they save.
const PIECES: usize = 4;

impl<T: Transport, B: Buffer> Engine<T, B> {
    /// Sends what waits in the backlogs, and returns the number of frames.
    pub(crate) fn pump_backlogs(&mut self) -> usize {
        let mut frames = 0;
        let mut place = 0;
        self.state.answers_wait = false;
        while let Some(&peer) = self.state.peers.backlogged.get(place) {
            // Connecting would ask the program's directory.
            if self.state.unattended && self.state.peers.route(peer).is_none() {
                place += 1;
                continue;
            }
            let route = self.route(peer);
            let mut backlog = self.state.peers[peer].backlog.take().expect("a backlogged peer");
            if let Some(route) = &route {
                // Whether it is full or has failed, the transport says more in a later poll.
                let _ = self.pump(peer, route, &mut backlog, &mut frames);
            }
            if backlog.is_empty() {
                self.state.peers.recycle(backlog);
            } else if route.is_some() {
                self.state.answers_wait |= !backlog.controls.is_empty();
                self.state.peers[peer].backlog = Some(backlog);
                place += 1;
                continue;
            }
            self.state.peers.backlogged.swap_remove(place);
        }
        frames
    }

    fn pump(&mut self, to: PeerId, route: &Lane, backlog: &mut Backlog, frames: &mut usize) -> Result<(), SendError> {
        while let Some(&control) = backlog.controls.front() {
            send_frame(&mut self.transport, to, ControlFrame::new(control), 0, |_| 0)?;
            backlog.controls.pop_front();
            *frames += 1;
        }
        let enough = *frames + SEND_BURST;
        while let Some(&send) = backlog.sends.front().filter(|_| *frames < enough) {
            self.launch(send, route, frames)?;
            backlog.sends.pop_front();
        }
        let enough = *frames + STREAM_BURST;
        while let Some(&send) = backlog.streams.front().filter(|_| *frames < enough) {
            if !self.stream(send, route)? {
                backlog.streams.pop_front();
            }
            *frames += 1;
        }
        Ok(())
    }

    /// Sends all that goes before the receiver answers. After an error, a later call carries on.
    pub(crate) fn launch(&mut self, handle: Handle, route: &Lane, frames: &mut usize) -> Result<(), SendError> {
        let Some((to, len)) = self.state.sends.get_mut(handle).map(|send| (send.peer, send.buffer.size())) else {
            return Ok(());
        };
        let must_hold = self.state.must_hold(to, len);
        let send = self.state.sends.at(handle.slot()).1;
        if self.state.unattended && !send.buffer.packs_unattended() {
            return Err(SendError::Full);
        }
        let transport = &mut self.transport;
        let envelope = send.envelope;
        let synchronous = send.mode == Mode::Synchronous;

        let cut = Cut::new(route, transport.stores(to), len);

        if send.stage == Stage::Queued {
            let small = len <= (route.eager_limit as usize).min(MAX_EAGER);
            let held = small && must_hold;
            if !small || held {
                offer(transport, send, handle, route)?;
                send.stage = Stage::Offered { held };
                *frames += 1;
                return Ok(());
            }
            if len <= cut.piece && !synchronous {
                send_piece(transport, send, ShortHeader::new(envelope), cut)?;
            } else {
                let header = LongHeader::begin(Announcement { envelope, len, send: synchronous.then_some(handle) });
                send_piece(transport, send, header, cut)?;
            }
            send.stage = Stage::Pushing;
            *frames += 1;
        }
        while send.position < len {
            send_piece(transport, send, PieceHeader::more(), cut)?;
            *frames += 1;
        }
        if synchronous {
            send.stage = Stage::Pushed;
        } else {
            self.state.finish_send(handle, Outcome::Sent);
        }
        Ok(())
    }

    /// Sends one piece that was pulled, and says whether more remain.
    fn stream(&mut self, handle: Handle, route: &Lane) -> Result<bool, SendError> {
        let Some(send) = self.state.sends.get_mut(handle) else { return Ok(false) };
        let Stage::Streaming { receive, end } = send.stage else { return Ok(false) };
        if self.state.unattended && !send.buffer.packs_unattended() {
            return Err(SendError::Full);
        }
        let cut = Cut::new(route, self.transport.stores(send.peer), end.next_multiple_of(64));
        // The last piece may run past `end`, which could lie inside an element. The receiver clips it.
        send_piece(&mut self.transport, send, PieceHeader::data(receive, send.position), cut)?;
        if send.position < end {
            return Ok(true);
        }
        send.stage = Stage::Streamed;
        if send.exposed.is_none() {
            self.state.finish_send(handle, Outcome::Sent);
        }
        Ok(false)
    }

    /// The route to a peer, made on first use. `None` if the peer has failed, now or before.
    #[inline]
    pub(crate) fn route(&mut self, to: PeerId) -> Option<Lane> {
        if self.state.peers[to].health != Health::Sound {
            return None;
        }
        self.state.peers.route(to).or_else(|| self.connect(to))
    }

    #[cold]
    fn connect(&mut self, to: PeerId) -> Option<Lane> {
        let peers = &mut self.state.peers;
        let name = peers[to].name;
        match peers.directory.address(name).and_then(|address| self.transport.connect(to, name, &address)) {
            Ok(route) => {
                tracing::info!("{} by {}", peers.describe(to), self.transport.explain());
                peers.set_route(to, route);
                peers[to].stats_row = self.state.stats.row(route.transport);
            }
            Err(reason) => self.state.fail(to, Health::Leaving, format_args!("is unreachable: {reason}")),
        }
        self.state.peers.route(to)
    }
}

/// How a payload goes into frames.
#[derive(Clone, Copy)]
struct Cut {
    piece: usize,
    stores: Stores,
}

impl Cut {
    #[inline]
    fn new(route: &Lane, stores: Stores, len: usize) -> Self {
        let longest = route.frame_limit as usize - size_of::<LongHeader>();
        let piece = (len / PIECES).max(route.min_piece as usize).min(longest);
        // Whole cache lines keep every piece aligned as the first is.
        Self { piece: if len <= piece { len } else { piece & !63 }, stores }
    }
}

fn offer<B: Buffer>(
    transport: &mut impl Transport,
    send: &mut Send<B>,
    handle: Handle,
    route: &Lane,
) -> Result<(), SendError> {
    let len = send.buffer.size();
    let readable = match route.reads {
        Reads::Never => false,
        Reads::OnStall => true,
        Reads::From(least) => len >= least as usize,
    };
    if readable && send.exposed.is_none() {
        send.exposed = remote::expose(transport, send.peer, &send.buffer).map(Box::new);
    }
    let key = send.exposed.as_ref().map_or(&[][..], |exposed| &exposed.1);
    let header = LongHeader::offer(Announcement { envelope: send.envelope, len, send: Some(handle) });
    let fill = |body: &mut [u8]| {
        body.copy_from_slice(key);
        key.len()
    };
    send_frame(transport, send.peer, header, key.len(), fill)
}

/// Packs the send's next piece behind `header`.
fn send_piece<B: Buffer>(
    transport: &mut impl Transport,
    send: &mut Send<B>,
    header: impl IntoBytes + Immutable,
    cut: Cut,
) -> Result<(), SendError> {
    let room = cut.piece.min(send.buffer.size() - send.position);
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
