//! What a message says of itself, and what a receive asks for.

/// The wire gives a context 24 bits.
pub const MAX_CONTEXT: u32 = (1 << 24) - 1;

/// Whether a tag is one of the MPI library's own, which its collectives use.
pub fn is_collective(tag: i32) -> bool {
    tag < Pattern::ANY_TAG
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Envelope {
    /// The communicator.
    pub context: u32,
    /// The sender's rank in it.
    pub source: u32,
    /// Negative tags are the MPI library's own.
    pub tag: i32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Pattern {
    pub context: u32,
    pub source: u32,
    pub tag: i32,
}

/// Which of source and tag a pattern leaves open, as a number below [`KINDS`].
pub(super) type Kind = usize;
pub(super) const KINDS: usize = 4;
const OPEN_SOURCE: Kind = 1;
const OPEN_TAG: Kind = 2;

impl Pattern {
    pub const ANY_SOURCE: u32 = u32::MAX;
    /// Matches every tag but the negative ones.
    pub const ANY_TAG: i32 = -1;

    pub fn matches(self, envelope: Envelope) -> bool {
        (self.source == envelope.source || self.source == Self::ANY_SOURCE)
            && (self.tag == envelope.tag || (self.tag == Self::ANY_TAG && envelope.tag >= 0))
    }

    /// Whether some message matches both.
    pub fn overlaps(self, other: Self) -> bool {
        let covers = |open: i32, tag: i32| open == tag || (open == Self::ANY_TAG && tag >= 0);
        self.context == other.context
            && (self.source == other.source || self.source == Self::ANY_SOURCE || other.source == Self::ANY_SOURCE)
            && (covers(self.tag, other.tag) || covers(other.tag, self.tag))
    }

    /// A hash. Tags that differ only in their last four bits, as a program's usually do, get neighbouring buckets.
    #[inline(always)]
    pub(super) fn spread(self) -> u32 {
        const GOLDEN: u64 = 0x9e37_79b9_7f4a_7c15;
        let key = (u64::from(self.source) << 32 | u64::from(self.tag as u32 >> 4))
            ^ u64::from(self.context).wrapping_mul(GOLDEN);
        let product = u128::from(key) * u128::from(GOLDEN);
        (((product >> 64) ^ (product >> 24)) as u32).wrapping_add(self.tag as u32 & 15)
    }

    pub(super) fn kind(self) -> Kind {
        usize::from(self.source == Self::ANY_SOURCE) * OPEN_SOURCE + usize::from(self.tag == Self::ANY_TAG) * OPEN_TAG
    }
}

impl Envelope {
    /// The one pattern of this kind that matches, if there is one.
    #[inline(always)]
    pub(super) fn pattern(self, kind: Kind) -> Option<Pattern> {
        let pattern = Pattern {
            context: self.context,
            source: if kind & OPEN_SOURCE == 0 { self.source } else { Pattern::ANY_SOURCE },
            tag: if kind & OPEN_TAG == 0 { self.tag } else { Pattern::ANY_TAG },
        };
        (kind & OPEN_TAG == 0 || self.tag >= 0).then_some(pattern)
    }
}
