//! Says who waits for whom, and where to look first.

use std::collections::{BTreeMap, HashSet};
use std::time::Duration;

use rustmx_inquiry::{Answer, Rank, Wait};

/// A rank that has been idle for less has moved a message since about when it was asked.
const STUCK: Duration = Duration::from_millis(250);
/// Of a rank's waits, and of the ranks in a sentence: enough to show a pattern.
const MOST_LISTED: usize = 4;

pub struct Heard {
    pub pid: u32,
    pub answer: Answer,
    /// What it is doing, if it has not answered.
    pub silence: Option<&'static str>,
}

impl Heard {
    pub fn silent(pid: u32, rank: Rank, activity: &'static str) -> Self {
        Self { pid, answer: Answer { rank, ..Answer::default() }, silence: Some(activity) }
    }

    /// Why it waits for no rank, unless it does wait.
    fn occupation(&self) -> Option<&'static str> {
        self.silence.or(match &self.answer {
            Answer { is_ending: true, .. } => Some("has called MPI_Finalize"),
            Answer { idle, .. } if *idle < STUCK => Some("is making progress"),
            Answer { waits, .. } if waits.is_empty() => Some("polls with no operation under way"),
            _ => None,
        })
    }

    fn awaited(&self) -> impl Iterator<Item = &Rank> {
        self.answer.waits.iter().filter(|_| self.occupation().is_none()).filter_map(|wait| wait.on.as_ref())
    }

    fn line(&self) -> String {
        let wait = |Wait { on, operation }: &Wait| {
            format!("\n    {}, in {operation}", on.as_ref().map_or("any rank", |rank| &rank.title))
        };
        let waits = &self.answer.waits;
        let more = (waits.len() > MOST_LISTED).then(|| format!("\n    and {} more", waits.len() - MOST_LISTED));
        let waits: String = waits.iter().take(MOST_LISTED).map(wait).chain(more).collect();
        let doing = self.occupation().map_or_else(|| format!("waits for{waits}"), String::from);
        format!("\n  {} (pid {}) {doing}", self.answer.rank.title, self.pid)
    }
}

type Ranks<'a> = BTreeMap<u64, &'a Heard>;

/// Ranks that each wait for the next, with the first again at the end.
fn cycle<'a>(ranks: &Ranks<'a>) -> Option<Vec<&'a Rank>> {
    let mut left = ranks.clone();
    let next = |left: &Ranks<'a>, heard: &Heard| heard.awaited().find_map(|rank| left.get(&rank.name).copied());
    // Once no rank is a dead end, any walk must come round.
    while let Some(name) = left.iter().find(|(_, heard)| next(&left, heard).is_none()).map(|(&name, _)| name) {
        left.remove(&name);
    }
    let (mut at, mut path) = (*left.values().next()?, Vec::new());
    while !path.contains(&&at.answer.rank) {
        path.push(&at.answer.rank);
        at = next(&left, at)?;
    }
    Some(path.into_iter().skip_while(|&rank| *rank != at.answer.rank).chain([&at.answer.rank]).collect())
}

fn conclusions(all: &[Heard]) -> Vec<String> {
    let ranks: Ranks = all.iter().map(|heard| (heard.answer.rank.name, heard)).collect();
    let mut seen = HashSet::new();
    let awaited: Vec<_> = all.iter().flat_map(Heard::awaited).filter(|rank| seen.insert(rank.name)).collect();
    let culprits = awaited.iter().filter_map(|rank| {
        let occupation = ranks.get(&rank.name)?.occupation()?;
        Some(format!("Look at {}: it is waited for, and {occupation}.", rank.title))
    });
    let deadlock = cycle(&ranks).map(|cycle| {
        let rest: Vec<_> = cycle[1..].iter().map(|rank| &*rank.title).collect();
        format!("This looks like a deadlock: {} waits for {}.", cycle[0].title, rest.join(", which waits for "))
    });
    let unasked: Vec<_> =
        awaited.iter().filter(|rank| !ranks.contains_key(&rank.name)).map(|rank| &*rank.title).collect();
    let elsewhere = (!unasked.is_empty()).then(|| {
        let more = if unasked.len() > MOST_LISTED { " and others" } else { "" };
        let listed = unasked[..unasked.len().min(MOST_LISTED)].join(", ");
        format!(
            "Waited for, but not asked: {listed}{more}. Run `rustmx why` on that node, with the launcher's id there."
        )
    });
    culprits.take(MOST_LISTED).chain(deadlock).chain(elsewhere).collect()
}

pub fn of(ranks: &[Heard]) -> String {
    let lines: String = ranks.iter().map(Heard::line).collect();
    let conclusions: String = conclusions(ranks).iter().map(|sentence| format!("\n\n{sentence}")).collect();
    format!("Who waits for whom{lines}{conclusions}")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rank(name: u64) -> Rank {
        Rank { name, title: format!("rank {name}") }
    }

    fn waiting(name: u64, on: &[u64]) -> Heard {
        let waits = on.iter().map(|&on| Wait { on: Some(rank(on)), operation: "a receive".into() }).collect();
        Heard { pid: 1, answer: Answer { rank: rank(name), idle: STUCK, waits, ..Answer::default() }, silence: None }
    }

    #[test]
    fn a_cycle_is_named_without_the_ranks_that_lead_to_it_or_from_it() {
        let ranks = [waiting(0, &[1]), waiting(1, &[3, 2]), waiting(2, &[1]), waiting(3, &[9])];
        let said = conclusions(&ranks);
        assert_eq!(said[0], "This looks like a deadlock: rank 1 waits for rank 2, which waits for rank 1.");
        assert!(said[1].starts_with("Waited for, but not asked: rank 9.") && said.len() == 2);
    }

    #[test]
    fn a_chain_ends_at_the_rank_to_look_at() {
        let ranks = [waiting(0, &[1]), waiting(1, &[2]), Heard::silent(1, rank(2), "is computing")];
        assert_eq!(conclusions(&ranks), ["Look at rank 2: it is waited for, and is computing."]);
    }

    #[test]
    fn ranks_that_make_progress_are_not_deadlocked() {
        let mut ranks = [waiting(0, &[1]), waiting(1, &[0])];
        ranks.iter_mut().for_each(|heard| heard.answer.idle = Duration::ZERO);
        assert!(conclusions(&ranks).is_empty());
    }
}
