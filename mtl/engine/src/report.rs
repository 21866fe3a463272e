//! Describes the queues of a rank that seems to hang.

use std::time::Duration;

use rustmx_fabric::{Peers, section};

use crate::buffer::Buffer;
use crate::matching::{Envelope, Pattern, is_collective};
use crate::operation::Mode;
use crate::records::Stage;
use crate::state::State;

fn label(Pattern { context, source, tag }: Pattern) -> String {
    let source = if source == Pattern::ANY_SOURCE { "any source".into() } else { format!("source {source}") };
    format!("{source}, {}", tag_and_context(tag, context))
}

fn tag_and_context(tag: i32, context: u32) -> String {
    let tag = match tag {
        Pattern::ANY_TAG => "any tag".into(),
        ..0 => format!("tag {tag} (MPI's own, as in a collective)"),
        _ => format!("tag {tag}"),
    };
    format!("{tag}, communicator {context}")
}

/// How a message differs from a receive, if in one respect only.
fn near_miss(pattern: Pattern, envelope: Envelope) -> Option<String> {
    let Envelope { context, source, tag } = envelope;
    let matches = |pattern: Pattern| pattern.context == context && pattern.matches(envelope);
    // A collective's message is never the one that a user's receive was meant for, nor the other way round.
    if is_collective(tag) != is_collective(pattern.tag) {
        None
    } else if matches(Pattern { tag, ..pattern }) {
        Some(format!("the right source but tag {tag}"))
    } else if matches(Pattern { source, ..pattern }) {
        Some(format!("the right tag but source {source}"))
    } else {
        matches(Pattern { context, ..pattern }).then(|| format!("the right source and tag but communicator {context}"))
    }
}

impl<B: Buffer> State<B> {
    pub(crate) fn hang_report(&self, peers: &mut Peers, idle: Duration) -> String {
        let receives = self.receives.iter().map(|(_, receive)| {
            let mut waiting = self.messages.iter().map(|(_, message)| message.announcement.envelope);
            let state = match &receive.transfer {
                Some(transfer) => {
                    let sender = peers.describe(transfer.peer);
                    format!(": matched, and waits for {} bytes from {sender}", transfer.back - transfer.front)
                }
                None => waiting
                    .find_map(|envelope| near_miss(receive.pattern, envelope))
                    .map_or_else(String::new, |miss| format!("\n      near miss: a message has {miss}")),
            };
            format!("{}, room for {} bytes{state}", label(receive.pattern), receive.buffer.size())
        });
        let receives = section("posted receives", self.receives.len(), receives);

        let messages = self.messages.iter().map(|(_, message)| {
            let Envelope { context, source, tag } = message.announcement.envelope;
            let (len, sender) = (message.announcement.len, peers.describe(message.peer));
            format!("{}, {len} bytes, from {sender}", label(Pattern { context, source, tag }))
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
            let label = tag_and_context(send.envelope.tag, send.envelope.context);
            format!("to {}, {label}, {} bytes: {state}", peers.describe(send.peer), send.buffer.size())
        });
        let sends = section("unfinished sends", self.sends.len(), sends);
        format!("has waited {} s with no progress{receives}{messages}{sends}", idle.as_secs())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_near_miss_differs_in_one_respect() {
        let miss = |context, source, tag| {
            near_miss(Pattern { context: 0, source: 1, tag: 5 }, Envelope { context, source, tag })
        };
        assert_eq!(miss(0, 1, 6).unwrap(), "the right source but tag 6");
        assert_eq!(miss(0, 2, 5).unwrap(), "the right tag but source 2");
        assert_eq!(miss(3, 1, 5).unwrap(), "the right source and tag but communicator 3");
        assert_eq!([miss(0, 2, 6), miss(3, 1, 6), miss(0, 1, -16)], [None, None, None]);
    }
}
