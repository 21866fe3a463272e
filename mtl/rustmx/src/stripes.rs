//! Spreads a long remote read over the rails to its peer, and reissues a part whose rail fails.
#![allow(unsafe_code)]

use rustmx_rdma::Rdma;
use rustmx_transport::{Exposure, PeerId, ReadFailed, ReadToken, Region, RemoteKey, Sink, Transport};
use slab::Slab;
use smallvec::SmallVec;

use crate::ports::MOST_RAILS;
use crate::rails::Rails;

/// A shorter part would spend longer on its registration and its round trip than it saves.
const SHORTEST_PART: usize = 128 << 10;
/// Parts begin on page boundaries of the message, so two cards seldom write to one page.
const PART_STEP: usize = 4096;

#[derive(Default)]
pub struct Stripes {
    /// The endpoints on which each region is exposed.
    exposures: Slab<SmallVec<[(usize, Exposure); MOST_RAILS]>>,
    reads: Slab<Read>,
    parts: Slab<Part>,
    news: Vec<(usize, Result<(), ReadFailed>)>,
}

struct Read {
    peer: PeerId,
    token: ReadToken,
    /// By pair. Emptied when a part fails on that pair.
    keys: [RemoteKey; MOST_RAILS],
    unfinished: usize,
    result: Result<(), ReadFailed>,
}

#[derive(Clone, Copy)]
struct Part {
    read: usize,
    pair: usize,
    offset: usize,
    into: Region,
}

impl Stripes {
    #[inline]
    pub fn has_news(&self) -> bool {
        !self.news.is_empty()
    }

    pub fn note(&mut self, part: ReadToken, result: Result<(), ReadFailed>) {
        self.news.push((part.0 as usize, result));
    }
}

/// A key is one for each pair in turn, each behind its length, which is zero if the pair is not to be used.
fn split_key(mut bytes: &[u8]) -> Option<[RemoteKey; MOST_RAILS]> {
    let mut keys: [RemoteKey; MOST_RAILS] = Default::default();
    for key in &mut keys {
        let Some((&len, rest)) = bytes.split_first() else { break };
        let (own, rest) = rest.split_at_checked(len.into())?;
        (*key, bytes) = (own.into(), rest);
    }
    bytes.is_empty().then_some(keys)
}

impl Rails {
    /// # Safety
    /// As for `Transport::expose`.
    pub unsafe fn expose(&mut self, reader: PeerId, region: Region) -> Option<(Exposure, RemoteKey)> {
        let (mut exposures, mut key) = (SmallVec::new(), RemoteKey::new());
        for rail in self.pairs(reader).take((region.len / SHORTEST_PART).max(1)) {
            let rdma = &mut self.endpoints[rail.endpoint()].rdma;
            // SAFETY: the caller's promise.
            let exposed = rail.is_alive().then(|| unsafe { rdma.expose(reader, region) }).flatten();
            let own = exposed.as_ref().map_or(&[][..], |(_, own)| own);
            key.push(own.len() as u8);
            key.extend_from_slice(own);
            exposures.extend(exposed.map(|(exposure, _)| (rail.endpoint(), exposure)));
        }
        (!exposures.is_empty()).then(|| (Exposure(self.stripes.exposures.insert(exposures) as u64), key))
    }

    /// `end` withdraws or revokes it on each rail.
    pub fn end_exposure(&mut self, reader: PeerId, exposure: Exposure, end: fn(&mut Rdma, PeerId, Exposure)) {
        for (endpoint, exposure) in self.stripes.exposures.remove(exposure.0 as usize) {
            end(&mut self.endpoints[endpoint].rdma, reader, exposure);
        }
    }

    /// # Safety
    /// As for `Transport::read`.
    pub unsafe fn read(
        &mut self,
        peer: PeerId,
        key: &[u8],
        offset: usize,
        into: Region,
        token: ReadToken,
    ) -> Result<(), ReadFailed> {
        let keys = split_key(key).ok_or(ReadFailed)?;
        let read = self.stripes.reads.insert(Read { peer, token, keys, unfinished: 0, result: Ok(()) });
        let pairs = self.usable_pairs(read);
        if pairs.is_empty() {
            self.stripes.reads.remove(read);
            return Err(ReadFailed);
        }
        let share = into.len.div_ceil(pairs.len()).next_multiple_of(PART_STEP).max(SHORTEST_PART);
        for (start, pair) in (0..into.len).step_by(share).zip(pairs) {
            self.stripes.reads[read].unfinished += 1;
            self.issue(Part {
                read,
                pair,
                offset: offset + start,
                into: into.part(start, share.min(into.len - start)),
            });
        }
        Ok(())
    }

    fn usable_pairs(&self, read: usize) -> SmallVec<[usize; MOST_RAILS]> {
        let read = &self.stripes.reads[read];
        let rails = self.pairs(read.peer).zip(&read.keys).enumerate();
        rails.filter(|(_, (rail, key))| rail.is_alive() && !key.is_empty()).map(|(pair, _)| pair).collect()
    }

    fn issue(&mut self, part: Part) {
        let token = ReadToken(self.stripes.parts.insert(part) as u64);
        let rail = self.pairs(self.stripes.reads[part.read].peer).nth(part.pair).expect("a usable pair");
        self.warm(rail.endpoint());
        let read = &self.stripes.reads[part.read];
        let rdma = &mut self.endpoints[rail.endpoint()].rdma;
        // SAFETY: the parts divide the target that `read` was lent, each is in flight on one rail at a time, and the
        // read is reported only when none is.
        if let Err(failure) = unsafe { rdma.read(read.peer, &read.keys[part.pair], part.offset, part.into, token) } {
            self.stripes.note(token, Err(failure));
        }
    }

    #[inline(never)]
    pub fn finish_parts(&mut self, sink: &mut impl Sink) {
        while let Some((part, result)) = self.stripes.news.pop() {
            let part = self.stripes.parts.remove(part);
            if result.is_err() {
                self.stripes.reads[part.read].keys[part.pair].clear();
                if let Some(&pair) = self.usable_pairs(part.read).first() {
                    self.issue(Part { pair, ..part });
                    continue;
                }
            }
            let read = &mut self.stripes.reads[part.read];
            read.result = read.result.and(result);
            read.unfinished -= 1;
            if read.unfinished == 0 {
                let read = self.stripes.reads.remove(part.read);
                sink.read_finished(read.token, read.result);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_splits_by_pair_or_not_at_all() {
        let keys = split_key(&[2, 7, 8, 0, 1, 9]).unwrap();
        assert_eq!(keys.each_ref().map(|key| &key[..]), [&[7, 8][..], &[], &[9], &[]]);
        assert_eq!(split_key(&[3, 7, 8]), None);
        assert_eq!(split_key(&[0; MOST_RAILS + 1]), None);
    }
}
