//! Ends the collectives of a communicator that has lost a member.
//!
//! A rank whose part of a collective fails leaves it, and the ranks that wait for that rank would wait for ever. So it
//! tells every member that the context is broken, and each then fails its own collective operations there.

use rustmx_transport::{PeerId, PeerName};

use crate::matching::is_collective;
use crate::wire::Control;
use crate::{Buffer, Chore, State};

impl<B: Buffer> State<B> {
    /// An operation has failed because of `culprit`.
    pub(crate) fn break_if_collective(&mut self, context: u32, tag: i32, culprit: PeerId) {
        if is_collective(tag) && self.break_context(context, culprit) {
            let culprit = self.peers[culprit].name;
            for member in self.other_members(context) {
                let member = self.peers.identify(member);
                if !self.peers.has_left(member) {
                    self.peers.tell(member, Control::Broken { context, culprit });
                }
            }
        }
    }

    pub(crate) fn on_broken(&mut self, from: PeerId, context: u32, culprit: PeerName) {
        // The number may have passed to another communicator since.
        let members = self.other_members(context);
        if !members.contains(&culprit) || !members.contains(&self.peers[from].name) {
            return;
        }
        let culprit = self.peers.identify(culprit);
        if self.break_context(context, culprit) && !self.peers.failures.contains_key(&culprit) {
            // Only a link between those two may be down, so our own traffic with it goes on.
            let (culprit_text, witness) = (self.peers.describe(culprit), self.peers.describe(from));
            self.report_failure(culprit, format!("{culprit_text} has failed: a collective on {witness} has lost it"));
        }
    }

    /// Says whether that is news.
    fn break_context(&mut self, context: u32, culprit: PeerId) -> bool {
        let news = self.groups.contains_key(&context) && self.broken.try_insert(context, culprit).is_ok();
        if news {
            self.chores.push_back(Chore::EndCollectives(context));
            // Short sends would not notice, and a caller that retries a failed collective must meet an error.
            self.peers.close_short_paths();
        }
        news
    }

    /// The peer whose loss has doomed an operation, if it is a collective's in a broken context.
    pub(crate) fn culprit(&self, context: u32, tag: i32) -> Option<PeerId> {
        is_collective(tag).then(|| self.broken.get(&context).copied())?
    }

    pub(crate) fn end_collectives(&mut self, context: u32) {
        self.fail_receives(|state, pattern| state.culprit(pattern.context, pattern.tag));
        let doomed = self.sends.iter().filter(|(_, send)| send.envelope.context == context);
        let doomed: Vec<_> =
            doomed.filter(|(_, send)| is_collective(send.envelope.tag)).map(|(send, _)| send).collect();
        // Its receiver may be reading it, so only that rank can say that it will never match.
        doomed.into_iter().for_each(|send| self.withdraw_send(send));
    }
}
