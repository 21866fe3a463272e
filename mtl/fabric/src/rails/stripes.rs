//! Spreads a long read or write over the rails to its peer, and reissues a part whose rail fails.
#![allow(unsafe_code)]

use rustmx_transport::{
    Access, Exposure, PeerId, ReadFailed, ReadToken, Region, RemoteKey, RemoteMemory, Sink, Transport,
};
use smallvec::SmallVec;

use crate::rails::Rails;
use crate::rails::parts::{Part, Transfer, extend_key, split_key};
use crate::rails::ports::MOST_RAILS;

/// A shorter part would spend longer on its registration and its round trip than it saves.
const SHORTEST_PART: usize = 128 << 10;
/// Parts begin on page boundaries of the message, so two cards seldom write to one page.
const PART_STEP: usize = 4096;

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
                extend_key(&mut key, pair.ours, &own);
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
        // SAFETY: the caller's promise.
        unsafe {
            self.submit(Transfer { peer, token, access: None, keys, unfinished: 0, result: Ok(()) }, offset, into)
        }
    }
}

impl Rails {
    /// `end` withdraws or revokes it on each rail.
    fn end_exposure(&mut self, exposure: Exposure, end: impl Fn(&mut dyn RemoteMemory, Exposure)) {
        for (interface, exposure) in self.stripes.exposures.remove(exposure.0 as usize) {
            end(self.interfaces[interface].rdma.remote_memory().expect("it made the exposure"), exposure);
        }
    }

    /// # Safety
    /// `local` must be left to us until the transfer is reported, or until the transport is dropped.
    pub unsafe fn submit(&mut self, transfer: Transfer, offset: usize, local: Region) -> Result<(), ReadFailed> {
        let peer = transfer.peer;
        let whole = Part { transfer: self.stripes.transfers.insert(transfer), rail: 0, offset, local };
        if self.scouting.is_busy() && (self.stripes.held.contains_key(&peer) || self.must_wait(&whole)) {
            self.stripes.held.entry(peer).or_default().push(whole);
            return Ok(());
        }
        self.start(whole).map_err(|_| ReadFailed)
    }

    /// An access to a window has no other way, so it waits for its rail as long as that may yet be found.
    fn must_wait(&self, whole: &Part) -> bool {
        let Transfer { peer, access, .. } = self.stripes.transfers[whole.transfer];
        let lacks_rail = || access.is_some() && self.usable_rails(whole.transfer).is_empty();
        self.scouting.holds_reads(peer) || (self.scouting.is_searching(peer) && lacks_rail())
    }

    /// Returns how many have failed to start.
    pub fn start_held_transfers(&mut self, sink: &mut impl Sink) -> usize {
        let mut held = std::mem::take(&mut self.stripes.held);
        let free: Vec<_> = held.extract_if(|_, wholes| !wholes.iter().any(|whole| self.must_wait(whole))).collect();
        self.stripes.held = held;
        let failures = free.into_iter().flat_map(|(_, wholes)| wholes).filter_map(|whole| self.start(whole).err());
        failures.map(|token| sink.read_finished(token, Err(ReadFailed))).count()
    }

    /// If no rail can take it, ends the transfer and returns its token.
    fn start(&mut self, whole: Part) -> Result<(), ReadToken> {
        let rails = self.usable_rails(whole.transfer);
        if rails.is_empty() {
            return Err(self.stripes.transfers.remove(whole.transfer).token);
        }
        let plan = self.plans.of(self.stripes.transfers[whole.transfer].peer);
        let rates: SmallVec<[u32; MOST_RAILS]> = rails.iter().map(|&rail| plan[rail].pair.mbps).collect();
        let mut start = 0;
        for (len, rail) in shares(whole.local.len, &rates).zip(rails) {
            self.stripes.transfers[whole.transfer].unfinished += 1;
            self.issue(Part { rail, offset: whole.offset + start, local: whole.local.part(start, len), ..whole });
            start += len;
        }
        Ok(())
    }

    fn usable_rails(&self, transfer: usize) -> SmallVec<[usize; MOST_RAILS]> {
        let transfer = &self.stripes.transfers[transfer];
        let rails = self.plans.of(transfer.peer).iter().enumerate();
        rails.filter(|(_, rail)| rail.is_alive && transfer.key_for(rail).is_some()).map(|(place, _)| place).collect()
    }

    fn issue(&mut self, part: Part) {
        let token = ReadToken(self.stripes.parts.insert(part) as u64);
        let Transfer { peer, access, .. } = self.stripes.transfers[part.transfer];
        let rail = self.plans.of(peer)[part.rail];
        self.warm(rail.interface());
        let key = self.stripes.transfers[part.transfer].key_for(&rail).expect("a usable rail");
        let (rdma, Part { offset, local, .. }) = (&mut self.interfaces[rail.interface()].rdma, part);
        let access = access.map(|access| match access {
            Access::Write(_) => Access::Write(local),
            Access::Read(_) => Access::Read(local),
            Access::Atomic(_) => access,
        });
        // SAFETY: the parts divide the memory that `submit` was lent, each is in flight on one rail at a time, and the
        // transfer is reported only when none is.
        let started = unsafe {
            match access {
                Some(access) => rdma.window_memory().map(|window| window.access(peer, key, offset, access, token)),
                None => rdma.remote_memory().map(|remote| remote.read(peer, key, offset, local, token)),
            }
        };
        if started != Some(Ok(())) {
            self.stripes.note(token, Err(ReadFailed));
        }
    }

    #[inline(never)]
    pub fn finish_parts(&mut self, sink: &mut impl Sink) {
        let mut next = 0;
        while let Some(&(part, result)) = self.stripes.news.get(next) {
            next += 1;
            let part = self.stripes.parts.remove(part);
            if result.is_err() {
                // An atomic has the key of one card only, and so is never done twice.
                let transfer = &mut self.stripes.transfers[part.transfer];
                let theirs = self.plans.of(transfer.peer)[part.rail].pair.theirs;
                transfer.keys.retain(|(interface, _)| *interface != theirs);
                if let Some(&rail) = self.usable_rails(part.transfer).first() {
                    self.issue(Part { rail, ..part });
                    continue;
                }
            }
            let transfer = &mut self.stripes.transfers[part.transfer];
            transfer.result = transfer.result.and(result);
            transfer.unfinished -= 1;
            if transfer.unfinished == 0 {
                let transfer = self.stripes.transfers.remove(part.transfer);
                sink.read_finished(transfer.token, transfer.result);
            }
        }
        self.stripes.news.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_splits_by_interface_or_not_at_all() {
        let keys = split_key(&[5, 2, 7, 8, 0, 1, 9]).unwrap();
        assert_eq!(keys[..], [(5, [7, 8][..].into()), (0, [9][..].into())]);
        for bad in [&[0, 3, 7, 8][..], &[0, 1, 9, 4], &[0; 4 * MOST_RAILS + 2]] {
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
