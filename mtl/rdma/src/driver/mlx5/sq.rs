//! Writes WQEs into a QP's ring of 64-byte WQEBBs.

use super::atomic::AtomicSegment;
use super::barrier;
use super::doorbell::Doorbell;
use crate::driver::sq::*;
use crate::driver::{Change, Fault};
use crate::{During, Error};
use rustmx_verbs_sys::QueuePair;
use rustmx_verbs_sys::abi::*;
use std::sync::Arc;

const BLOCK: usize = MLX5_SEND_WQE_BB;
/// A WQE's length is counted in these.
const UNIT: usize = 16;
const INLINE_HEADER: usize = size_of::<mlx5_wqe_inl_data_seg>();
/// WQEBBs between CQEs that nobody asked for: one in 64 short sends on a connection, and one in 32 with an AV.
const SIGNAL_GAP: WqeIndex = 64;

/// A short send takes two WQEBBs with either form of AV, so only the others use the compact one.
#[derive(Clone, Copy, Default)]
pub struct Mlx5Av {
    pub full: mlx5_wqe_av,
    pub compact: bool,
}

/// The start of an `mlx5_wqe_av`, which is all of a compact one.
#[repr(C)]
struct CompactAv {
    key: u64,
    dqp_dct: u32,
    stat_rate_sl: u8,
    fl_mlid: u8,
    rlid: u16,
}

/// What a WQE does: its opcode, with the modifier and the fence that few have.
#[derive(Clone, Copy)]
struct Command {
    opcode: u8,
    modifier: u8,
    fenced: bool,
}

const fn plain(opcode: u8) -> Command {
    Command { opcode, modifier: 0, fenced: false }
}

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

    fn put<T>(&mut self, offset: usize, segment: T) {
        // SAFETY: segments are aligned and end within their WQEBB, and `has_room` shows that the card has left it.
        unsafe { self.next_wqebbs()[offset / BLOCK].add(offset % BLOCK).cast::<T>().write(segment) }
    }

    /// Starts a WQE, and returns the offset of the segment after its AV.
    fn write_av(&mut self, to: Option<&Mlx5Av>) -> usize {
        assert!(self.has_room());
        let Some(av) = to else { return UNIT };
        if av.compact {
            let mlx5_wqe_av { key, dqp_dct, stat_rate_sl, fl_mlid, rlid, .. } = av.full;
            self.put(
                UNIT,
                CompactAv { key, dqp_dct: dqp_dct & !MLX5_EXTENDED_UD_AV.to_be(), stat_rate_sl, fl_mlid, rlid },
            );
        } else {
            self.put(UNIT, av.full);
        }
        UNIT + av_len(to)
    }

    /// Starts a WQE that names a peer's memory, and returns the offset of the segment after that.
    fn write_remote(&mut self, to: Option<&Mlx5Av>, remote: Sge) -> usize {
        let offset = self.write_av(to);
        self.put(offset, mlx5_wqe_raddr_seg { raddr: remote.address.to_be(), rkey: remote.key.to_be(), reserved: 0 });
        offset + UNIT
    }

    /// Puts bytes at any offset of the next WQE, and returns where they end.
    fn put_bytes(&mut self, offset: usize, bytes: &[u8]) -> usize {
        assert!(offset + bytes.len() <= usize::from(MOST_WQEBBS_PER_WQE) * BLOCK);
        let start = (usize::from(self.cursors.head) * BLOCK + offset) & self.mask;
        let (before, after) = bytes.split_at(bytes.len().min(self.mask + 1 - start));
        // SAFETY: the two parts are the end and the start of the ring, which `has_room` shows to be free.
        unsafe {
            self.ring.add(start).copy_from_nonoverlapping(before.as_ptr(), before.len());
            self.ring.copy_from_nonoverlapping(after.as_ptr(), after.len());
        }
        offset + bytes.len()
    }

    /// Its QP has been through the reset state.
    pub fn restart(&mut self) {
        self.cursors = Cursors::new(self.cursors.limit);
    }

    /// Changes the tag list of the QP's SRQ. It takes one WQEBB, and completes with a CQE of the list's.
    pub fn change_list(&mut self, change: Change) {
        let segment = super::tags::segment(change);
        let mut len = self.write_av(None);
        self.put(len, segment);
        len += size_of_val(&segment);
        if let Change::Append { into, .. } = change {
            self.put(len, pointer_to(into));
            len += UNIT;
        }
        let wqebbs = &self.next_wqebbs()[..1];
        self.announce(self.cursors.head, wqebbs, plain(MLX5_OPCODE_TAG_MATCHING), len, Signal::Seldom, None);
    }

    fn post(&mut self, command: Command, len: usize, signal: Signal) {
        let wqebbs = &self.next_wqebbs()[..len.div_ceil(BLOCK)];
        self.announce(self.cursors.head, wqebbs, command, len, signal, Some(SIGNAL_GAP));
    }

    /// Adds the control segment to the WQE of `len` bytes at `position`, and gives it to the card.
    #[inline(always)]
    #[expect(clippy::manual_div_ceil, reason = "`div_ceil` guards against overflow, at twice the instructions")]
    fn announce(
        &mut self,
        position: WqeIndex,
        wqebbs: &[*mut u8],
        command: Command,
        len: usize,
        signal: Signal,
        gap: Gap,
    ) {
        let Command { opcode, modifier, fenced } = command;
        let head = position.wrapping_add(wqebbs.len() as WqeIndex);
        let signalled = self.cursors.advance_to(head, signal, gap);
        let control = mlx5_wqe_ctrl_seg {
            opmod_idx_opcode: (u32::from(modifier) << 24 | u32::from(position) << 8 | u32::from(opcode)).to_be(),
            qpn_ds: self.qpn | u32::from(((len + UNIT - 1) / UNIT) as u8).to_be(),
            fm_ce_se: if signalled { MLX5_WQE_CTRL_CQ_UPDATE } else { 0 }
                | if fenced { MLX5_WQE_CTRL_FENCE } else { 0 },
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
        to: Option<&Mlx5Av>,
        max_len: usize,
        signal: Signal,
        fill: impl Fill,
    ) -> WqeIndex {
        assert!(if SHORT {
            self.takes_short(to, max_len)
        } else {
            self.has_room() && max_len <= self.inline_limit(to)
        });
        let offset = if SHORT { short_offset(to) } else { self.write_av(to) + INLINE_HEADER };
        let (position, wqebbs) = (self.cursors.head, self.next_wqebbs());
        let bytes = wqebbs[offset / BLOCK].wrapping_add(offset % BLOCK);
        let start = bytes.addr() - self.ring.addr();
        let fits = SHORT || start + max_len - 1 <= self.mask;
        // SAFETY: the card has left these WQEBBs. The AV is in the first, the header shares one with the first of the
        // bytes, and either place for those holds `max_len` initialised ones.
        let len = unsafe {
            if let Some(av) = to.filter(|_| SHORT) {
                wqebbs[0].add(UNIT).cast::<mlx5_wqe_av>().write(av.full);
            }
            let len = fill(std::slice::from_raw_parts_mut(if fits { bytes } else { self.spill.as_mut_ptr() }, max_len));
            assert!(len <= max_len);
            let header = mlx5_wqe_inl_data_seg { byte_count: (len as u32 | MLX5_INLINE_SEG).to_be() };
            bytes.cast::<mlx5_wqe_inl_data_seg>().sub(1).write(header);
            len
        };
        if !fits {
            self.unspill(offset, len);
        }
        let blocks = if SHORT { short_blocks(to) } else { (offset + len).div_ceil(BLOCK) };
        self.announce(
            position,
            &wqebbs[..blocks],
            plain(MLX5_OPCODE_SEND),
            offset + len,
            signal,
            (!SHORT).then_some(SIGNAL_GAP),
        );
        position.wrapping_add(blocks as WqeIndex)
    }

    #[cold]
    fn unspill(&mut self, offset: usize, len: usize) {
        let spill = *self.spill;
        self.put_bytes(offset, &spill[..len]);
    }
}

fn av_len(to: Option<&Mlx5Av>) -> usize {
    to.map_or(0, |av| if av.compact { size_of::<CompactAv>() } else { size_of::<mlx5_wqe_av>() })
}

/// A short send has its bytes in one WQEBB, which is the first unless an AV fills that.
fn short_blocks(to: Option<&Mlx5Av>) -> usize {
    1 + usize::from(to.is_some())
}

/// Where a short send's bytes start.
fn short_offset(to: Option<&Mlx5Av>) -> usize {
    UNIT + to.map_or(0, |av| size_of_val(&av.full)) + INLINE_HEADER
}

pub fn pointer_to(sge: Sge) -> mlx5_wqe_data_seg {
    debug_assert!(sge.len > 0, "the card reads a length of zero as 2 GiB");
    mlx5_wqe_data_seg { byte_count: sge.len.to_be(), lkey: sge.key.to_be(), addr: sge.address.to_be() }
}

impl SendQueue for Mlx5Sq {
    type Av = Mlx5Av;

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

    fn inline_limit(&self, to: Option<&Mlx5Av>) -> usize {
        INLINE_CONNECTED - av_len(to)
    }

    #[inline]
    fn send_inline(
        &mut self,
        to: Option<&Mlx5Av>,
        max_len: usize,
        signal: Signal,
        fill: impl Fill,
    ) -> Result<(), Fault> {
        self.post_inline::<false>(to, max_len, signal, fill);
        Ok(())
    }

    #[inline]
    fn takes_short(&self, to: Option<&Mlx5Av>, max_len: usize) -> bool {
        let blocks = short_blocks(to);
        max_len <= blocks * BLOCK - short_offset(to)
            && usize::from(self.cursors.booked.wrapping_sub(self.cursors.head)) >= blocks
    }

    #[inline(always)]
    fn send_short(&mut self, to: Option<&Mlx5Av>, max_len: usize, signal: Signal, fill: impl Fill) -> WqeIndex {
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

    fn send(&mut self, to: Option<&Mlx5Av>, from: Sge, signal: Signal) -> Result<(), Fault> {
        let offset = self.write_av(to);
        self.put(offset, pointer_to(from));
        self.post(plain(MLX5_OPCODE_SEND), offset + UNIT, signal);
        Ok(())
    }

    unsafe fn read(&mut self, to: Option<&Mlx5Av>, from: Sge, into: Sge) -> Result<(), Fault> {
        let offset = self.write_remote(to, from);
        if into.len > 0 {
            self.put(offset, pointer_to(into));
        }
        self.post(plain(MLX5_OPCODE_RDMA_READ), offset + usize::from(into.len > 0) * UNIT, Signal::Always);
        Ok(())
    }

    fn inline_write_limit(&self, to: Option<&Mlx5Av>) -> usize {
        self.inline_limit(to) - size_of::<mlx5_wqe_raddr_seg>()
    }

    fn write_inline(&mut self, to: Option<&Mlx5Av>, bytes: &[u8], into: Sge, signal: Signal) -> Result<(), Fault> {
        let offset = self.write_remote(to, into);
        self.put(offset, mlx5_wqe_inl_data_seg { byte_count: (bytes.len() as u32 | MLX5_INLINE_SEG).to_be() });
        let len = self.put_bytes(offset + INLINE_HEADER, bytes);
        self.post(plain(MLX5_OPCODE_RDMA_WRITE), len, signal);
        Ok(())
    }

    fn write(&mut self, to: Option<&Mlx5Av>, from: Sge, into: Sge, signal: Signal) -> Result<(), Fault> {
        let offset = self.write_remote(to, into);
        self.put(offset, pointer_to(from));
        self.post(plain(MLX5_OPCODE_RDMA_WRITE), offset + UNIT, signal);
        Ok(())
    }

    unsafe fn atomic(&mut self, to: Option<&Mlx5Av>, atomic: AtomicWork, at: Sge, reply: Sge) -> Result<(), Fault> {
        let segment @ AtomicSegment { opcode, modifier, .. } = AtomicSegment::new(atomic, reply.len as usize);
        let offset = self.write_remote(to, at);
        let offset = self.put_bytes(offset, segment.bytes());
        self.put(offset, pointer_to(reply));
        self.post(Command { opcode, modifier, fenced: atomic.fenced }, offset + UNIT, Signal::Always);
        Ok(())
    }

    fn request_cqe(&mut self, to: Option<&Mlx5Av>) {
        if self.cursors.signalled != self.cursors.head && self.has_room() {
            let len = self.write_av(to);
            // A no-op needs no peer, so only its fence makes it wait for the reads before it.
            self.post(Command { fenced: true, ..plain(MLX5_OPCODE_NOP) }, len, Signal::Always);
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
