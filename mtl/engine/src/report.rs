//! Describes the queues of a rank that seems to hang.

use std::time::Duration;

use hashbrown::HashSet;
use rustmx_fabric::{Fabric, Peers, section};
use rustmx_inquiry::{Answer, Rank, Wait};
use rustmx_transport::{PeerId, Transport};

use crate::buffer::Buffer;
use crate::group::Groups;
use crate::matching::{Envelope, Pattern, is_collective};
use crate::operation::Mode;
use crate::records::Stage;
use crate::state::State;

/// Labels, in the program's own words.
impl Groups {
    fn tag(&self, tag: i32, context: u32) -> String {
        let collective = || self.0.get(&context)?.collective(tag);
        match tag {
            Pattern::ANY_TAG => "any tag".into(),
            ..0 => collective().unwrap_or_else(|| "a collective".into()),
            _ => format!("tag {tag}"),
        }
    }

    fn communicator(&self, context: u32) -> String {
        let Some(name) = self.0.get(&context).and_then(|group| group.name()) else {
            return format!("communicator {context}");
        };
        if self.0.iter().any(|(&other, group)| other != context && group.name().as_ref() == Some(&name)) {
            format!("communicator {name:?} (number {context})")
        } else if name.starts_with("MPI_COMM_") {
            name
        } else {
            format!("communicator {name:?}")
        }
    }

    /// Empty where there is no other, as in the Rust API.
    fn on(&self, context: u32) -> String {
        let is_alone = self.0.len() == 1 && self.0.contains_key(&context);
        if is_alone { String::new() } else { format!(" on {}", self.communicator(context)) }
    }

    fn tag_and_context(&self, tag: i32, context: u32) -> String {
        self.tag(tag, context) + &self.on(context)
    }

    fn label(&self, Pattern { context, source, tag }: Pattern) -> String {
        let source = if source == Pattern::ANY_SOURCE { "any source".into() } else { format!("source {source}") };
        format!("{source}, {}", self.tag_and_context(tag, context))
    }

    /// A collective's sends and receives are not the program's, so they go by the collective's name.
    fn operation(&self, kind: &str, tag: i32, context: u32) -> String {
        let label = self.tag_and_context(tag, context);
        if is_collective(tag) { label } else { format!("a {kind} with {label}") }
    }

    /// How a message differs from a receive, if in one respect only.
    fn near_miss(&self, pattern: Pattern, envelope: Envelope) -> Option<String> {
        let Envelope { context, source, tag } = envelope;
        let matches = |pattern: Pattern| pattern.context == context && pattern.matches(envelope);
        // A collective's message is never the one that a user's receive was meant for, nor the other way round.
        if is_collective(tag) != is_collective(pattern.tag) {
            None
        } else if matches(Pattern { tag, ..pattern }) {
            let but = if is_collective(tag) { "but belongs to" } else { "but" };
            Some(format!("the right source {but} {}", self.tag(tag, context)))
        } else if matches(Pattern { source, ..pattern }) {
            // The members of a collective come in any order.
            (!is_collective(tag)).then(|| format!("the right tag but source {source}"))
        } else {
            matches(Pattern { context, ..pattern })
                .then(|| format!("the right source and tag but is on {}", self.communicator(context)))
        }
    }
}

impl<B: Buffer> State<B> {
    /// Answers `rustmx why`.
    pub(crate) fn answer_if_asked(&self, fabric: &mut Fabric<impl Transport>, idle: Duration) {
        if !fabric.answerer.as_ref().is_some_and(|answerer| answerer.is_asked()) {
            return;
        }
        let report = self.hang_report(&mut fabric.peers, idle) + &fabric.hang_report();
        let answer = Answer { idle, waits: self.waits(fabric), report, ..Answer::default() };
        if let Some(Err(error)) = fabric.answerer.as_ref().map(|answerer| answerer.answer(answer)) {
            tracing::warn!("cannot answer `rustmx why`: {error}");
            fabric.answerer = None;
        }
    }

    /// Each peer that an unfinished operation depends on, with the first such operation.
    fn waits(&self, fabric: &mut Fabric<impl Transport>) -> Vec<Wait> {
        let (windows, peers) = (fabric.awaited_by_guest(), &mut fabric.peers);
        let mut source = |pattern| self.groups.source(pattern).map(|name| peers.identify(name));
        let probe = self.probed.map(|pattern| (source(pattern), Some(("probe", pattern.tag, pattern.context))));
        let receives = self.receives.iter().map(|(_, receive)| {
            let sender = receive.transfer.as_ref().map(|transfer| transfer.peer).or_else(|| source(receive.pattern));
            (sender, Some(("receive", receive.pattern.tag, receive.pattern.context)))
        });
        let sends = self
            .sends
            .iter()
            .map(|(_, send)| (Some(send.peer), Some(("send", send.envelope.tag, send.envelope.context))));
        let all =
            probe.into_iter().chain(receives).chain(sends).chain(windows.into_iter().map(|peer| (Some(peer), None)));
        let mut seen = HashSet::new();
        let firsts: Vec<(Option<PeerId>, _)> = all.filter(|&(peer, _)| seen.insert(peer)).collect();
        let wait = |(peer, label): (Option<PeerId>, Option<_>)| Wait {
            on: peer.map(|peer| Rank { name: peers.name(peer).0, title: peers.describe(peer) }),
            operation: label.map_or_else(
                || "a one-sided operation".into(),
                |(kind, tag, context)| self.groups.operation(kind, tag, context),
            ),
        };
        firsts.into_iter().map(wait).collect()
    }

    /// A line of its own, or nothing.
    fn near_miss(&self, pattern: Pattern) -> String {
        let mut waiting = self.messages.iter().map(|(_, message)| message.announcement.envelope);
        let miss = waiting.find_map(|envelope| self.groups.near_miss(pattern, envelope));
        miss.map_or_else(String::new, |miss| format!("\n      near miss: a message has {miss}"))
    }

    pub(crate) fn hang_report(&self, peers: &mut Peers, idle: Duration) -> String {
        let probe = self.probed.map_or_else(String::new, |pattern| {
            format!(
                "\n  last probe, which found nothing:\n    {}{}",
                self.groups.label(pattern),
                self.near_miss(pattern)
            )
        });

        let receives = self.receives.iter().map(|(_, receive)| {
            let state = match &receive.transfer {
                Some(transfer) => {
                    let sender = peers.describe(transfer.peer);
                    format!(": matched, and waits for {} bytes from {sender}", transfer.back - transfer.front)
                }
                None => self.near_miss(receive.pattern),
            };
            format!("{}, room for {} bytes{state}", self.groups.label(receive.pattern), receive.buffer.size())
        });
        let receives = section("posted receives", self.receives.len(), receives);

        let messages = self.messages.iter().map(|(_, message)| {
            let Envelope { context, source, tag } = message.announcement.envelope;
            let (len, sender) = (message.announcement.len, peers.describe(message.peer));
            format!("{}, {len} bytes, from {sender}", self.groups.label(Pattern { context, source, tag }))
        });
        let messages = section("unexpected messages", self.messages.len(), messages);

        let sends = self.sends.iter().map(|(_, send)| {
            let state = match send.stage {
                Stage::Queued | Stage::Pushing | Stage::Streaming { .. } => {
                    "waits for that rank to call MPI and make room"
                }
                Stage::Offered { held: true } => "held back by that rank's mtl_rustmx_unexpected_limit",
                _ if send.mode == Mode::Synchronous => "synchronous, and waits for its receive",
                _ => "too long to be eager, and waits for its receive",
            };
            let label = self.groups.tag_and_context(send.envelope.tag, send.envelope.context);
            format!("to {}, {label}, {} bytes: {state}", peers.describe(send.peer), send.buffer.size())
        });
        let sends = section("unfinished sends", self.sends.len(), sends);
        format!("has waited {} s with no progress{probe}{receives}{messages}{sends}", idle.as_secs())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_near_miss_differs_in_one_respect() {
        let miss = |context, source, tag| {
            Groups::default().near_miss(Pattern { context: 0, source: 1, tag: 5 }, Envelope { context, source, tag })
        };
        assert_eq!(miss(0, 1, 6).unwrap(), "the right source but tag 6");
        assert_eq!(miss(0, 2, 5).unwrap(), "the right tag but source 2");
        assert_eq!(miss(3, 1, 5).unwrap(), "the right source and tag but is on communicator 3");
        assert_eq!([miss(0, 2, 6), miss(3, 1, 6), miss(0, 1, -16)], [None, None, None]);
    }
}
