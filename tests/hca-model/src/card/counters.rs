//! What tests can assert on. Each open device has a tally, which outlives it.

use std::collections::BTreeSet;
use std::fmt::Write;

use strum::{EnumCount, IntoEnumIterator};

use super::{Card, ContextId};

#[derive(Clone, Copy, PartialEq, strum::Display, strum::EnumCount, strum::EnumIter, strum::EnumString)]
#[strum(serialize_all = "snake_case")]
pub enum Counter {
    Contexts,
    Qps,
    RcQpsCreated,
    UdQpsCreated,
    UdQpsOnSharedRegisters,
    DcisCreated,
    DctsCreated,
    QpResets,
    Registrations,
    RegisteredBytes,
    PeakRegisteredBytes,
    UnwatchedRegistrations,
    RemotelyWritableBytes,
    DmabufRegistrations,
    OnDemandRegistrations,
    WholeSpaceKeys,
    PageFaults,
    PrefetchedPages,
    Doorbells,
    BlueflameChecked,
    WrNop,
    WrSend,
    WrSendImm,
    WrWrite,
    WrWriteImm,
    WrRead,
    WrAtomic,
    WrMaskedAtomic,
    WrTagList,
    FencedRequests,
    CompactAvs,
    TagAppends,
    TagRemovals,
    TagMatches,
    TagRendezvous,
    TagUnexpected,
    RcRequests,
    UdRequests,
    DcRequests,
    InlineBytes,
    TxBytes,
    RxBytes,
    Completions,
    ErrorCompletions,
    ScatteredToCqe,
    AsyncEvents,
    RnrNaks,
    UdDrops,
    WrongClassRequests,
    SrqSlotsLost,
    Faults,
    Violations,
    Steps,
    UnpromptedSteps,
}

pub struct Tally {
    pub pid: i32,
    pub device: usize,
    values: [i64; Counter::COUNT],
}

impl Tally {
    pub fn new(pid: i32, device: usize) -> Self {
        Self { pid, device, values: [0; Counter::COUNT] }
    }
}

impl Card {
    pub(super) fn count(&mut self, context: ContextId, counter: Counter, change: i64) {
        let values = &mut self.tallies[context].values;
        values[counter as usize] += change;
        if counter == Counter::RegisteredBytes {
            let peak = Counter::PeakRegisteredBytes as usize;
            values[peak] = values[peak].max(values[counter as usize]);
        }
    }

    pub(super) fn sum(&self, counter: Counter, pid: Option<i32>, device: Option<usize>) -> i64 {
        let chosen =
            |tally: &&Tally| pid.is_none_or(|pid| pid == tally.pid) && device.is_none_or(|d| d == tally.device);
        let sum: i64 = self.tallies.iter().filter(chosen).map(|tally| tally.values[counter as usize]).sum();
        // Steps belong to the whole card.
        match counter {
            Counter::Steps => self.steps,
            Counter::UnpromptedSteps => self.unprompted_steps,
            _ => sum,
        }
    }

    /// Reads `[self.|PID.][DEVICE.]NAME`.
    pub(super) fn counter(&self, caller: i32, path: &str) -> Result<i64, String> {
        let mut parts = path.rsplit('.');
        let counter = parts.next().and_then(|name| name.parse().ok()).ok_or_else(|| {
            let names: Vec<_> = Counter::iter().map(|counter| counter.to_string()).collect();
            format!("no counter is named '{path}'; there are {}", names.join(", "))
        })?;
        let (mut pid, mut device) = (None, None);
        for scope in parts {
            match scope.parse() {
                Ok(number) => pid = Some(number),
                Err(_) if scope == "self" => pid = Some(caller),
                Err(_) => device = Some(self.device_named(scope)?),
            }
        }
        Ok(self.sum(counter, pid, device))
    }

    /// Lines of `NAME VALUE`: the totals, and then each device's.
    pub(super) fn device_counters(&self) -> String {
        let devices = self.devices.iter().enumerate();
        let devices = devices.map(|(index, device)| self.lines(&format!("{}.", device.name), None, Some(index)));
        std::iter::once(self.lines("", None, None)).chain(devices).collect()
    }

    /// The same, and then each process's.
    pub fn counter_table(&self) -> String {
        let pids: BTreeSet<_> = self.tallies.iter().map(|tally| tally.pid).collect();
        let processes = pids.into_iter().map(|pid| self.lines(&format!("{pid}."), Some(pid), None));
        std::iter::once(self.device_counters()).chain(processes).collect()
    }

    fn lines(&self, prefix: &str, pid: Option<i32>, device: Option<usize>) -> String {
        Counter::iter().fold(String::new(), |mut text, counter| {
            let _ = writeln!(text, "{prefix}{counter} {}", self.sum(counter, pid, device));
            text
        })
    }
}
