//! The rules, and what happens when one is broken.

use clap::ValueEnum;
use rustix::io::Errno;

use super::counters::Counter;
use super::{Card, ContextId, QpId};

/// `docs/contributing/hca-model.md` states each rule.
#[derive(Clone, Copy, PartialEq, ValueEnum, strum::Display)]
#[strum(serialize_all = "kebab-case")]
pub enum Rule {
    Transition,
    AttributeMask,
    AttributeValue,
    Teardown,
    Leak,
    Lkey,
    Rkey,
    Bounds,
    Access,
    ProtectionDomain,
    StaleRegistration,
    SendState,
    SqOverrun,
    RqOverrun,
    SrqOverrun,
    CqOverrun,
    SrqLink,
    Malformed,
    ZeroLength,
    NeverRung,
    Doorbell,
    Blueflame,
    ChangedInFlight,
    Mtu,
    MessageSize,
    ReceiveLength,
    ReadDepth,
    Grh,
    Address,
    Psn,
    DcKey,
    Qkey,
    Alignment,
    Paging,
    TagHeader,
    TagList,
    TagCount,
}

pub struct Breach {
    pub rule: Rule,
    pub detail: String,
}

/// Returns from the function with a breach of the rule, unless the condition holds.
macro_rules! require {
    ($condition:expr, $rule:ident, $($detail:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::card::rules::breach!($rule, $($detail)+).into());
        }
    };
}
macro_rules! breach {
    ($rule:ident, $($detail:tt)+) => {
        $crate::card::rules::Breach { rule: $crate::card::rules::Rule::$rule, detail: format!($($detail)+) }
    };
}
pub(super) use {breach, require};

/// Why a command failed. Probing for a feature or running out of something breaks no rule.
pub enum Refusal {
    Plain(Errno),
    Broke(Breach),
}

impl From<Errno> for Refusal {
    fn from(error: Errno) -> Self {
        Self::Plain(error)
    }
}

impl From<Breach> for Refusal {
    fn from(breach: Breach) -> Self {
        Self::Broke(breach)
    }
}

impl Card {
    /// Stops the run, unless the rule is waived. Either way, the caller goes on as a card would.
    pub(super) fn report(&mut self, context: ContextId, place: &str, Breach { rule, detail }: Breach) {
        self.count(context, Counter::Violations, 1);
        let allowed = self.options.allow.contains(&rule);
        // What follows the first violation is usually its consequence.
        if !self.stopped && !self.reported.contains(&rule) {
            let context = &self.contexts[&context];
            let (device, pid) = (&self.devices[context.device].name, context.memory.pid);
            let verdict = if allowed { "allowed" } else { "violation" };
            let line = format!("hca-model: {verdict} [{rule}] {device}, process {pid}, {place}: {detail}\n");
            // One write keeps the line whole among the job's output.
            eprint!("{line}");
            self.reported.push(rule);
        }
        self.stopped |= !allowed;
    }

    pub(super) fn report_qp(&mut self, id: QpId, breach: Breach) {
        let qp = &self.qps[&id];
        self.report(qp.context, &qp.to_string(), breach);
    }
}
