//! A UD QP as the UD protocol's wire.

use super::flights::MOST_BUFFERS;
use super::wire::{SHORT, Wire};
use crate::adapter::Adapter;
use crate::address::Address;
use crate::ah_cache::{AhCache, Destination};
use crate::buffers::Buffers;
use crate::driver::{Driver, Fault, Fill, SendQueue, Signal, WqeIndex, copy_of};
use crate::{Error, datagram};
use rustmx_verbs_sys::Event;

const COUNTED: &str = "the protocol has counted the spare buffers";

/// The sending half of the UD QP, with the registered buffers in which packets wait to be acknowledged.
pub struct UdQp<D: Driver> {
    pub sq: D::Sq,
    buffers: Buffers,
    /// The one freed last is used next, since it is still in the cache.
    free: Vec<u16>,
    /// By buffer, where the WQE that last resent it ends.
    resent_until: Vec<WqeIndex>,
    /// Buffers whose packet has arrived, but which the card may still read. Reused, one would tear that copy.
    cooling: Vec<u16>,
    ah_cache: AhCache<D>,
    adapter: Adapter,
    /// Why the QP has stopped.
    pub fault: Option<Fault>,
}

impl<D: Driver> UdQp<D> {
    pub fn new(adapter: Adapter, sq: D::Sq) -> Result<Self, Error> {
        let buffers = Buffers::new(&adapter.context, Self::BUFFERS.into(), adapter.address.mtu_bytes())?;
        let (free, resent_until) = ((0..Self::BUFFERS).rev().collect(), vec![0; Self::BUFFERS.into()]);
        let (cooling, ah_cache) = Default::default();
        Ok(Self { sq, buffers, free, resent_until, cooling, ah_cache, adapter, fault: None })
    }

    pub fn note(&mut self, result: Result<(), Fault>) {
        self.fault = self.fault.or(result.err());
    }

    pub fn complete(&mut self, position: WqeIndex, result: Result<(), Fault>) {
        self.sq.complete(position);
        self.note(result);
        let cursors = self.sq.cursors();
        let cooled = self.cooling.extract_if(.., |&mut buffer| !cursors.awaits(self.resent_until[usize::from(buffer)]));
        self.free.extend(cooled);
    }

    /// A dead device completes nothing, not even with an error, so only its events tell.
    pub fn take_async_events(&mut self) {
        while let Some(event) = self.adapter.context.next_event(0) {
            if matches!(event, Event::Fatal) {
                self.note(Err(Fault::Device));
            }
        }
    }

    /// Whether a datagram that asked for a CQE has yet to leave.
    pub fn is_sending(&self) -> bool {
        self.fault.is_none() && self.sq.cursors().awaits(self.sq.cursors().signalled)
    }
}

impl<D: Driver> Wire for UdQp<D> {
    type Av = D::Av;

    const BUFFERS: u16 = MOST_BUFFERS;

    fn locate(&mut self, to: &Address) -> Result<Destination, Error> {
        self.ah_cache.locate(&self.adapter, to)
    }

    fn av(&self, to: Destination, token: u64) -> D::Av {
        self.ah_cache.av(to, datagram::av_key(token))
    }

    fn cause(&self, what: &str) -> String {
        self.adapter.cause(what)
    }

    fn is_down(&self) -> bool {
        self.adapter.is_down()
    }

    fn has_room(&self) -> bool {
        self.sq.has_room()
    }

    fn spare_buffers(&self) -> usize {
        self.free.len()
    }

    fn take_buffer(&mut self) -> u16 {
        self.free.pop().expect(COUNTED)
    }

    fn buffer(&mut self, buffer: u16, len: usize) -> &mut [u8] {
        self.buffers.bytes_mut(buffer.into(), len)
    }

    fn sent_packet(&self, buffer: u16, len: usize) -> &[u8] {
        self.buffers.bytes(buffer.into(), len)
    }

    fn free_unacknowledged(&mut self, buffer: u16) {
        self.resent_until[usize::from(buffer)] = self.sq.cursors().signalled;
        self.free_buffer(buffer, true);
    }

    fn free_buffer(&mut self, buffer: u16, resent: bool) {
        let cooling = resent && self.sq.cursors().awaits(self.resent_until[usize::from(buffer)]);
        if cooling { &mut self.cooling } else { &mut self.free }.push(buffer);
    }

    fn send(&mut self, to: &D::Av, buffer: u16, len: usize, resent: bool) {
        if !self.has_room() {
            return;
        }
        let signal = if resent { Signal::Always } else { Signal::Seldom };
        let posted = match len <= self.sq.inline_limit(Some(to)) {
            true => self.sq.send_inline(Some(to), len, signal, copy_of(self.buffers.bytes(buffer.into(), len))),
            false => self.sq.send(Some(to), self.buffers.sge(buffer.into(), len), signal),
        };
        self.sq.book(true);
        self.note(posted);
        if resent {
            self.resent_until[usize::from(buffer)] = self.sq.cursors().head;
        }
    }

    fn takes_short(&self, to: &D::Av) -> bool {
        self.sq.takes_short(Some(to), SHORT)
    }

    #[inline(always)]
    fn send_short(&mut self, to: &D::Av, fill: impl Fill) -> (u16, usize) {
        let mut kept = (0, 0);
        self.sq.send_short(
            Some(to),
            SHORT,
            Signal::Seldom,
            #[inline(always)]
            |packet| {
                let len = fill(packet);
                kept = (self.free.pop().expect(COUNTED), len);
                self.buffers.bytes_mut(kept.0.into(), SHORT).copy_from_slice(packet);
                len
            },
        );
        kept
    }

    fn send_bare(&mut self, to: &D::Av, packet: &[u8], last: bool) {
        let signal = if last { Signal::Always } else { Signal::Seldom };
        let posted = self.sq.send_inline(Some(to), packet.len(), signal, copy_of(packet));
        self.sq.book(true);
        self.note(posted);
    }
}
