//! Test data in which every byte depends on a seed and on its offset, so that stale or shifted data shows.

use std::sync::LazyLock;

/// What untouched memory holds. No pattern contains it, so a byte that was left out always shows.
pub const BLANK: u8 = 0xA5;
/// A prime, so that no slip by a ring's or a fragment's size lands on the same bytes.
const PERIOD: usize = 1_000_003;
/// Sets neighbouring seeds far apart in the table.
const SEED_STRIDE: usize = 7919;

/// Patterns are windows on one table, so filling and checking run at the speed of `memcpy` in a debug build too.
static TABLE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut table = vec![0; PERIOD];
    fastrand::Rng::with_seed(0).fill(&mut table);
    table.iter_mut().filter(|byte| **byte == BLANK).for_each(|byte| *byte = !BLANK);
    table
});

/// The first `len` bytes of a pattern, in pieces with their offsets.
fn pieces(len: usize, seed: usize) -> impl Iterator<Item = (usize, &'static [u8])> {
    let mut done = 0;
    std::iter::from_fn(move || {
        let (offset, rest) = (done, &TABLE[(seed % PERIOD * SEED_STRIDE + done) % PERIOD..]);
        done = len.min(done + rest.len());
        (done > offset).then(|| (offset, &rest[..done - offset]))
    })
}

pub fn fill(bytes: &mut [u8], seed: usize) {
    for (offset, piece) in pieces(bytes.len(), seed) {
        bytes[offset..][..piece.len()].copy_from_slice(piece);
    }
}

pub fn generate(len: usize, seed: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fill(&mut bytes, seed);
    bytes
}

#[track_caller]
pub fn assert_filled(bytes: &[u8], seed: usize) {
    for (offset, piece) in pieces(bytes.len(), seed) {
        assert_same_at(offset, &bytes[offset..][..piece.len()], piece);
    }
}

/// `place` says where the bytes lie, such as "after the message".
#[track_caller]
pub fn assert_blank(bytes: &[u8], place: &str) {
    const PAGE: &[u8] = &[BLANK; 4096];
    if bytes.chunks(PAGE.len()).any(|piece| piece != &PAGE[..piece.len()]) {
        let index = bytes.iter().position(|&byte| byte != BLANK).unwrap();
        panic!("byte {index} of the {} {place} was written", bytes.len());
    }
}

#[track_caller]
pub fn assert_same(found: &[u8], expected: &[u8]) {
    assert_eq!(found.len(), expected.len(), "the lengths differ");
    assert_same_at(0, found, expected);
}

#[track_caller]
fn assert_same_at(offset: usize, found: &[u8], expected: &[u8]) {
    if found == expected {
        return;
    }
    let index = found.iter().zip(expected).position(|(found, expected)| found != expected).unwrap();
    let fault = match (found[index], expected[index]) {
        (_, BLANK) => "was written, but lies outside the message",
        (BLANK, _) => "was never written",
        _ => "is wrong",
    };
    panic!("byte {} {fault}: found {:#04x}, expected {:#04x}", offset + index, found[index], expected[index]);
}
