//! Tag matching on several rails. Each card has a list of its own, for the peers whose lanes it carries.
#![allow(unsafe_code)]

use rustmx_transport::{Fetchable, NotPosted, PeerId, Region, SendError, TagOffload, TagToken, Transport};

use crate::rails::Rails;

impl Rails {
    pub(super) fn lists(&mut self) -> impl Iterator<Item = &mut dyn TagOffload> {
        self.interfaces.iter_mut().filter_map(|interface| interface.rdma.tag_offload())
    }

    fn tagged_lane(&mut self, to: PeerId) -> Result<&mut dyn TagOffload, SendError> {
        Ok(self.carrier(to)?.tag_offload().expect("the lane takes tags"))
    }
}

impl TagOffload for Rails {
    fn send_whole(
        &mut self,
        to: PeerId,
        tag: u64,
        len: usize,
        fill: &mut dyn FnMut(&mut [u8]),
    ) -> Result<(), SendError> {
        self.tagged_lane(to)?.send_whole(to, tag, len, fill)
    }

    fn announce(&mut self, to: PeerId, tag: u64, frame: &[u8], source: Option<Fetchable>) -> Result<(), SendError> {
        let on_lane = |source: Fetchable| {
            let (lane, exposures) = (self.plans.of(to).first()?, &self.stripes.exposures[source.exposure.0 as usize]);
            let &(_, exposure) = exposures.iter().find(|(interface, _)| *interface == lane.interface())?;
            Some(Fetchable { exposure, ..source })
        };
        let source = source.and_then(on_lane);
        self.tagged_lane(to)?.announce(to, tag, frame, source)
    }

    unsafe fn post(
        &mut self,
        from: PeerId,
        tag: u64,
        mask: u64,
        into: Region,
        receive: TagToken,
    ) -> Result<(), NotPosted> {
        // SAFETY: the caller's promise, and at most one list takes it.
        let mut answers = self.lists().map(|list| unsafe { list.post(from, tag, mask, into, receive) });
        answers.find(|&answer| answer != Err(NotPosted::Yet)).unwrap_or(Err(NotPosted::Yet))
    }

    fn withdraw(&mut self, receive: TagToken) {
        self.lists().for_each(|list| list.withdraw(receive));
    }

    fn acknowledge(&mut self) {
        self.lists().for_each(|list| list.acknowledge());
    }

    fn abandon(&mut self, peer: PeerId) {
        self.lists().for_each(|list| list.abandon(peer));
    }
}
