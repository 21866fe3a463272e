//! The card as the UD protocol's wire.

use super::channel::Channel;
use super::protocol::Wire;
use crate::adapter::Adapter;
use crate::address::Address;
use crate::buffers::Pool;
use crate::driver::{Driver, Fault, INLINE_ADDRESSED, Position, SendQueue, Signal, mlx5::Mlx5};
use crate::{Error, datagram};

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

    /// The inbox and the wire share the queue pair, so it must let go of their buffers before either is dropped.
    pub fn stop(&mut self) {
        self.queue.stop();
    }

    /// Whether a datagram that asked for a completion has yet to leave.
    pub fn is_sending(&self) -> bool {
        self.fault.is_none() && self.queue.cursors().awaits(self.queue.cursors().signalled)
    }
}

#[inline(always)]
fn send_copy<Q: SendQueue>(queue: &mut Q, to: &Q::Path, packet: &[u8], signal: Signal) -> Result<(), Fault> {
    queue.send_inline(Some(to), packet.len(), signal, |space| {
        space.copy_from_slice(packet);
        packet.len()
    })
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
        if !self.has_room() {
            return;
        }
        let signal = if resent { Signal::Always } else { Signal::Seldom };
        let posted = match len <= INLINE_ADDRESSED {
            true => send_copy(&mut self.queue, to, self.pool.buffers.bytes(buffer.into(), len), signal),
            false => self.queue.send(Some(to), self.pool.buffers.segment(buffer.into(), len), signal),
        };
        self.note(posted);
        if resent {
            self.resent_until[usize::from(buffer)] = self.queue.cursors().head;
        }
    }

    fn send_bare(&mut self, to: &D::Path, packet: &[u8], last: bool) {
        let posted = send_copy(&mut self.queue, to, packet, if last { Signal::Always } else { Signal::Seldom });
        self.note(posted);
    }
}

// What an idle peer costs, but for its entries in the two indices.
const _: () = assert!(size_of::<Channel<<Mlx5 as Driver>::Path>>() <= 120);
