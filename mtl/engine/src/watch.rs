//! Looks up from polling now and then, for what only the clock can show.

use std::ops::Range;
use std::time::{Duration, Instant};

use hashbrown::HashSet;
use rustmx_transport::{PeerId, Transport};

use crate::matching::is_collective;
use crate::peers::Health;
use crate::receive::Receive;
use crate::send::Stage;
use crate::slab::KEPT_ENTRIES;
use crate::{Buffer, Engine, Pattern, State};

/// Polls between looks at the clock, which then costs too little to measure.
const POLLS_PER_LOOK: u32 = 256;
/// For a hang report, which must come on time even where each poll yields a busy core.
const POLLS_PER_TIMED_LOOK: u32 = 8;
/// Between checks on the peers that operations wait for.
const ROUND: Duration = Duration::from_secs(1);
/// After this long with nothing happening, a send that the receiver's budget holds back is worth a warning.
const LONG_HOLD: Duration = Duration::from_secs(5);
/// How long a waiting rank has to cancel its sends to a peer that has left, before they fail.
const TIME_TO_CANCEL: Duration = Duration::from_secs(5);
/// A longer gap between looks means that the rank was computing, not waiting.
const LONGEST_GAP: Duration = Duration::from_millis(250);

pub struct Watch {
    countdown: u32,
    /// Nonzero if anything has happened since the last look.
    events: usize,
    last_look: Instant,
    last_round: Instant,
    /// Time spent polling since anything happened.
    idle: Duration,
    hang_report: Option<Duration>,
    warned_of_hold: bool,
    /// What the last probe did not find.
    pub probed: Option<Pattern>,
}

impl Watch {
    pub fn new(hang_report: Option<Duration>) -> Self {
        let (now, idle) = (Instant::now(), Duration::ZERO);
        Self {
            countdown: 1,
            events: 0,
            last_look: now,
            last_round: now,
            idle,
            hang_report,
            warned_of_hold: false,
            probed: None,
        }
    }

    #[inline(always)]
    pub fn is_due(&mut self, events: usize) -> bool {
        self.events |= events;
        self.countdown -= 1;
        self.countdown == 0
    }

    /// Returns the idle time before this look and after it.
    fn look(&mut self) -> Range<Duration> {
        self.countdown = if self.hang_report.is_some() { POLLS_PER_TIMED_LOOK } else { POLLS_PER_LOOK };
        let before = self.idle;
        let now = Instant::now();
        let gap = (now - std::mem::replace(&mut self.last_look, now)).min(LONGEST_GAP);
        self.idle = if std::mem::take(&mut self.events) == 0 { before + gap } else { Duration::ZERO };
        before..self.idle
    }
}

impl<T: Transport, B: Buffer> Engine<T, B> {
    #[cold]
    pub(crate) fn look_around(&mut self) {
        let idle = self.state.watch.look();
        if self.state.watch.hang_report.is_some_and(|limit| idle.contains(&limit)) {
            tracing::error!("{}", self.state.hang_report(idle.end));
        }
        let watch = &mut self.state.watch;
        if watch.last_look - watch.last_round >= ROUND {
            watch.last_round = watch.last_look;
            self.make_round(idle.end);
        }
    }

    fn make_round(&mut self, idle: Duration) {
        self.state.receives.trim();
        if self.state.completions.is_empty() {
            self.state.completions.shrink_to(KEPT_ENTRIES);
        }
        let stuck = idle >= ROUND / 2;
        for peer in self.awaited_peers(stuck) {
            // Only connecting shows that a peer is unreachable, and a rank that waits for it would otherwise hang.
            if stuck {
                self.route(peer);
            }
            if self.state.peers.route(peer).is_some() && self.state.peers[peer].health == Health::Sound {
                self.transport.check(peer);
            }
        }
        if stuck {
            self.state.fail_hopeless(idle);
        }
        self.settle();
        if idle >= LONG_HOLD && !self.state.watch.warned_of_hold {
            self.warn_of_hold();
        }
    }

    /// The peers whose death would leave an operation waiting. Wildcards count only once the rank is `stuck`.
    fn awaited_peers(&mut self, stuck: bool) -> HashSet<PeerId> {
        let state = &mut self.state;
        let mut peers: HashSet<_> = state.sends.iter().map(|(_, send)| send.peer).collect();
        let mut busy = state.peers.backlogged.clone();
        let mut patterns: HashSet<_> = state.watch.probed.take().into_iter().collect();
        for (_, Receive { pattern, transfer, .. }) in state.receives.iter() {
            match transfer {
                Some(transfer) => busy.push(transfer.peer),
                None => drop(patterns.insert(Pattern { tag: pattern.tag.clamp(-2, 0), ..*pattern })),
            }
        }
        for pattern in patterns {
            if pattern.source != Pattern::ANY_SOURCE {
                peers.extend(state.source(pattern));
            } else if stuck && is_collective(pattern.tag) {
                peers.extend(state.other_members(pattern.context).into_iter().map(|name| state.peers.identify(name)));
            } else if stuck {
                peers.extend(state.surviving_source(pattern.context));
            }
        }
        // Only frames that are under way wait for one that has left.
        peers.retain(|&peer| !state.peers.has_left(peer));
        peers.extend(busy);
        peers
    }

    fn warn_of_hold(&mut self) {
        let state = &mut self.state;
        let Some((_, send)) = state.sends.iter().find(|(_, send)| send.stage == Stage::Offered { held: true }) else {
            return;
        };
        state.watch.warned_of_hold = true;
        tracing::warn!(
            "a send has waited {} s for {}, which holds as many unreceived messages as mtl_rustmx_unexpected_limit \
             allows. It goes on when that rank receives it; if that rank is waiting for a later message, raise the limit",
            LONG_HOLD.as_secs(),
            state.peers.describe(send.peer),
        );
    }
}

impl<B: Buffer> State<B> {
    /// Fails what only this process could still end, now that it has waited in vain.
    fn fail_hopeless(&mut self, idle: Duration) {
        if !self.deserted.is_empty() {
            self.fail_receives(|state, pattern| {
                state.deserted.get(&pattern.context).copied().filter(|_| pattern.source == Pattern::ANY_SOURCE)
            });
        }
        if idle >= TIME_TO_CANCEL {
            let receivers = self.sends.iter().map(|(_, send)| send.peer);
            let left: HashSet<_> = receivers.filter(|&peer| self.peers.has_left(peer)).collect();
            left.into_iter().for_each(|peer| self.fail_sends_to(peer));
        }
    }
}
