//! Spreads a long remote read over the rails to its peer, and reissues a part whose rail fails.
#![allow(unsafe_code)]

use rustmx_transport::{Exposure, PeerId, ReadFailed, ReadToken, Region, RemoteKey, RemoteMemory, Sink, Transport};
use smallvec::SmallVec;

use crate::rails::Rails;
use crate::rails::parts::{Keys, Part, Read};
use crate::rails::ports::MOST_RAILS;

/// A shorter part would spend longer on its registration and its round trip than it saves.
const SHORTEST_PART: usize = 128 << 10;
/// Parts begin on page boundaries of the message, so two cards seldom write to one page.
const PART_STEP: usize = 4096;

/// A key is one for each interface, each behind the interface's number and its own length.
fn split_key(mut bytes: &[u8]) -> Option<Keys> {
    let mut keys = Keys::new();
    while let [interface, len, rest @ ..] = bytes {
        let (own, rest) = rest.split_at_checked((*len).into())?;
        keys.push((*interface, own.into()));
        bytes = rest;
    }
    (bytes.is_empty() && keys.len() <= MOST_RAILS).then_some(keys)
}

/// Cuts `len` bytes in proportion to the rates, for as many of the first rails as are worth a part.
fn shares(len: usize, rates: &[u32]) -> impl Iterator<Item = usize> {
    let share = move |rates: &[u32], rate: u32| {
        let total: u128 = rates.iter().copied().map(u128::from).sum();
        (len as u128 * u128::from(rate)).div_ceil(total) as usize
    };
    let is_worthwhile = |rates: &&[u32]| rates.iter().all(|&rate| share(rates, rate) >= SHORTEST_PART);
    let rates = (2..=rates.len()).rev().map(|count| &rates[..count]).find(is_worthwhile).unwrap_or(&rates[..1]);
    rates.iter().scan(len, move |left, &rate| {
        let part = share(rates, rate).next_multiple_of(PART_STEP).min(*left);
        *left -= part;
        Some(part)
    })
}

impl RemoteMemory for Rails {
    unsafe fn expose(&mut self, reader: PeerId, region: Region) -> Option<(Exposure, RemoteKey)> {
        // No offer can leave yet, and the client asks again when one can.
        self.carrier(reader).ok()?;
        let (mut exposures, mut key) = (SmallVec::new(), RemoteKey::new());
        for pair in self.likely_pairs(reader).into_iter().take((region.len / SHORTEST_PART).max(1)) {
            let remote = self.interfaces[usize::from(pair.ours)].rdma.remote_memory();
            // SAFETY: the caller's promise.
            if let Some((exposure, own)) = remote.and_then(|remote| unsafe { remote.expose(reader, region) }) {
                key.extend([pair.ours, own.len() as u8]);
                key.extend_from_slice(&own);
                exposures.push((pair.ours.into(), exposure));
            }
        }
        (!exposures.is_empty()).then(|| (Exposure(self.stripes.exposures.insert(exposures) as u64), key))
    }

    fn withdraw(&mut self, reader: PeerId, exposure: Exposure) {
        self.end_exposure(exposure, |remote, exposure| remote.withdraw(reader, exposure));
    }

    fn revoke(&mut self, reader: PeerId, exposure: Exposure) {
        self.end_exposure(exposure, |remote, exposure| remote.revoke(reader, exposure));
    }

    unsafe fn read(
        &mut self,
        peer: PeerId,
        key: &[u8],
        offset: usize,
        into: Region,
        token: ReadToken,
    ) -> Result<(), ReadFailed> {
        let keys = split_key(key).ok_or(ReadFailed)?;
        let read = self.stripes.reads.insert(Read { peer, token, keys, unfinished: 0, result: Ok(()) });
        let whole = Part { read, rail: 0, offset, into };
        if self.scouting.holds_reads(peer) {
            self.stripes.held.entry(peer).or_default().push(whole);
            return Ok(());
        }
        self.start(whole).map_err(|_| ReadFailed)
    }
}

impl Rails {
    /// `end` withdraws or revokes it on each rail.
    fn end_exposure(&mut self, exposure: Exposure, end: impl Fn(&mut dyn RemoteMemory, Exposure)) {
        for (interface, exposure) in self.stripes.exposures.remove(exposure.0 as usize) {
            end(self.interfaces[interface].rdma.remote_memory().expect("it made the exposure"), exposure);
        }
    }

    /// Returns how many have failed to start.
    pub fn start_held_reads(&mut self, sink: &mut impl Sink) -> usize {
        let free: Vec<_> = self.stripes.held.extract_if(|&peer, _| !self.scouting.holds_reads(peer)).collect();
        let failures = free.into_iter().flat_map(|(_, reads)| reads).filter_map(|whole| self.start(whole).err());
        failures.map(|token| sink.read_finished(token, Err(ReadFailed))).count()
    }

    /// If no rail can take it, ends the read and returns its token.
    fn start(&mut self, whole: Part) -> Result<(), ReadToken> {
        let rails = self.usable_rails(whole.read);
        if rails.is_empty() {
            return Err(self.stripes.reads.remove(whole.read).token);
        }
        let plan = self.plans.of(self.stripes.reads[whole.read].peer);
        let rates: SmallVec<[u32; MOST_RAILS]> = rails.iter().map(|&rail| plan[rail].pair.mbps).collect();
        let mut start = 0;
        for (len, rail) in shares(whole.into.len, &rates).zip(rails) {
            self.stripes.reads[whole.read].unfinished += 1;
            self.issue(Part { rail, offset: whole.offset + start, into: whole.into.part(start, len), ..whole });
            start += len;
        }
        Ok(())
    }

    fn usable_rails(&self, read: usize) -> SmallVec<[usize; MOST_RAILS]> {
        let read = &self.stripes.reads[read];
        let rails = self.plans.of(read.peer).iter().enumerate();
        rails.filter(|(_, rail)| rail.is_alive && read.key_for(rail).is_some()).map(|(place, _)| place).collect()
    }

    fn issue(&mut self, part: Part) {
        let token = ReadToken(self.stripes.parts.insert(part) as u64);
        let rail = self.plans.of(self.stripes.reads[part.read].peer)[part.rail];
        self.warm(rail.interface());
        let read = &self.stripes.reads[part.read];
        let (rdma, key) = (&mut self.interfaces[rail.interface()].rdma, read.key_for(&rail).expect("a usable rail"));
        let remote = rdma.remote_memory().expect("an interface with a key reads");
        // SAFETY: the parts divide the target that `read` was lent, each is in flight on one rail at a time, and the
        // read is reported only when none is.
        if let Err(failure) = unsafe { remote.read(read.peer, key, part.offset, part.into, token) } {
            self.stripes.note(token, Err(failure));
        }
    }

    #[inline(never)]
    pub fn finish_parts(&mut self, sink: &mut impl Sink) {
        while let Some((part, result)) = self.stripes.news.pop() {
            let part = self.stripes.parts.remove(part);
            if result.is_err() {
                let read = &mut self.stripes.reads[part.read];
                let theirs = self.plans.of(read.peer)[part.rail].pair.theirs;
                read.keys.retain(|(interface, _)| *interface != theirs);
                if let Some(&rail) = self.usable_rails(part.read).first() {
                    self.issue(Part { rail, ..part });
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
    fn a_key_splits_by_interface_or_not_at_all() {
        let keys = split_key(&[5, 2, 7, 8, 0, 1, 9]).unwrap();
        assert_eq!(keys[..], [(5, [7, 8][..].into()), (0, [9][..].into())]);
        for bad in [&[0, 3, 7, 8][..], &[0, 1, 9, 4], &[0; 2 * MOST_RAILS + 2]] {
            assert_eq!(split_key(bad), None);
        }
    }

    #[test]
    fn shares_follow_the_rates_and_none_is_short() {
        let kib = |len: usize, rates: &[u32]| shares(len << 10, rates).map(|part| part >> 10).collect::<Vec<_>>();
        assert_eq!(kib(3072, &[200, 100]), [2048, 1024]);
        assert_eq!(kib(300, &[200, 100]), [300]);
        assert_eq!(kib(300, &[100; 4]), [152, 148]);
        for len in [1, SHORTEST_PART * 4, SHORTEST_PART * 7 + 1, usize::MAX / 2] {
            let parts: Vec<_> = shares(len, &[u32::MAX, u32::MAX / 2, u32::MAX, u32::MAX - 9]).collect();
            assert!(parts.iter().sum::<usize>() == len && !parts.contains(&0), "{parts:?}");
        }
    }
}
