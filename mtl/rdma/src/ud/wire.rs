//! The card as the UD protocol's wire.

use super::channel::Channel;
use super::protocol::Wire;
use crate::adapter::Adapter;
use crate::address::Address;
use crate::buffers::Pool;
use crate::driver::{Driver, Fault, INLINE_ADDRESSED, Position, SendQueue, Signal, copy_of, mlx5::Mlx5};
use crate::{Error, datagram};

/// The longest short send. Copying this fixed length takes a few moves, where the true one would take a call.
const SHORT: usize = 60;

pub struct Card<D: Driver> {
    queue: D::Queue,
    pool: Pool,
    /// By buffer, where the request that last resent it ends.
    resent_until: Vec<Position>,
    /// Buffers whose packet has arrived, but which the card may still read. Reused, one would tear that copy.
    cooling: Vec<u16>,
    adapter: Adapter,
    /// Why the queue pair has stopped.
    pub fault: Option<Fault>,
}

impl<D: Driver> Card<D> {
    pub fn new(adapter: Adapter, queue: D::Queue) -> Result<Self, Error> {
        let pool = Pool::new(&adapter.context, Self::BUFFERS, adapter.address.mtu_bytes())?;
        Ok(Self { queue, pool, resent_until: vec![0; Self::BUFFERS.into()], cooling: Vec::new(), adapter, fault: None })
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

    /// Takes whatever the short path does not.
    #[inline(never)]
    fn send_slowly(&mut self, to: &D::Path, buffer: u16, len: usize, resent: bool) {
        if !self.has_room() {
            return;
        }
        let signal = if resent { Signal::Always } else { Signal::Seldom };
        let posted = match len <= INLINE_ADDRESSED {
            true => self.queue.send_inline(Some(to), len, signal, copy_of(self.pool.buffers.bytes(buffer.into(), len))),
            false => self.queue.send(Some(to), self.pool.buffers.segment(buffer.into(), len), signal),
        };
        self.queue.book(Some(Signal::Seldom));
        self.note(posted);
        if resent {
            self.resent_until[usize::from(buffer)] = self.queue.cursors().head;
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

    /// 2 MiB at the largest MTU: the full windows of three peers, and some for every other.
    const BUFFERS: u16 = 512;

    fn path(&mut self, to: &Address) -> Result<D::Path, Error> {
        datagram::path::<D>(&self.adapter, to)
    }

    fn cause(&self, what: &str) -> String {
        self.adapter.cause(what)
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

    #[inline(always)]
    fn free_buffer(&mut self, buffer: u16, resent: bool) {
        let cooling = resent && self.queue.cursors().awaits(self.resent_until[usize::from(buffer)]);
        if cooling { &mut self.cooling } else { &mut self.pool.free }.push(buffer);
    }

    #[inline(always)]
    fn send(&mut self, to: &D::Path, buffer: u16, len: usize, resent: bool) {
        if resent || len > SHORT || !self.queue.takes_short(Some(to), SHORT) {
            return self.send_slowly(to, buffer, len, resent);
        }
        let packet = self.pool.buffers.bytes(buffer.into(), SHORT);
        self.queue.send_short(Some(to), SHORT, Signal::Seldom, |space| {
            space.copy_from_slice(packet);
            len
        });
    }

    fn send_bare(&mut self, to: &D::Path, packet: &[u8], last: bool) {
        let signal = if last { Signal::Always } else { Signal::Seldom };
        let posted = self.queue.send_inline(Some(to), packet.len(), signal, copy_of(packet));
        self.queue.book(Some(Signal::Seldom));
        self.note(posted);
    }
}

// What an idle peer costs, but for its entries in the two indices.
const _: () = assert!(size_of::<Channel<<Mlx5 as Driver>::Path>>() <= 120);
