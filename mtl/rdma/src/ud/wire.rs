//! The card as the UD protocol's wire.

use super::flights::MOST_BUFFERS;
use super::protocol::{SHORT, Wire};
use crate::adapter::Adapter;
use crate::address::Address;
use crate::buffers::Pool;
use crate::driver::{Driver, Fault, INLINE_ADDRESSED, Position, SendQueue, Signal, copy_of};
use crate::routes::{Destination, Routes};
use crate::{Error, datagram};
use rustmx_verbs_sys::Event;

pub struct Card<D: Driver> {
    queue: D::Queue,
    pool: Pool,
    /// By buffer, where the request that last resent it ends.
    resent_until: Vec<Position>,
    /// Buffers whose packet has arrived, but which the card may still read. Reused, one would tear that copy.
    cooling: Vec<u16>,
    routes: Routes<D>,
    adapter: Adapter,
    /// Why the queue pair has stopped.
    pub fault: Option<Fault>,
}

impl<D: Driver> Card<D> {
    pub fn new(adapter: Adapter, queue: D::Queue) -> Result<Self, Error> {
        let pool = Pool::new(&adapter.context, Self::BUFFERS, adapter.address.mtu_bytes())?;
        let resent_until = vec![0; Self::BUFFERS.into()];
        Ok(Self { queue, pool, resent_until, cooling: Vec::new(), routes: Routes::new(), adapter, fault: None })
    }

    #[inline(always)]
    pub fn note(&mut self, result: Result<(), Fault>) {
        if let Err(fault) = result {
            self.fault.get_or_insert(fault);
        }
    }

    pub fn complete(&mut self, position: Position, result: Result<(), Fault>) {
        self.queue.complete(position);
        self.note(result);
        let cursors = self.queue.cursors();
        let cooled = self.cooling.extract_if(.., |&mut buffer| !cursors.awaits(self.resent_until[usize::from(buffer)]));
        self.pool.free.extend(cooled);
    }

    /// A dead device completes nothing, not even with an error, so only its events tell.
    pub fn take_events(&mut self) {
        while let Some(event) = self.adapter.context.next_event(0) {
            if matches!(event, Event::Fatal) {
                self.note(Err(Fault::Device));
            }
        }
    }

    /// The inbox and the wire share the queue pair, so it must let go of their buffers before either is dropped.
    pub fn stop(&mut self) {
        self.queue.stop();
    }

    /// Whether a datagram that asked for a completion has yet to leave.
    pub fn is_sending(&self) -> bool {
        self.fault.is_none() && self.queue.cursors().awaits(self.queue.cursors().signalled)
    }
}

impl<D: Driver> Wire for Card<D> {
    type Path = D::Path;

    const BUFFERS: u16 = MOST_BUFFERS;

    fn locate(&mut self, to: &Address) -> Result<Destination, Error> {
        self.routes.locate(&self.adapter, to)
    }

    fn path(&self, to: Destination, token: u64) -> D::Path {
        self.routes.path(to, datagram::path_key(token))
    }

    fn cause(&self, what: &str) -> String {
        self.adapter.cause(what)
    }

    fn is_down(&self) -> bool {
        self.adapter.is_down()
    }

    #[inline(always)]
    fn has_room(&self) -> bool {
        self.queue.has_room()
    }

    #[inline(always)]
    fn spare_buffers(&self) -> usize {
        self.pool.free.len()
    }

    #[inline(always)]
    fn take_buffer(&mut self) -> u16 {
        self.pool.free.pop().expect("the protocol has counted the spare buffers")
    }

    #[inline(always)]
    fn buffer(&mut self, buffer: u16, len: usize) -> &mut [u8] {
        self.pool.buffers.bytes_mut(buffer.into(), len)
    }

    fn sent_packet(&self, buffer: u16, len: usize) -> &[u8] {
        self.pool.buffers.bytes(buffer.into(), len)
    }

    fn free_unacknowledged(&mut self, buffer: u16) {
        self.resent_until[usize::from(buffer)] = self.queue.cursors().signalled;
        self.free_buffer(buffer, true);
    }

    #[inline(always)]
    fn free_buffer(&mut self, buffer: u16, resent: bool) {
        let cooling = resent && self.queue.cursors().awaits(self.resent_until[usize::from(buffer)]);
        if cooling { &mut self.cooling } else { &mut self.pool.free }.push(buffer);
    }

    fn send(&mut self, to: &D::Path, buffer: u16, len: usize, resent: bool) {
        if !self.has_room() {
            return;
        }
        let signal = if resent { Signal::Always } else { Signal::Seldom };
        let posted = match len <= INLINE_ADDRESSED {
            true => self.queue.send_inline(Some(to), len, signal, copy_of(self.pool.buffers.bytes(buffer.into(), len))),
            false => self.queue.send(Some(to), self.pool.buffers.segment(buffer.into(), len), signal),
        };
        self.queue.book(true);
        self.note(posted);
        if resent {
            self.resent_until[usize::from(buffer)] = self.queue.cursors().head;
        }
    }

    #[inline(always)]
    fn takes_short(&self, to: &D::Path) -> bool {
        self.queue.takes_short(Some(to), SHORT)
    }

    #[inline(always)]
    fn send_short(&mut self, to: &D::Path, buffer: u16, fill: impl FnOnce(&mut [u8]) -> usize) -> usize {
        let (kept, mut len) = (self.pool.buffers.bytes_mut(buffer.into(), SHORT), 0);
        self.queue.send_short(
            Some(to),
            SHORT,
            Signal::Seldom,
            #[inline(always)]
            |packet| {
                len = fill(packet);
                kept.copy_from_slice(packet);
                len
            },
        );
        len
    }

    fn send_bare(&mut self, to: &D::Path, packet: &[u8], last: bool) {
        let signal = if last { Signal::Always } else { Signal::Seldom };
        let posted = self.queue.send_inline(Some(to), packet.len(), signal, copy_of(packet));
        self.queue.book(true);
        self.note(posted);
    }
}
