//! The frames that engines exchange. Numbers are little-endian, and the first byte is the kind.

use rustmx_transport::PeerName;
use zerocopy::little_endian::{I32, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::matching::Envelope;
use crate::slab::Handle;

// A change to any frame changes the fabric's `WIRE_VERSION`.
const SHORT: u8 = 1;
const BEGIN: u8 = 2;
const MORE: u8 = 3;
const OFFER: u8 = 4;
const PULL: u8 = 5;
const DATA: u8 = 6;
const DONE: u8 = 7;
const CANCEL: u8 = 8;
const CANCELLED: u8 = 9;
const HOLD: u8 = 10;
const RESUME: u8 = 11;
const BROKEN: u8 = 12;
const LEAD: u8 = 13;
const LED_OFFER: u8 = 14;
const PAUSED: u8 = 15;

/// Before a whole message. With 8 bytes of payload and a transport's 12, it fits a card's completion entry.
#[derive(FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct ShortHeader {
    kind_and_context: U32,
    source: U32,
    tag: I32,
}

/// Before the first piece of a message, or before the key of an offered one.
#[derive(FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct LongHeader {
    short: ShortHeader,
    len: U64,
    send: U64,
}

/// Before a later piece.
#[derive(FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct PieceHeader {
    kind_and_offset: U64,
    receive: U64,
}

/// The whole of a frame that carries no payload.
#[derive(FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct ControlFrame {
    kind_and_context: U32,
    send: U64,
    receive: U64,
    start: U64,
    end: U64,
}

/// Any frame but a `Short` one, which is a whole message whose sender wants no answer.
#[derive(Debug, PartialEq, Eq)]
pub enum Frame<'a> {
    /// The first piece of an eager message. `More` frames bring the rest before any other envelope.
    Begin(Announcement, &'a [u8]),
    More(&'a [u8]),
    /// A message whose payload waits with its sender, and a key to read it with, which may be empty.
    Offer(Announcement, &'a [u8]),
    /// The same, but `Lead` frames will bring all of it straight away, unless a `Paused` says otherwise.
    LedOffer(Announcement, &'a [u8]),
    /// A piece of the message just offered, sent in the hope that its receive was posted. If not, it is dropped.
    Lead {
        offset: usize,
        bytes: &'a [u8],
    },
    /// A piece that a `Pull` asked for.
    Data {
        receive: Handle,
        offset: usize,
        bytes: &'a [u8],
    },
    Control(Control),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Announcement {
    pub envelope: Envelope,
    pub len: usize,
    /// Present if the sender waits for an answer.
    pub send: Option<Handle>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Control {
    /// Asks for bytes `start..end` of an offered message.
    Pull {
        send: Handle,
        receive: Handle,
        start: usize,
        end: usize,
        lead: Lead,
    },
    /// The `Lead` frames of a `LedOffer` have stopped short, so the receiver may use its key after all.
    Paused(Handle),
    /// The receiver has all that it wants.
    Done(Handle),
    /// Asks to withdraw a message. If a receive has matched it, there is no answer but the match's own.
    Cancel(Handle),
    Cancelled(Handle),
    /// The receiver is over its budget: offer messages instead of sending them.
    Hold,
    Resume,
    /// A collective has failed in this context, for want of `culprit`.
    Broken {
        context: u32,
        culprit: PeerName,
    },
}

/// What a receiver does with an offer's `Lead` frames.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lead {
    Dropped,
    /// The sender goes on from the last of them.
    Kept,
    /// It also counts on them for the whole message. Unless they pause, it will neither use its key nor say `Done`.
    Trusted,
}

impl ShortHeader {
    pub fn new(envelope: Envelope) -> Self {
        Self::of_kind(SHORT, envelope)
    }

    /// The same as two numbers. Read back from memory, a header would wait for every earlier store to reach the cache.
    pub fn words(envelope: Envelope) -> (u32, u64) {
        (envelope.context << 8 | u32::from(SHORT), u64::from(envelope.tag as u32) << 32 | u64::from(envelope.source))
    }

    #[inline(always)]
    pub fn write(room: &mut [u8], (first, second): (u32, u64)) {
        room[..4].copy_from_slice(&first.to_le_bytes());
        room[4..].copy_from_slice(&second.to_le_bytes());
    }

    fn of_kind(kind: u8, envelope: Envelope) -> Self {
        let kind_and_context = (envelope.context << 8 | u32::from(kind)).into();
        Self { kind_and_context, source: envelope.source.into(), tag: envelope.tag.into() }
    }

    fn envelope(&self) -> Envelope {
        Envelope { context: self.kind_and_context.get() >> 8, source: self.source.get(), tag: self.tag.get() }
    }
}

impl LongHeader {
    pub fn begin(announcement: Announcement) -> Self {
        Self::of_kind(BEGIN, announcement)
    }

    /// Writes that of a standard send, from the words of its `ShortHeader`, and returns its length.
    #[inline(always)]
    pub fn write_begin(frame: &mut [u8], (first, second): (u32, u64), len: usize) -> usize {
        frame[..4].copy_from_slice(&(first & !0xff | u32::from(BEGIN)).to_le_bytes());
        for (room, word) in frame[4..].chunks_exact_mut(8).zip([second, len as u64, 0]) {
            room.copy_from_slice(&word.to_le_bytes());
        }
        size_of::<Self>()
    }

    pub fn offer(announcement: Announcement) -> Self {
        Self::of_kind(OFFER, announcement)
    }

    pub fn led_offer(announcement: Announcement) -> Self {
        Self::of_kind(LED_OFFER, announcement)
    }

    fn of_kind(kind: u8, Announcement { envelope, len, send }: Announcement) -> Self {
        let send = send.map_or(0, Handle::bits).into();
        Self { short: ShortHeader::of_kind(kind, envelope), len: (len as u64).into(), send }
    }

    fn announcement(&self) -> Announcement {
        let send = Handle::from_bits(self.send.get());
        Announcement { envelope: self.short.envelope(), len: self.len.get() as usize, send }
    }
}

impl PieceHeader {
    pub fn more(offset: usize) -> Self {
        Self { kind_and_offset: ((offset as u64) << 8 | u64::from(MORE)).into(), receive: U64::ZERO }
    }

    pub fn lead(offset: usize) -> Self {
        Self { kind_and_offset: ((offset as u64) << 8 | u64::from(LEAD)).into(), receive: U64::ZERO }
    }

    pub fn data(receive: Handle, offset: usize) -> Self {
        Self { kind_and_offset: ((offset as u64) << 8 | u64::from(DATA)).into(), receive: receive.bits().into() }
    }
}

impl ControlFrame {
    #[inline]
    pub fn new(control: Control) -> Self {
        let (kind, context, [send, receive, start, end]) = match control {
            Control::Pull { send, receive, start, end, lead } => {
                (PULL, lead as u32, [send.bits(), receive.bits(), start as u64, end as u64])
            }
            Control::Paused(send) => (PAUSED, 0, [send.bits(), 0, 0, 0]),
            Control::Done(send) => (DONE, 0, [send.bits(), 0, 0, 0]),
            Control::Cancel(send) => (CANCEL, 0, [send.bits(), 0, 0, 0]),
            Control::Cancelled(send) => (CANCELLED, 0, [send.bits(), 0, 0, 0]),
            Control::Hold => (HOLD, 0, [0; 4]),
            Control::Resume => (RESUME, 0, [0; 4]),
            Control::Broken { context, culprit } => (BROKEN, context, [0, 0, culprit.0, 0]),
        };
        let kind_and_context = (context << 8 | u32::from(kind)).into();
        Self { kind_and_context, send: send.into(), receive: receive.into(), start: start.into(), end: end.into() }
    }

    #[inline]
    fn control(&self) -> Option<Control> {
        let send = Handle::from_bits(self.send.get());
        Some(match self.kind_and_context.get() as u8 {
            PULL => Control::Pull {
                send: send?,
                receive: Handle::from_bits(self.receive.get())?,
                start: self.start.get() as usize,
                end: self.end.get() as usize,
                lead: *[Lead::Dropped, Lead::Kept, Lead::Trusted].get(self.kind_and_context.get() as usize >> 8)?,
            },
            PAUSED => Control::Paused(send?),
            DONE => Control::Done(send?),
            CANCEL => Control::Cancel(send?),
            CANCELLED => Control::Cancelled(send?),
            HOLD => Control::Hold,
            RESUME => Control::Resume,
            BROKEN => {
                Control::Broken { context: self.kind_and_context.get() >> 8, culprit: PeerName(self.start.get()) }
            }
            _ => return None,
        })
    }
}

/// The commonest frame, apart from the others so that it can be inlined.
pub fn parse_short(frame: &[u8]) -> Option<(Envelope, &[u8])> {
    let (header, payload) = ShortHeader::ref_from_prefix(frame).ok()?;
    (frame[0] == SHORT).then(|| (header.envelope(), payload))
}

/// `None` if the frame is malformed.
#[inline(always)]
pub fn parse(frame: &[u8]) -> Option<Frame<'_>> {
    parse_parts(frame, &[])
}

/// A frame's payload, which follows its header unless it has come apart.
#[inline(always)]
pub fn either<'a>(following: &'a [u8], apart: &'a [u8]) -> &'a [u8] {
    if apart.is_empty() { following } else { apart }
}

/// `body` is empty, unless `frame` is only the header.
#[inline(always)]
pub fn parse_parts<'a>(frame: &'a [u8], body: &'a [u8]) -> Option<Frame<'a>> {
    match *frame.first()? {
        BEGIN => {
            let (header, bytes) = LongHeader::ref_from_prefix(frame).ok()?;
            let (announcement, bytes) = (header.announcement(), either(bytes, body));
            let sound = bytes.len() <= announcement.len && announcement.len <= MAX_EAGER;
            sound.then_some(Frame::Begin(announcement, bytes))
        }
        kind @ (OFFER | LED_OFFER) => {
            let (header, key) = LongHeader::ref_from_prefix(frame).ok()?;
            let (announcement, key) = (header.announcement(), either(key, body));
            let sound = announcement.send.is_some() && key.len() <= rustmx_transport::MAX_KEY_LEN;
            sound.then_some(if kind == OFFER { Frame::Offer } else { Frame::LedOffer }(announcement, key))
        }
        MORE => Some(Frame::More(either(PieceHeader::ref_from_prefix(frame).ok()?.1, body))),
        kind @ (LEAD | DATA) => {
            let (header, bytes) = PieceHeader::ref_from_prefix(frame).ok()?;
            let (offset, bytes) = ((header.kind_and_offset.get() >> 8) as usize, either(bytes, body));
            if kind == LEAD {
                return Some(Frame::Lead { offset, bytes });
            }
            Some(Frame::Data { receive: Handle::from_bits(header.receive.get())?, offset, bytes })
        }
        _ => ControlFrame::ref_from_bytes(frame).ok()?.control().map(Frame::Control),
    }
}

/// No lane's eager limit counts for more: it bounds what one frame can make a receiver allocate.
pub const MAX_EAGER: usize = 1 << 20;

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn frames_read_back_as_written(
            (context, source, tag) in (0..=crate::MAX_CONTEXT, any::<u32>(), any::<i32>()),
            (send, receive) in (1u64.., 1u64..),
            offset in 0usize..1 << 56,
            bytes in prop::collection::vec(any::<u8>(), 0..100),
        ) {
            let envelope = Envelope { context, source, tag };
            let (send, receive) = (Handle::from_bits(send).unwrap(), Handle::from_bits(receive).unwrap());
            let (first, second) = ShortHeader::words(envelope);
            prop_assert_eq!([&first.to_le_bytes()[..], &second.to_le_bytes()].concat(), ShortHeader::new(envelope).as_bytes().to_vec());
            let short = [ShortHeader::new(envelope).as_bytes(), &bytes].concat();
            prop_assert_eq!(parse_short(&short), Some((envelope, &bytes[..])));
            let eager = Announcement { envelope, len: 100, send: None };
            let mut begin = [0; size_of::<LongHeader>()];
            LongHeader::write_begin(&mut begin, (first, second), eager.len);
            prop_assert_eq!(begin.to_vec(), LongHeader::begin(eager).as_bytes().to_vec());
            let offered = Announcement { envelope, len: offset, send: Some(send) };
            let pull = Control::Pull { send, receive, start: offset / 2, end: offset, lead: [Lead::Dropped, Lead::Kept, Lead::Trusted][offset % 3] };
            let cases = [
                (LongHeader::begin(eager).as_bytes().to_vec(), Frame::Begin(eager, &bytes)),
                (LongHeader::offer(offered).as_bytes().to_vec(), Frame::Offer(offered, &bytes)),
                (LongHeader::led_offer(offered).as_bytes().to_vec(), Frame::LedOffer(offered, &bytes)),
                (PieceHeader::more(offset).as_bytes().to_vec(), Frame::More(&bytes)),
                (PieceHeader::data(receive, offset).as_bytes().to_vec(), Frame::Data { receive, offset, bytes: &bytes }),
            ];
            for (header, expected) in cases {
                let frame = [&header[..], &bytes].concat();
                prop_assert_eq!(parse_parts(&header, &bytes), parse(&frame));
                prop_assert_eq!(parse(&frame), Some(expected));
            }
            let broken = Control::Broken { context, culprit: PeerName(offset as u64) };
            let answers = [pull, Control::Paused(send), Control::Done(send), Control::Cancel(send), Control::Cancelled(send)];
            for control in answers.into_iter().chain([Control::Hold, Control::Resume, broken]) {
                let frame = ControlFrame::new(control);
                prop_assert_eq!(parse(frame.as_bytes()), Some(Frame::Control(control)));
            }
        }

        #[test]
        fn a_frame_cut_inside_its_header_is_malformed(kind in any::<u8>(), rest in prop::collection::vec(any::<u8>(), 0..11)) {
            let frame = [vec![kind], rest].concat();
            prop_assert_eq!((parse(&frame), parse_short(&frame)), (None, None));
        }
    }
}
