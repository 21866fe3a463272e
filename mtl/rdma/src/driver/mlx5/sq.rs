//! Writes WQEs into a QP's ring of 64-byte WQEBBs.

use super::barrier;
use super::doorbell::Doorbell;
use crate::driver::Fault;
use crate::driver::sq::*;
use crate::{During, Error};
use rustmx_verbs_sys::QueuePair;
use rustmx_verbs_sys::abi::*;
use std::sync::Arc;

const BLOCK: usize = MLX5_SEND_WQE_BB;
/// A WQE's length is counted in these.
const UNIT: usize = 16;
/// WQEBBs between CQEs that nobody asked for: one in 64 short sends on a connection, and one in 32 with an AV.
const SIGNAL_GAP: WqeIndex = 64;

/// A send queue whose WQEs we write in place: a control segment, an AV unless on RC, and then the data or its address.
pub struct Mlx5Sq {
    cursors: Cursors,
    ring: *mut u8,
    /// The ring's length in bytes, less one.
    mask: usize,
    record: *mut u32,
    /// As the control segment wants it, but for the length.
    qpn: u32,
    // Dropped before the QP, after which another may get a register at the same address.
    doorbell: Arc<Doorbell>,
    qp: Arc<QueuePair>,
    /// Takes inline bytes that would run off the ring's end.
    spill: Box<[u8; INLINE_CONNECTED]>,
}

// SAFETY: the pointers lead into the QP, which this value keeps alive and alone posts to.
unsafe impl Send for Mlx5Sq {}

impl Mlx5Sq {
    /// The WQEBBs that the next WQE may take. They wrap at the ring's end, which no segment straddles.
    #[inline(always)]
    fn next_wqebbs(&self) -> [*mut u8; MOST_WQEBBS_PER_WQE as usize] {
        let at = |index| self.wqebb(usize::from(self.cursors.head) + index);
        [at(0), at(1), at(2), at(3)]
    }

    #[inline]
    fn wqebb(&self, position: usize) -> *mut u8 {
        self.ring.wrapping_add((position * BLOCK) & self.mask)
    }

    fn write<T>(&mut self, offset: usize, segment: T) {
        // SAFETY: segments are aligned and end within their WQEBB, and `has_room` shows that the card has left it.
        unsafe { self.next_wqebbs()[offset / BLOCK].add(offset % BLOCK).cast::<T>().write(segment) }
    }

    /// Starts a WQE, and returns the offset of the segment after its AV.
    fn write_av(&mut self, to: Option<&mlx5_wqe_av>) -> usize {
        assert!(self.has_room());
        let Some(av) = to else { return UNIT };
        self.write(UNIT, *av);
        UNIT + size_of::<mlx5_wqe_av>()
    }

    /// Its QP has been through the reset state.
    pub fn restart(&mut self) {
        self.cursors = Cursors::new(self.cursors.limit);
    }

    fn post(&mut self, opcode: u8, len: usize, signal: Signal) {
        let wqebbs = &self.next_wqebbs()[..len.div_ceil(BLOCK)];
        self.announce(self.cursors.head, wqebbs, opcode, len, signal, Some(SIGNAL_GAP));
    }

    /// Adds the control segment to the WQE of `len` bytes at `position`, and gives it to the card.
    #[inline(always)]
    #[expect(clippy::manual_div_ceil, reason = "`div_ceil` guards against overflow, at twice the instructions")]
    fn announce(&mut self, position: WqeIndex, wqebbs: &[*mut u8], opcode: u8, len: usize, signal: Signal, gap: Gap) {
        let head = position.wrapping_add(wqebbs.len() as WqeIndex);
        let signalled = self.cursors.advance_to(head, signal, gap);
        let control = mlx5_wqe_ctrl_seg {
            opmod_idx_opcode: (u32::from(position) << 8 | u32::from(opcode)).to_be(),
            qpn_ds: self.qpn | u32::from(((len + UNIT - 1) / UNIT) as u8).to_be(),
            // A no-op needs no peer, so only its fence makes it wait for the reads before it.
            fm_ce_se: if signalled { MLX5_WQE_CTRL_CQ_UPDATE } else { 0 }
                | if opcode == MLX5_OPCODE_NOP { MLX5_WQE_CTRL_FENCE } else { 0 },
            ..Default::default()
        };
        // SAFETY: the segment has no padding, and as two words takes fewer stores. The ring, the record
        // and the register live as long as the QP, and the WQE is whole.
        unsafe {
            wqebbs[0].cast::<[u64; 2]>().write(std::mem::transmute::<mlx5_wqe_ctrl_seg, [u64; 2]>(control));
            barrier::before_record();
            self.record.write_volatile(u32::from(head).to_be());
            self.doorbell.ring(wqebbs);
        }
    }

    /// Posts an inline send, and returns where it ends.
    /// One that is `SHORT` has booked room, and so never wraps or is due a CQE.
    #[inline(always)]
    fn post_inline<const SHORT: bool>(
        &mut self,
        to: Option<&mlx5_wqe_av>,
        max_len: usize,
        signal: Signal,
        fill: impl Fill,
    ) -> WqeIndex {
        let limit = if to.is_some() { INLINE_ADDRESSED } else { INLINE_CONNECTED };
        assert!(if SHORT { self.takes_short(to, max_len) } else { self.has_room() && max_len <= limit });
        let (position, wqebbs, offset) = (self.cursors.head, self.next_wqebbs(), inline_offset(to));
        let bytes = wqebbs[offset / BLOCK].wrapping_add(offset % BLOCK);
        let start = bytes.addr() - self.ring.addr();
        let fits = SHORT || start + max_len - 1 <= self.mask;
        // SAFETY: the card has left these WQEBBs. The AV ends the first, the header shares one with the first of the
        // bytes, and either place for those holds `max_len` initialised ones.
        let len = unsafe {
            if let Some(av) = to {
                wqebbs[0].add(UNIT).cast::<mlx5_wqe_av>().write(*av);
            }
            let len = fill(std::slice::from_raw_parts_mut(if fits { bytes } else { self.spill.as_mut_ptr() }, max_len));
            assert!(len <= max_len);
            let header = mlx5_wqe_inl_data_seg { byte_count: (len as u32 | MLX5_INLINE_SEG).to_be() };
            bytes.cast::<mlx5_wqe_inl_data_seg>().sub(1).write(header);
            len
        };
        if !fits {
            self.unspill(start, len);
        }
        let blocks = if SHORT { short_blocks(to) } else { (offset + len).div_ceil(BLOCK) };
        self.announce(
            position,
            &wqebbs[..blocks],
            MLX5_OPCODE_SEND,
            offset + len,
            signal,
            (!SHORT).then_some(SIGNAL_GAP),
        );
        position.wrapping_add(blocks as WqeIndex)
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

/// A short send has its bytes in one WQEBB, which is the first unless an AV fills that.
fn short_blocks(to: Option<&mlx5_wqe_av>) -> usize {
    1 + usize::from(to.is_some())
}

/// Where a WQE's inline bytes start.
fn inline_offset(to: Option<&mlx5_wqe_av>) -> usize {
    UNIT + to.map_or(0, size_of_val) + size_of::<mlx5_wqe_inl_data_seg>()
}

pub fn pointer_to(sge: Sge) -> mlx5_wqe_data_seg {
    debug_assert!(sge.len > 0, "the card reads a length of zero as 2 GiB");
    mlx5_wqe_data_seg { byte_count: sge.len.to_be(), lkey: sge.key.to_be(), addr: sge.address.to_be() }
}

impl SendQueue for Mlx5Sq {
    type Av = mlx5_wqe_av;

    fn new(qp: Arc<QueuePair>, user: DoorbellUser) -> Result<Self, Error> {
        let view = qp.mlx5_view().during("map a send queue")?;
        // A full ring must hold a WQE that asked for a CQE, and positions must not lap.
        let sizes = 2 * u32::from(SIGNAL_GAP)..=1 << 15;
        if view.sq_stride as usize != BLOCK || !view.sq_wqe_cnt.is_power_of_two() || !sizes.contains(&view.sq_wqe_cnt) {
            return Err(Error::unknown_layout("a send queue"));
        }
        Ok(Self {
            cursors: Cursors::new(view.sq_wqe_cnt as WqeIndex - MOST_WQEBBS_PER_WQE),
            ring: view.sq_buf,
            mask: view.sq_wqe_cnt as usize * BLOCK - 1,
            record: view.dbrec.wrapping_add(MLX5_SND_DBR),
            qpn: (qp.number() << 8).to_be(),
            doorbell: Doorbell::at(view.bf_reg, view.bf_size as usize, user),
            qp,
            spill: Box::new([0; INLINE_CONNECTED]),
        })
    }

    fn queue_pair(&self) -> &QueuePair {
        &self.qp
    }

    fn cursors(&self) -> &Cursors {
        &self.cursors
    }

    #[inline]
    fn send_inline(
        &mut self,
        to: Option<&mlx5_wqe_av>,
        max_len: usize,
        signal: Signal,
        fill: impl Fill,
    ) -> Result<(), Fault> {
        self.post_inline::<false>(to, max_len, signal, fill);
        Ok(())
    }

    #[inline]
    fn takes_short(&self, to: Option<&mlx5_wqe_av>, max_len: usize) -> bool {
        let blocks = short_blocks(to);
        max_len <= blocks * BLOCK - inline_offset(to)
            && usize::from(self.cursors.booked.wrapping_sub(self.cursors.head)) >= blocks
    }

    #[inline(always)]
    fn send_short(&mut self, to: Option<&mlx5_wqe_av>, max_len: usize, signal: Signal, fill: impl Fill) -> WqeIndex {
        self.post_inline::<true>(to, max_len, signal, fill)
    }

    #[inline]
    fn book(&mut self, run: bool) -> WqeIndex {
        let unsignalled = self.cursors.head.wrapping_sub(self.cursors.signalled);
        // A run ends before the send that is due to ask for a CQE.
        self.cursors.book(if run { (SIGNAL_GAP - 1).saturating_sub(unsignalled) } else { 0 })
    }

    fn unbook(&mut self) -> WqeIndex {
        std::mem::replace(&mut self.cursors.booked, self.cursors.head).wrapping_sub(self.cursors.head)
    }

    fn send(&mut self, to: Option<&mlx5_wqe_av>, from: Sge, signal: Signal) -> Result<(), Fault> {
        let offset = self.write_av(to);
        self.write(offset, pointer_to(from));
        self.post(MLX5_OPCODE_SEND, offset + UNIT, signal);
        Ok(())
    }

    unsafe fn read(&mut self, to: Option<&mlx5_wqe_av>, from: Sge, into: Sge) -> Result<(), Fault> {
        let offset = self.write_av(to);
        self.write(offset, mlx5_wqe_raddr_seg { raddr: from.address.to_be(), rkey: from.key.to_be(), reserved: 0 });
        if into.len > 0 {
            self.write(offset + UNIT, pointer_to(into));
        }
        self.post(MLX5_OPCODE_RDMA_READ, offset + UNIT + usize::from(into.len > 0) * UNIT, Signal::Always);
        Ok(())
    }

    fn request_cqe(&mut self, to: Option<&mlx5_wqe_av>) {
        if self.cursors.signalled != self.cursors.head && self.has_room() {
            let len = self.write_av(to);
            self.post(MLX5_OPCODE_NOP, len, Signal::Always);
        }
    }

    #[inline]
    fn complete(&mut self, position: WqeIndex) {
        if self.cursors.is_outstanding(position) {
            // SAFETY: we wrote a control segment there, and the card never writes to the ring.
            let control = unsafe { self.wqebb(position.into()).cast::<mlx5_wqe_ctrl_seg>().read() };
            let units = u32::from_be(control.qpn_ds) as u8;
            self.cursors.tail = position.wrapping_add(WqeIndex::from(units).div_ceil((BLOCK / UNIT) as WqeIndex));
        }
    }
}
