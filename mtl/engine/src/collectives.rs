//! Ends the collectives of a communicator that has lost a member.
//!
//! A rank whose part of a collective fails leaves it, and the ranks that wait for that rank would wait for ever. So it
//! tells every member that the context is broken, and each then fails its own collective operations there.

use rustmx_fabric::Peers;
use rustmx_transport::{PeerId, PeerName};

use crate::buffer::Buffer;
use crate::matching::is_collective;
use crate::state::State;
use crate::wire::Control;

impl<B: Buffer> State<B> {
    /// A collective's operation has failed because of `culprit`.
    pub(crate) fn break_collectives(&mut self, peers: &mut Peers, context: u32, culprit: PeerId) {
        if self.break_context(peers, context, culprit) {
            let culprit = peers.name(culprit);
            for member in self.groups.other_members(context) {
                let member = peers.identify(member);
                if peers.is_present(member) {
                    self.tell(member, Control::Broken { context, culprit });
                }
            }
        }
    }

    pub(crate) fn on_broken(&mut self, peers: &mut Peers, from: PeerId, context: u32, culprit: PeerName) {
        // The number may have passed to another communicator since.
        let members = self.groups.other_members(context);
        if !members.contains(&culprit) || !members.contains(&peers.name(from)) {
            return;
        }
        let culprit = peers.identify(culprit);
        if self.break_context(peers, context, culprit) {
            // Only a link between those two may be down, so our own traffic with it goes on.
            let (lost, witness) = (peers.describe(culprit), peers.describe(from));
            peers.report_failure(culprit, format!("{lost} has failed: a collective on {witness} has lost it"));
        }
    }

    /// Ends the context's collective operations, and says whether that is news.
    fn break_context(&mut self, peers: &mut Peers, context: u32, culprit: PeerId) -> bool {
        if !self.groups.0.contains_key(&context) || self.broken.try_insert(context, culprit).is_err() {
            return false;
        }
        self.is_wary = true;
        // Short sends would not notice, and a caller that retries a failed collective must meet an error.
        self.flows.0.iter_mut().for_each(|(_, flow)| flow.allowance = 0);
        self.fail_receives(|state, pattern| state.culprit(pattern.context, pattern.tag));
        // Its receiver may be reading a send, so only that rank can say that it will never match.
        for send in self.sends.handles(|send| send.envelope.context == context && is_collective(send.envelope.tag)) {
            self.withdraw_send(peers, send);
        }
        true
    }

    /// The peer whose loss has doomed an operation, if it is a collective's in a broken context.
    pub(crate) fn culprit(&self, context: u32, tag: i32) -> Option<PeerId> {
        is_collective(tag).then(|| self.broken.get(&context).copied())?
    }
}
