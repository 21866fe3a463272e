//! Writes work requests into a queue pair's ring of 64-byte blocks.

use super::doorbell::Doorbell;
use super::{barrier, unexpected_layout};
use crate::driver::{
    Cursors, Fault, INLINE_ADDRESSED, INLINE_CONNECTED, MOST_PLACES_PER_REQUEST, Position, Ringer, Segment, SendQueue,
    Signal,
};
use crate::{During, Error};
use rustmx_verbs_sys::QueuePair;
use rustmx_verbs_sys::abi::*;
use std::sync::Arc;

const BLOCK: usize = MLX5_SEND_WQE_BB;
/// A request's length is counted in these.
const UNIT: usize = 16;
/// Blocks between completions that nobody asked for: one in 64 short sends on a connection, and one in 32 with a path.
const SIGNAL_GAP: Position = 64;

pub struct Mlx5Queue {
    cursors: Cursors,
    ring: *mut u8,
    /// The ring's length in bytes, less one.
    mask: usize,
    record: *mut u32,
    /// As the control segment wants it, but for the length.
    number: u32,
    // Dropped before the pair, after which another may get a register at the same address.
    doorbell: Arc<Doorbell>,
    pair: Arc<QueuePair>,
    /// Takes inline bytes that would run off the ring's end.
    spill: Box<[u8; INLINE_CONNECTED]>,
}

// SAFETY: the pointers lead into the queue pair, which this value keeps alive and alone posts to.
unsafe impl Send for Mlx5Queue {}

impl Mlx5Queue {
    /// Where `offset` bytes into the request at `position` lie. No segment straddles the ring's end.
    #[inline(always)]
    fn place(&self, position: Position, offset: usize) -> usize {
        (usize::from(position) * BLOCK + offset) & self.mask
    }

    #[inline(always)]
    fn write<T>(&mut self, offset: usize, segment: T) {
        // SAFETY: segments are aligned and end within their block, and `has_room` shows that the card has left it.
        unsafe { self.ring.add(self.place(self.cursors.head, offset)).cast::<T>().write(segment) }
    }

    /// Returns the offset of the segment after the path.
    #[inline(always)]
    fn write_path(&mut self, to: Option<&mlx5_wqe_av>) -> usize {
        debug_assert!(self.has_room());
        let Some(path) = to else { return UNIT };
        self.write(UNIT, *path);
        UNIT + size_of::<mlx5_wqe_av>()
    }

    /// Adds the control segment to a request of `len` bytes, and gives it to the card.
    #[inline(always)]
    fn post(&mut self, opcode: u8, len: usize, signal: Signal) {
        let (position, blocks) = (self.cursors.head, len.div_ceil(BLOCK));
        let signalled = self.cursors.advance(blocks as Position, signal, SIGNAL_GAP);
        self.announce(position, blocks, opcode, len, signalled);
    }

    #[inline(always)]
    #[expect(clippy::manual_div_ceil, reason = "`div_ceil` guards against overflow, at twice the instructions")]
    fn announce(&self, position: Position, blocks: usize, opcode: u8, len: usize, signalled: bool) {
        let control = mlx5_wqe_ctrl_seg {
            opmod_idx_opcode: (u32::from(position) << 8 | u32::from(opcode)).to_be(),
            qpn_ds: self.number | u32::from(((len + UNIT - 1) / UNIT) as u8).to_be(),
            // A no-op needs no peer, so only its fence makes it wait for the reads before it.
            fm_ce_se: if signalled { MLX5_WQE_CTRL_CQ_UPDATE } else { 0 }
                | if opcode == MLX5_OPCODE_NOP { MLX5_WQE_CTRL_FENCE } else { 0 },
            ..Default::default()
        };
        let (ring, mask, start) = (self.ring, self.mask, self.place(position, 0));

        let head = position.wrapping_add(blocks as Position);
        // SAFETY: the segment has no padding, and as two words takes fewer stores. The ring, the record
        // and the register live as long as the pair, and the request is whole.
        unsafe {
            ring.add(start).cast::<[u64; 2]>().write(std::mem::transmute::<mlx5_wqe_ctrl_seg, [u64; 2]>(control));
            barrier::before_record();
            self.record.write_volatile(u32::from(head).to_be());
            self.doorbell.ring(ring, mask, start, blocks);
        }
    }

    #[cold]
    fn unspill(&mut self, start: usize, len: usize) {
        let (before, after) = self.spill[..len].split_at(len.min(self.mask + 1 - start));
        // SAFETY: the two parts are the end and the start of the ring, which `has_room` shows to be free.
        unsafe {
            self.ring.add(start).copy_from_nonoverlapping(before.as_ptr(), before.len());
            self.ring.copy_from_nonoverlapping(after.as_ptr(), after.len());
        }
    }
}

/// A short send has its bytes in one block, which is the first unless a path fills that.
#[inline(always)]
fn short_blocks(to: Option<&mlx5_wqe_av>) -> usize {
    1 + usize::from(to.is_some())
}

/// Where a request's inline bytes start.
#[inline(always)]
fn inline_offset(to: Option<&mlx5_wqe_av>) -> usize {
    UNIT + to.map_or(0, size_of_val) + size_of::<mlx5_wqe_inl_data_seg>()
}

#[inline(always)]
fn inline_header(len: usize) -> mlx5_wqe_inl_data_seg {
    mlx5_wqe_inl_data_seg { byte_count: (len as u32 | MLX5_INLINE_SEG).to_be() }
}

#[inline(always)]
pub fn pointer_to(segment: Segment) -> mlx5_wqe_data_seg {
    debug_assert!(segment.len > 0, "the card reads a length of zero as 2 GiB");
    mlx5_wqe_data_seg { byte_count: segment.len.to_be(), lkey: segment.key.to_be(), addr: segment.address.to_be() }
}

fn remote(segment: Segment) -> mlx5_wqe_raddr_seg {
    mlx5_wqe_raddr_seg { raddr: segment.address.to_be(), rkey: segment.key.to_be(), reserved: 0 }
}

impl SendQueue for Mlx5Queue {
    type Path = mlx5_wqe_av;

    fn new(pair: Arc<QueuePair>, ringer: Ringer) -> Result<Self, Error> {
        let view = pair.mlx5_view().during("map a send queue")?;
        // A full ring must hold a request that asked for a completion, and positions must not lap.
        let sizes = 2 * u32::from(SIGNAL_GAP)..=1 << 15;
        if view.sq_stride as usize != BLOCK || !view.sq_wqe_cnt.is_power_of_two() || !sizes.contains(&view.sq_wqe_cnt) {
            return Err(unexpected_layout("a send queue"));
        }
        Ok(Self {
            cursors: Cursors::new(view.sq_wqe_cnt as Position - MOST_PLACES_PER_REQUEST),
            ring: view.sq_buf,
            mask: view.sq_wqe_cnt as usize * BLOCK - 1,
            record: view.dbrec.wrapping_add(MLX5_SND_DBR),
            number: (pair.number() << 8).to_be(),
            doorbell: Doorbell::at(view.bf_reg, view.bf_size as usize, ringer),
            pair,
            spill: Box::new([0; INLINE_CONNECTED]),
        })
    }

    fn pair(&self) -> &QueuePair {
        &self.pair
    }

    #[inline(always)]
    fn cursors(&self) -> &Cursors {
        &self.cursors
    }

    #[inline(always)]
    fn send_inline(
        &mut self,
        to: Option<&mlx5_wqe_av>,
        max_len: usize,
        signal: Signal,
        fill: impl FnOnce(&mut [u8]) -> usize,
    ) -> Result<(), Fault> {
        assert!(max_len <= if to.is_some() { INLINE_ADDRESSED } else { INLINE_CONNECTED });
        let offset = self.write_path(to);
        let start = self.place(self.cursors.head, offset) + size_of::<mlx5_wqe_inl_data_seg>();
        let fits = start + max_len - 1 <= self.mask;
        let bytes = if fits { self.ring.wrapping_add(start) } else { self.spill.as_mut_ptr() };
        // SAFETY: either holds `max_len` initialised bytes, and by `has_room` the card has left those of the ring.
        let len = fill(unsafe { std::slice::from_raw_parts_mut(bytes, max_len) });
        assert!(len <= max_len);
        if !fits {
            self.unspill(start, len);
        }
        self.write(offset, inline_header(len));
        self.post(MLX5_OPCODE_SEND, inline_offset(to) + len, signal);
        Ok(())
    }

    #[inline(always)]
    fn takes_short(&self, to: Option<&mlx5_wqe_av>, max_len: usize) -> bool {
        let blocks = short_blocks(to);
        max_len <= blocks * BLOCK - inline_offset(to)
            && usize::from(self.cursors.booked.wrapping_sub(self.cursors.head)) >= blocks
    }

    #[inline(always)]
    fn send_short(
        &mut self,
        to: Option<&mlx5_wqe_av>,
        max_len: usize,
        signal: Signal,
        fill: impl FnOnce(&mut [u8]) -> usize,
    ) {
        let (position, blocks) = (self.cursors.head, short_blocks(to));
        assert!(max_len <= blocks * BLOCK - inline_offset(to));
        debug_assert!(self.takes_short(to, max_len));
        let (first, last) = (self.place(position, 0), self.place(position, (blocks - 1) * BLOCK));
        // SAFETY: the card has left booked blocks. The path ends the first, and the bytes lie within the last.
        let len = unsafe {
            let bytes = self.ring.add(last + inline_offset(to) % BLOCK);
            if let Some(path) = to {
                self.ring.add(first + UNIT).cast::<mlx5_wqe_av>().write(*path);
            }
            let len = fill(std::slice::from_raw_parts_mut(bytes, max_len));
            assert!(len <= max_len);
            bytes.cast::<mlx5_wqe_inl_data_seg>().sub(1).write(inline_header(len));
            len
        };
        self.cursors.head = position.wrapping_add(blocks as Position);
        if signal == Signal::Always {
            self.cursors.signalled = self.cursors.head;
        }
        self.announce(position, blocks, MLX5_OPCODE_SEND, inline_offset(to) + len, signal == Signal::Always);
    }

    #[inline]
    fn book(&mut self, run: bool) -> Position {
        let unsignalled = self.cursors.head.wrapping_sub(self.cursors.signalled);
        // A run ends before the send that is due to ask for a completion.
        self.cursors.book(if run { (SIGNAL_GAP - 1).saturating_sub(unsignalled) } else { 0 })
    }

    fn unbook(&mut self) -> Position {
        std::mem::replace(&mut self.cursors.booked, self.cursors.head).wrapping_sub(self.cursors.head)
    }

    #[inline]
    fn send(&mut self, to: Option<&mlx5_wqe_av>, from: Segment, signal: Signal) -> Result<(), Fault> {
        let offset = self.write_path(to);
        self.write(offset, pointer_to(from));
        self.post(MLX5_OPCODE_SEND, offset + UNIT, signal);
        Ok(())
    }

    unsafe fn read(&mut self, to: Option<&mlx5_wqe_av>, from: Segment, into: Segment) -> Result<(), Fault> {
        let offset = self.write_path(to);
        self.write(offset, remote(from));
        self.write(offset + UNIT, pointer_to(into));
        self.post(MLX5_OPCODE_RDMA_READ, offset + 2 * UNIT, Signal::Always);
        Ok(())
    }

    fn probe(&mut self, to: Option<&mlx5_wqe_av>, from: Segment) -> Result<(), Fault> {
        let offset = self.write_path(to);
        self.write(offset, remote(from));
        self.post(MLX5_OPCODE_RDMA_READ, offset + UNIT, Signal::Always);
        Ok(())
    }

    fn confirm(&mut self, to: Option<&mlx5_wqe_av>) {
        if self.cursors.signalled != self.cursors.head && self.has_room() {
            let len = self.write_path(to);
            self.post(MLX5_OPCODE_NOP, len, Signal::Always);
        }
    }

    #[inline]
    fn complete(&mut self, position: Position) {
        if self.cursors.is_outstanding(position) {
            // SAFETY: we wrote a control segment there, and the card never writes to the ring.
            let control = unsafe { self.ring.add(self.place(position, 0)).cast::<mlx5_wqe_ctrl_seg>().read() };
            let units = u32::from_be(control.qpn_ds) as u8;
            self.cursors.tail = position.wrapping_add(Position::from(units).div_ceil((BLOCK / UNIT) as Position));
        }
    }

    fn restart(&mut self) {
        self.cursors = Cursors::new(self.cursors.limit);
    }
}
