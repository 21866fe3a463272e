//! An envelope as the 64 bits that a card compares: the tag, then 16 bits each of context and source.
//!
//! One that does not fit is matched only by the engine, and so is every receive that names its context and source.

use crate::matching::{Envelope, Pattern};

pub fn encode(Envelope { context, source, tag }: Envelope) -> Option<u64> {
    let (context, source) = (u16::try_from(context).ok()?, u16::try_from(source).ok()?);
    Some(u64::from(tag as u32) << 32 | u64::from(context) << 16 | u64::from(source))
}

pub fn decode(bits: u64) -> Envelope {
    Envelope { context: (bits >> 16) as u16 as u32, source: bits as u16 as u32, tag: (bits >> 32) as i32 }
}

/// The bits that a message must have, and their mask.
pub fn encode_pattern(Pattern { context, source, tag }: Pattern) -> Option<(u64, u64)> {
    // Any tag is one without the sign bit.
    let (tag, open) = if tag == Pattern::ANY_TAG { (0, (i32::MAX as u64) << 32) } else { (tag, 0) };
    Some((encode(Envelope { context, source, tag })?, !open))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_card_matches_and_patterns_overlap_exactly_as_the_matcher_would_have_it() {
        let (numbers, tags) = ([0, 1, 0xffff, 0x1_0000], [i32::MIN, -2, 0, 1, i32::MAX]);
        let envelopes: Vec<_> = (numbers.iter())
            .flat_map(|&context| numbers.map(|source| tags.map(|tag| Envelope { context, source, tag })))
            .flatten()
            .collect();
        let patterns = envelopes.iter().flat_map(|&Envelope { context, source, tag }| {
            [source, Pattern::ANY_SOURCE]
                .map(|source| [tag, Pattern::ANY_TAG].map(|tag| Pattern { context, source, tag }))
        });
        let patterns: Vec<_> = patterns.flatten().collect();
        let matches =
            |pattern: Pattern, message: Envelope| pattern.context == message.context && pattern.matches(message);
        for (&pattern, &message) in patterns.iter().flat_map(|one| envelopes.iter().map(move |other| (one, other))) {
            assert!(encode(message).is_none_or(|bits| decode(bits) == message));
            let Some((wanted, mask)) = encode_pattern(pattern) else { continue };
            assert_eq!(encode(message).is_some_and(|bits| bits & mask == wanted), matches(pattern, message));
        }
        for (&one, &other) in patterns.iter().flat_map(|one| patterns.iter().map(move |other| (one, other))) {
            let shared = envelopes.iter().any(|&message| matches(one, message) && matches(other, message));
            assert_eq!(one.overlaps(other), shared, "{one:?}, {other:?}");
        }
    }
}
