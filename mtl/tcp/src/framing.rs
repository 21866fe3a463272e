//! Frames as a stream of bytes. Each follows a little-endian word that holds its length.

use std::io::{self, ErrorKind, Read};

use rustmx_transport::{PeerId, PieceHeader, Sink, header_after};

/// Long enough that a system call's own cost vanishes beside its copy, and short enough to stay in a core's cache.
pub const LONGEST_PIECE: usize = 512 << 10;
pub const FRAME_LIMIT: usize = LONGEST_PIECE + 64;
/// In place of a length: the sender is closing, and has sent all that it meant to.
pub const END: [u8; WORD] = [0; WORD];
pub const WORD: usize = 4;
const DIVISIBLE: u32 = 1 << 31;

const HEADER: usize = size_of::<PieceHeader>();
/// Read at a time between frames. What lies further on may be a long payload, which is better read into its place.
pub const READ_AHEAD: usize = 32 << 10;
/// The same just after such a payload, since another is likely.
const GLANCE: usize = 256;
/// Room in front lets a part of a divided frame be given its header.
const BUFFER: usize = HEADER + WORD + FRAME_LIMIT + READ_AHEAD;
const MOST_SPARES: usize = 2;

pub fn word(len: usize, divisible: bool) -> [u8; WORD] {
    (len as u32 | if divisible && len > HEADER { DIVISIBLE } else { 0 }).to_le_bytes()
}

#[derive(Debug)]
pub enum End {
    Announced,
    /// The stream has ended without that.
    Unannounced,
    InsideFrame,
    Garbled,
    Error(io::Error),
}

/// Buffers that no connection needs just now.
#[derive(Default)]
pub struct Spares(Vec<Vec<u8>>);

impl Spares {
    fn keep(&mut self, buffer: Vec<u8>) {
        if self.0.len() < MOST_SPARES {
            self.0.push(buffer);
        }
    }
}

/// An idle connection holds no buffer, and one that has a little of a frame holds only that.
#[derive(Default)]
pub struct Reader {
    /// The start of a frame. In a whole buffer, it lies between `HEADER` and `end`.
    kept: Vec<u8>,
    end: usize,
    /// The bytes that its frame still lacks, if known.
    missing: usize,
    /// The header for the next part of a divisible frame, and the bytes left.
    piece: Option<(PieceHeader, usize)>,
    glances: bool,
}

fn read_some(source: &mut impl Read, room: &mut [u8]) -> Result<usize, End> {
    match source.read(room) {
        Ok(0) => Err(End::InsideFrame),
        Ok(len) => Ok(len),
        Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => Ok(0),
        Err(error) => Err(End::Error(error)),
    }
}

impl Reader {
    pub fn is_inside_frame(&self) -> bool {
        self.piece.is_some() || !self.kept.is_empty()
    }

    /// Reads once, delivers what that completes, and says whether anything came.
    pub fn read(
        &mut self,
        source: &mut impl Read,
        from: PeerId,
        spares: &mut Spares,
        sink: &mut impl Sink,
    ) -> Result<bool, End> {
        if let Some((header, left)) = self.piece {
            let mut result = Ok(0);
            let mut read = |room: &mut [u8], _| {
                result = read_some(source, &mut room[..left]);
                *result.as_ref().unwrap_or(&0)
            };
            if sink.place(from, &header, left, &mut read).is_some() {
                let len = result?;
                self.pass(len);
                self.glances = true;
                return Ok(len > 0);
            }
        }
        let was_inside = self.is_inside_frame();
        let mut buffer = std::mem::take(&mut self.kept);
        if buffer.len() < BUFFER {
            let kept = std::mem::replace(&mut buffer, spares.0.pop().unwrap_or_else(|| vec![0; BUFFER]));
            self.end = HEADER + kept.len();
            buffer[HEADER..self.end].copy_from_slice(&kept);
        }
        let wanted = match self.piece {
            Some((_, left)) => left,
            None => self.missing + if self.glances { GLANCE } else { READ_AHEAD },
        };
        let len = match read_some(source, &mut buffer[self.end..BUFFER.min(self.end + wanted)]) {
            Err(End::InsideFrame) if !was_inside => Err(End::Unannounced),
            result => result,
        }?;
        if len == 0 && !was_inside {
            spares.keep(buffer);
            return Ok(false);
        }
        self.end += len;
        self.glances &= len == 0;
        let start = self.deliver(&mut buffer, from, sink)?;
        if self.end - start > READ_AHEAD / 2 {
            if start > HEADER {
                buffer.copy_within(start..self.end, HEADER);
            }
            (self.kept, self.end) = (buffer, HEADER + self.end - start);
        } else {
            self.kept = buffer[start..self.end].into();
            spares.keep(buffer);
        }
        Ok(len > 0)
    }

    /// Returns where the undelivered bytes start.
    fn deliver(&mut self, buffer: &mut [u8], from: PeerId, sink: &mut impl Sink) -> Result<usize, End> {
        let mut start = HEADER;
        self.missing = 0;
        while start < self.end {
            if let Some((header, left)) = self.piece {
                let len = left.min(self.end - start);
                buffer[start - HEADER..start].copy_from_slice(&header);
                sink.frame(from, &buffer[start - HEADER..start + len]);
                self.pass(len);
                start += len;
                continue;
            }
            let Some((&word, rest)) = buffer[start..self.end].split_first_chunk() else { break };
            let (len, divisible) = ((u32::from_le_bytes(word) & !DIVISIBLE) as usize, word[WORD - 1] >> 7 == 1);
            if word == END {
                return Err(End::Announced);
            } else if len > FRAME_LIMIT || (divisible && len <= HEADER) {
                return Err(End::Garbled);
            } else if divisible {
                let Some(&header) = rest.first_chunk() else { break };
                self.piece = Some((header, len - HEADER));
                start += WORD + HEADER;
            } else if let Some(frame) = rest.get(..len) {
                sink.frame(from, frame);
                start += WORD + len;
            } else {
                self.missing = len - rest.len();
                break;
            }
        }
        Ok(start)
    }

    /// `len` bytes of the divisible frame have been delivered.
    fn pass(&mut self, len: usize) {
        self.piece =
            self.piece.filter(|&(_, left)| left > len).map(|(header, left)| (header_after(header, len), left - len));
    }
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;
    use rustmx_transport::{PeerName, Polling, ReadFailed, ReadToken};

    use super::*;

    const PIECE: u8 = 0xee;

    /// Gives its bytes in parts of any length, and often none.
    struct Trickle(Vec<u8>, usize, Rng);

    impl Read for Trickle {
        fn read(&mut self, room: &mut [u8]) -> io::Result<usize> {
            let Self(bytes, position, rng) = self;
            if rng.u8(..4) == 0 {
                return Err(ErrorKind::WouldBlock.into());
            }
            let most = 1 << rng.u8(..20);
            let len = rng.usize(1..=most).min(room.len()).min(bytes.len() - *position);
            room[..len].copy_from_slice(&bytes[*position..][..len]);
            *position += len;
            Ok(len)
        }
    }

    /// Joins the parts of divided frames, by their offsets.
    struct Frames(Vec<Vec<u8>>, Rng);

    impl Sink for Frames {
        fn identify(&mut self, _: PeerName) -> PeerId {
            unreachable!()
        }

        fn frame(&mut self, _: PeerId, frame: &[u8]) -> Polling {
            assert!((1..=FRAME_LIMIT).contains(&frame.len()));
            match (frame.first_chunk().map(|number| u64::from_le_bytes(*number) >> 8), self.0.last_mut()) {
                (Some(offset), Some(last))
                    if frame[0] == PIECE && offset + HEADER as u64 == last.len() as u64 && offset > 0 =>
                {
                    last.extend(frame.get(HEADER..).unwrap_or_default());
                }
                _ => self.0.push(frame.into()),
            }
            Polling::Continue
        }

        fn place(
            &mut self,
            from: PeerId,
            header: &PieceHeader,
            len: usize,
            read: rustmx_transport::Read,
        ) -> Option<Polling> {
            assert!(len <= FRAME_LIMIT);
            let mut room = vec![0; len + self.1.usize(..100)];
            let takes = self.1.bool();
            if takes && let len @ 1.. = read(&mut room, 0) {
                self.frame(from, &[header, &room[..len]].concat());
            }
            takes.then_some(Polling::Continue)
        }

        fn read_finished(&mut self, _: ReadToken, _: Result<(), ReadFailed>) {}
        fn peer_failed(&mut self, _: PeerId, _: String) {}
    }

    fn frames(rng: &mut Rng) -> (Vec<Vec<u8>>, Vec<u8>) {
        let mut frame = || {
            let most = 1 << rng.u8(..20);
            let mut frame = vec![0; rng.usize(1..=most).min(FRAME_LIMIT)];
            rng.fill(&mut frame);
            frame[0] = 1;
            if frame.len() > HEADER && rng.bool() {
                frame[..8].copy_from_slice(&u64::from(PIECE).to_le_bytes());
            }
            frame
        };
        let frames: Vec<_> = (0..20).map(|_| frame()).collect();
        let stream: Vec<_> =
            frames.iter().map(|frame| [&word(frame.len(), frame[0] == PIECE), &frame[..]].concat()).collect();
        (frames, stream.concat())
    }

    fn parse(stream: Vec<u8>, rng: &mut Rng) -> (Vec<Vec<u8>>, End) {
        let (mut source, mut sink) = (Trickle(stream, 0, rng.fork()), Frames(Vec::new(), rng.fork()));
        let (mut reader, mut spares) = (Reader::default(), Spares::default());
        loop {
            if let Err(end) = reader.read(&mut source, PeerId(0), &mut spares, &mut sink) {
                return (sink.0, end);
            }
            assert!(reader.kept.len() <= BUFFER);
        }
    }

    #[test]
    fn frames_survive_any_division() {
        for seed in 0..200 {
            let mut rng = Rng::with_seed(seed);
            let (sent, stream) = frames(&mut rng);
            let (got, end) = parse([&stream[..], &END].concat(), &mut rng);
            assert!(got == sent && matches!(end, End::Announced), "seed {seed}: {end:?}");
        }
    }

    #[test]
    fn a_stream_cut_short_never_looks_whole() {
        for seed in 0..100 {
            let mut rng = Rng::with_seed(seed);
            let (sent, mut stream) = frames(&mut rng);
            assert!(matches!(parse(stream.clone(), &mut rng).1, End::Unannounced), "seed {seed}");
            stream.truncate(stream.len() - rng.usize(1..WORD + sent[19].len()));
            let (got, end) = parse(stream, &mut rng);
            assert!(got[..19] == sent[..19] && got != sent && matches!(end, End::InsideFrame), "seed {seed}: {end:?}");
        }
    }

    /// The sink checks the bounds.
    #[test]
    fn garbage_ends_the_stream_within_bounds() {
        let mut garbled = 0;
        for seed in 0..200 {
            let mut rng = Rng::with_seed(seed);
            let (_, mut stream) = frames(&mut rng);
            let place = if rng.bool() { 0 } else { rng.usize(..stream.len()) };
            stream.insert(place, rng.u8(..));
            garbled += usize::from(matches!(parse(stream, &mut rng).1, End::Garbled));
        }
        assert!(garbled > 100, "{garbled}");
        for wrong in [FRAME_LIMIT as u32 + 1, DIVISIBLE, DIVISIBLE | HEADER as u32, u32::MAX] {
            assert!(matches!(parse(wrong.to_le_bytes().into(), &mut Rng::with_seed(0)).1, End::Garbled));
        }
    }
}
