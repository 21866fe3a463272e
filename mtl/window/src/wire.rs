//! The frames of windows. Numbers are little-endian, and the first byte is the kind.
//!
//! A request holds one piece: a header, its segments, and its data. Both ends count the requests from one origin to one
//! target, and a reply names the latest that is over.

use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, TryFromBytes, Unaligned};

use crate::action::Action;
use crate::reduce::{Element, Operator, Reduction};
use crate::shape::Segment;

// A change to any frame changes the fabric's `WIRE_VERSION`.
const PUT: u8 = 32;
const GET: u8 = 33;
const ACCUMULATE: u8 = 34;
const FETCH: u8 = 35;
const COMPARE_SWAP: u8 = 36;
const CHECK: u8 = 37;
const REPLY: u8 = 38;
const SIGNAL: u8 = 39;

/// In a request's count of segments: no other is under way, so none is likely to follow.
const ALONE: u32 = 1 << 31;

/// The most bytes that one request may ask for. It bounds what a frame can make a target allocate.
pub const LONGEST_RESULT: usize = 1 << 20;

#[derive(FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct Header {
    kind: u8,
    details: [u8; 3],
    /// The receiver's own number for it.
    pub window: U32,
    /// The sender's.
    pub rank: U32,
    /// A request's count of segments, or the low bits of the number of the request that a reply answers.
    number: U32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes)]
#[repr(u8)]
pub enum Signal {
    LockShared,
    LockExclusive,
    Grant,
    Unlock,
    Post,
    Complete,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes)]
#[repr(u8)]
pub enum Answer {
    /// More of the result follows.
    Part,
    Done,
    /// It reaches outside the window, and has changed nothing.
    Refused,
}

pub enum Frame<'a> {
    Request {
        action: Action,
        segments: &'a [Segment],
        len: usize,
        data: &'a [u8],
    },
    /// Every earlier request is over too.
    Reply {
        request: u32,
        answer: Answer,
        result: &'a [u8],
    },
    Signal(Signal),
}

/// Where a frame goes, and whom it is from.
#[derive(Clone, Copy)]
pub struct Route {
    pub window: u32,
    pub rank: u32,
}

impl Route {
    fn header(self, kind: u8, details: [u8; 3], number: u32) -> Header {
        Header { kind, details, window: self.window.into(), rank: self.rank.into(), number: number.into() }
    }

    pub fn request(self, action: Action, segments: usize, is_alone: bool) -> Header {
        let details = |Reduction { operator, element }| [operator as u8, element.kind, element.len];
        let (kind, details) = match action {
            Action::Put => (PUT, [0; 3]),
            Action::Get => (GET, [0; 3]),
            Action::Accumulate(reduction) => (ACCUMULATE, details(reduction)),
            Action::Fetch(reduction) => (FETCH, details(reduction)),
            Action::CompareSwap => (COMPARE_SWAP, [0; 3]),
            Action::Check => (CHECK, [0; 3]),
        };
        self.header(kind, details, segments as u32 | if is_alone { ALONE } else { 0 })
    }

    pub fn reply(self, request: u64, answer: Answer) -> Header {
        self.header(REPLY, [answer as u8, 0, 0], request as u32)
    }

    pub fn signal(self, signal: Signal) -> Header {
        self.header(SIGNAL, [signal as u8, 0, 0], 0)
    }
}

impl Header {
    /// Of a request.
    pub fn is_alone(&self) -> bool {
        self.number.get() & ALONE != 0
    }
}

/// `None` if the frame is malformed.
#[inline]
pub fn parse(frame: &[u8]) -> Option<(&Header, Frame<'_>)> {
    let (header, rest) = Header::ref_from_prefix(frame).ok()?;
    let ([detail, kind, len], number) = (header.details, header.number.get());
    let reduction = || {
        let operator = Operator::try_read_from_bytes(&[detail]).ok().filter(|_| len > 0)?;
        Some(Reduction { operator, element: Element { kind, len } })
    };
    let action = match header.kind {
        PUT => Action::Put,
        GET => Action::Get,
        ACCUMULATE => Action::Accumulate(reduction()?),
        FETCH => Action::Fetch(reduction()?),
        COMPARE_SWAP => Action::CompareSwap,
        CHECK => Action::Check,
        REPLY => {
            let answer = Answer::try_read_from_bytes(&[detail]).ok()?;
            return Some((header, Frame::Reply { request: number, answer, result: rest }));
        }
        SIGNAL => return Some((header, Frame::Signal(Signal::try_read_from_bytes(&[detail]).ok()?))),
        _ => return None,
    };
    let (segments, data) = <[Segment]>::ref_from_prefix_with_elems(rest, (number & !ALONE) as usize).ok()?;
    let add = |sum: usize, segment: &Segment| sum.checked_add(segment.size()).filter(|_| segment.size() > 0);
    let len = segments.iter().try_fold(0, add).filter(|len| (1..=crate::shape::LONGEST_PIECE).contains(len))?;
    let is_sound = data.len() == action.data_len(len)
        && action.result_len(len) <= LONGEST_RESULT
        && (!action.is_atomic() || len.is_multiple_of(action.element_len(len)));
    is_sound.then_some((header, Frame::Request { action, segments, len, data }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_that_parses_holds_just_the_bytes_that_it_names() {
        let sum = Reduction { operator: Operator::Sum, element: Element { kind: Element::SIGNED, len: 4 } };
        let header = Route { window: 1, rank: 2 }.request(Action::Fetch(sum), 1, true);
        let sound = [header.as_bytes(), Segment::run(16, 8).as_bytes(), &[0; 8]].concat();
        assert!(
            matches!(parse(&sound), Some((_, Frame::Request { action, len: 8, .. })) if action == Action::Fetch(sum))
        );
        let (mut rng, mut refused) = (fastrand::Rng::with_seed(1), 0);
        for _ in 0..20_000 {
            let mut frame = sound[..if rng.bool() { sound.len() } else { rng.usize(1..sound.len()) }].to_vec();
            let place = rng.usize(..frame.len());
            frame[place] = if rng.bool() { rng.u8(..) } else { rng.u8(32..40) };
            match parse(&frame) {
                Some((_, Frame::Request { action, segments, len, data })) => {
                    assert_eq!(segments.iter().map(Segment::size).sum::<usize>(), len);
                    assert!(data.len() == action.data_len(len) && action.result_len(len) <= LONGEST_RESULT);
                }
                other => refused += usize::from(other.is_none()),
            }
        }
        assert!(refused > 10_000);
    }
}
