//! Send work requests, from their bytes.

use std::fmt;
use std::mem::offset_of;
use std::ops::Range;
use std::time::Duration;

use super::QpId;
use super::atomic::{self, Atomic};
use super::counters::Counter;
use super::device::Address;
use super::memory::{Span, Use};
use super::qp::{Kind, Qp};
use super::rules::{Breach, breach, require};
use super::tags::Change;
use crate::abi::*;
use crate::options::DeviceSpec;

pub const BLOCK: usize = MLX5_SEND_WQE_BB as usize;
/// The unit of a request's size.
const UNIT: usize = 16;
const SIZE_MASK: u32 = 0x3f;
const QPN_MASK: u32 = 0xff_ffff;
/// The flags' top three bits are a number: none, small, fence, strong order, and small with fence, which is libmlx5's.
const FENCE_MODE: u32 = 0xe0;
const KNOWN_FLAGS: u32 = MLX5_WQE_CTRL_CQ_UPDATE | MLX5_WQE_CTRL_SOLICITED | FENCE_MODE;

fn word(bytes: &[u8], offset: u32) -> u32 {
    u32::from_be(u32::from_prefix(&bytes[offset as usize..]))
}

/// The first eight bytes of a request, which are also what rings the doorbell.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Head {
    modifier: u8,
    pub index: u16,
    pub opcode: u32,
    pub qpn: u32,
    units: u32,
}

impl Head {
    pub fn read(bytes: &[u8]) -> Self {
        let (first, second) = (word(bytes, MODEL_CTRL_OPCODE), word(bytes, MODEL_CTRL_QPN));
        let (modifier, index) = ((first >> 24) as u8, (first >> 8) as u16);
        Self { modifier, index, opcode: first & 0xff, qpn: second >> 8, units: second & 0xff }
    }

    pub fn len(self) -> usize {
        (self.units & SIZE_MASK).max(1) as usize * UNIT
    }

    pub fn name(self) -> Option<(&'static str, Counter)> {
        Some(match self.opcode {
            MLX5_OPCODE_NOP => ("NOP", Counter::WrNop),
            MLX5_OPCODE_SEND => ("SEND", Counter::WrSend),
            MLX5_OPCODE_SEND_IMM => ("SEND_IMM", Counter::WrSendImm),
            MLX5_OPCODE_RDMA_WRITE => ("RDMA_WRITE", Counter::WrWrite),
            MLX5_OPCODE_RDMA_WRITE_IMM => ("RDMA_WRITE_IMM", Counter::WrWriteImm),
            MLX5_OPCODE_RDMA_READ => ("RDMA_READ", Counter::WrRead),
            MLX5_OPCODE_ATOMIC_CS => ("ATOMIC_CS", Counter::WrAtomic),
            MLX5_OPCODE_ATOMIC_FA => ("ATOMIC_FA", Counter::WrAtomic),
            MLX5_OPCODE_ATOMIC_MASKED_CS => ("ATOMIC_MASKED_CS", Counter::WrMaskedAtomic),
            MLX5_OPCODE_ATOMIC_MASKED_FA => ("ATOMIC_MASKED_FA", Counter::WrMaskedAtomic),
            MLX5_OPCODE_TAG_MATCHING => ("TAG_MATCHING", Counter::WrTagList),
            _ => return None,
        })
    }
}

pub enum Piece {
    /// A range of the request's own bytes.
    Inline(Range<usize>),
    Pointer(Span),
}

/// Where a UD or DC request goes.
#[derive(Clone, Copy, Default)]
pub struct Target {
    pub address: Address,
    pub qpn: u32,
    /// The DC key. A Q_Key is its upper half.
    pub key: u64,
    pub is_compact: bool,
}

/// Who has asked for a request.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Origin {
    #[default]
    Ring,
    /// The card reads a rendezvous into this entry of the tag list.
    Fetch(u16),
    /// And then tells the sender.
    Finish,
}

#[derive(Default)]
pub struct Request {
    pub bytes: Vec<u8>,
    /// Its first block, whatever its own head says.
    pub index: u16,
    pub head: Head,
    pub signaled: bool,
    pub solicited: bool,
    pub fenced: bool,
    pub origin: Origin,
    pub atomic: Option<Atomic>,
    pub change: Option<Change>,
    pub immediate: [u8; 4],
    pub target: Target,
    pub remote: Span,
    pub pieces: Vec<Piece>,
    pub len: u64,
    pub malformed: bool,

    /// The card leaves it alone until then.
    pub due: Duration,
    /// A digest of its buffers when it was rung, if it is being held back.
    pub digest: Option<u64>,
    pub begun: bool,
    /// It has overtaken the request before it, and waits only for its turn to complete.
    pub ran_ahead: bool,
    /// The responder, once it has accepted the request, and the bytes moved since.
    pub peer: Option<QpId>,
    pub moved: u64,
    pub silent_since: Option<Duration>,
    pub rnr_naks: u32,
    /// What a read brought for the CQE.
    pub reply: Vec<u8>,
}

impl Request {
    /// Cuts the request at `index` from the blocks that the doorbell record announced.
    pub fn cut(announced: &[u8], index: u16) -> Self {
        let head = Head::read(announced);
        let flags = u32::from(announced[MODEL_CTRL_FLAGS as usize]);
        Self {
            bytes: announced[..head.len().min(announced.len())].to_vec(),
            index,
            head,
            signaled: flags & MLX5_WQE_CTRL_CQ_UPDATE != 0,
            solicited: flags & MLX5_WQE_CTRL_SOLICITED != 0,
            fenced: flags & FENCE_MODE > MLX5_WQE_CTRL_INITIATOR_SMALL_FENCE,
            immediate: word(announced, MODEL_CTRL_IMMEDIATE).to_be_bytes(),
            ..Self::default()
        }
    }

    pub fn of_card(opcode: u32, origin: Origin) -> Self {
        Self { head: Head { opcode, ..Head::default() }, origin, ..Self::default() }
    }

    pub fn end(&self) -> u16 {
        self.index.wrapping_add(self.bytes.len().div_ceil(BLOCK) as u16)
    }

    /// A card ignores what follows the last inline byte.
    pub fn without_padding(&self) -> &[u8] {
        if let Some(Piece::Inline(data)) = self.pieces.last() { &self.bytes[..data.end] } else { &self.bytes }
    }

    /// An atomic is one too: it brings bytes back, and shares the limit on reads in flight.
    pub fn is_read(&self) -> bool {
        self.head.opcode == MLX5_OPCODE_RDMA_READ || self.atomic.is_some()
    }

    pub fn remote_use(&self) -> Use {
        match self.atomic {
            Some(_) => Use::RemoteAtomic,
            None if self.is_read() => Use::RemoteRead,
            None => Use::RemoteWrite,
        }
    }

    pub fn is_send(&self) -> bool {
        matches!(self.head.opcode, MLX5_OPCODE_SEND | MLX5_OPCODE_SEND_IMM)
    }

    pub fn pointers(&self) -> impl Iterator<Item = Span> {
        self.pieces.iter().filter_map(|piece| if let Piece::Pointer(span) = piece { Some(*span) } else { None })
    }

    pub fn parse(&mut self, qp: &Qp, spec: &DeviceSpec) -> Result<(), Breach> {
        let Head { modifier, index, opcode, qpn, units } = self.head;
        let flags = u32::from(self.bytes[MODEL_CTRL_FLAGS as usize]);
        require!(qpn == qp.number, Malformed, "the control segment names QP {qpn:#x}");
        require!(index == self.index, Malformed, "the control segment has index {index}");
        require!((1..=SIZE_MASK).contains(&units), Malformed, "its size is {units} units of 16 bytes");
        require!(self.head.len() == self.bytes.len(), Malformed, "its {units} units run past the doorbell record");
        let (known, masked) = (self.head.name().is_some(), atomic::is_masked(opcode));
        require!(known && (modifier == 0 || masked), Malformed, "opcode {opcode:#x}, modifier {modifier:#x}");
        let sound = flags & !KNOWN_FLAGS == 0 && flags & FENCE_MODE <= MLX5_WQE_CTRL_FENCE;
        require!(sound, Malformed, "its flags are {flags:#x}");
        if opcode == MLX5_OPCODE_NOP {
            return Ok(());
        }
        require!(qp.kind != Kind::Ud || self.is_send(), Malformed, "UD can only send");

        let mut at = MODEL_CTRL_SIZE as usize;
        if opcode == MLX5_OPCODE_TAG_MATCHING {
            self.change = Some(Change::parse(&self.bytes[at..])?);
            return Ok(());
        }
        if qp.kind != Kind::Rc {
            let compact = offset_of!(mlx5_wqe_av, reserved0);
            let start = mlx5_wqe_av::from_prefix(&self.bytes[self.segment(at, compact, "address vector")?]);
            let destination = u32::from_be(start.dqp_dct);
            let len = if destination & MLX5_EXTENDED_UD_AV != 0 { size_of::<mlx5_wqe_av>() } else { compact };
            let is_compact = len == compact;
            require!(!is_compact || spec.compact_avs, Malformed, "this card takes no compact address vector");
            let av = mlx5_wqe_av::from_prefix(&self.bytes[self.segment(at, len, "address vector")?]);
            let key = u64::from_be(u64::from_prefix(av.bytes()));
            self.target =
                Target { address: Address::of_wqe(&av, spec.roce), qpn: destination & QPN_MASK, key, is_compact };
            at += len;
        }
        if !self.is_send() {
            let remote = mlx5_wqe_raddr_seg::from_prefix(&self.bytes[self.segment(at, UNIT, "remote address")?]);
            self.remote = Span { key: u32::from_be(remote.rkey), address: u64::from_be(remote.raddr), len: 0 };
            at += UNIT;
        }
        if masked || matches!(opcode, MLX5_OPCODE_ATOMIC_CS | MLX5_OPCODE_ATOMIC_FA) {
            require!(if masked { spec.masked_atomics } else { spec.atomics }, Malformed, "this card lacks the opcode");
            let (atomic, len) = Atomic::parse(opcode, modifier, &self.bytes[at..])?;
            (self.atomic, at) = (Some(atomic), at + len);
        }
        while at < self.bytes.len() {
            let count = word(&self.bytes, at as u32);
            if count & MLX5_INLINE_SEG != 0 {
                require!(!self.is_read(), Malformed, "a read cannot have inline data");
                let len = count & !MLX5_INLINE_SEG;
                let data = self.segment(at + size_of::<mlx5_wqe_inl_data_seg>(), len as usize, "inline data")?;
                at = data.end.next_multiple_of(UNIT);
                self.len += u64::from(len);
                self.pieces.push(Piece::Inline(data));
            } else {
                require!(count > 0, ZeroLength, "a pointer segment has length 0, which a card reads as 2 GiB");
                self.len += u64::from(count);
                self.pieces.push(Piece::Pointer(Span::of_segment(&self.bytes[at..])));
                at += UNIT;
            }
        }
        if let Some(Atomic { width, .. }) = self.atomic {
            let fits = self.pieces.len() == 1 && self.len == width as u64;
            require!(fits, Malformed, "its reply needs one buffer of {width} bytes");
        }
        self.remote.len = self.len;
        Ok(())
    }

    fn segment(&self, at: usize, len: usize, name: &str) -> Result<Range<usize>, Breach> {
        let size = self.bytes.len();
        (at + len <= size)
            .then_some(at..at + len)
            .ok_or_else(|| breach!(Malformed, "the {name} runs past its {size} bytes"))
    }
}

impl fmt::Display for Request {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let name = self.head.name().map_or("unknown", |(name, _)| name);
        write!(out, "work request {} ({name}, bytes", self.index)?;
        for unit in self.bytes.chunks(UNIT).take(6) {
            write!(out, " {:032x}", u128::from_be_bytes(unit.try_into().unwrap_or_default()))?;
        }
        write!(out, ")")
    }
}
