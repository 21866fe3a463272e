//! Faults, by seed or on request, and the other orders that a test can give a running card.

use std::time::Duration;

use strum::VariantNames;

use super::counters::Counter;
use super::{Card, ContextId};
use crate::abi::{IBV_EVENT_PORT_ACTIVE, IBV_EVENT_PORT_ERR};
use crate::options::Stepping;

#[derive(Clone, Copy, PartialEq, strum::EnumString, strum::VariantNames)]
#[strum(serialize_all = "kebab-case", ascii_case_insensitive)]
pub enum Fault {
    UdLoss,
    UdDuplicate,
    UdReorder,
    Rnr,
    RetryExceeded,
    DeadPeer,
    PortDown,
    RegFail,
    LateWrite,
    Overtake,
    LateAppend,
}

#[derive(Clone)]
enum When {
    Probability(f64),
    /// Chances left, counting the one at which the fault strikes.
    Countdown(u64),
}

#[derive(Clone)]
pub struct Plan {
    fault: Fault,
    when: When,
}

pub fn probability(text: &str) -> Result<f64, String> {
    let text = text.trim();
    let (number, scale) = text.strip_suffix('%').map_or((text, 1.0), |number| (number.trim(), 100.0));
    let value = number.parse::<f64>().ok().map(|value| value / scale).filter(|value| (0.0..=1.0).contains(value));
    value.ok_or_else(|| format!("'{text}' is not a probability like 0.05 or 5%"))
}

impl Plan {
    pub fn parse(text: &str) -> Result<Self, String> {
        let (name, when) = match (text.split_once('='), text.split_once('@')) {
            (Some((name, value)), _) => (name, When::Probability(probability(value)?)),
            (_, Some((name, value))) => {
                let chance = value.trim().parse().ok().filter(|&chance| chance > 0);
                (name, When::Countdown(chance.ok_or("the number after @ counts from 1")?))
            }
            _ => return Err("write NAME=PROBABILITY or NAME@N".into()),
        };
        let fault = name.trim().parse().map_err(|_| format!("the faults are {}", Fault::VARIANTS.join(", ")))?;
        Ok(Self { fault, when })
    }
}

impl Card {
    /// Gives the fault one chance.
    pub(super) fn strikes(&mut self, fault: Fault, context: ContextId) -> bool {
        let mut struck = false;
        for plan in self.options.faults.iter_mut().filter(|plan| plan.fault == fault) {
            struck |= match &mut plan.when {
                When::Probability(probability) => self.fault_dice.f64() < *probability,
                When::Countdown(left) => std::mem::replace(left, left.saturating_sub(1)) == 1,
            };
        }
        self.count(context, Counter::Faults, struck.into());
        struck
    }

    pub(super) fn set_port(&mut self, device: usize, up: bool) {
        if std::mem::replace(&mut self.devices[device].up, up) != up {
            let contexts: Vec<_> =
                self.contexts.iter().filter(|(_, c)| c.device == device).map(|(id, _)| *id).collect();
            for context in contexts {
                let event = if up { IBV_EVENT_PORT_ACTIVE } else { IBV_EVENT_PORT_ERR };
                self.raise(context, super::device::PORT.into(), event);
            }
        }
    }

    /// Cuts a process off from the fabric, as if its host had died.
    pub(super) fn sever(&mut self, pid: i32, severed: bool) -> bool {
        let contexts = self.contexts.values_mut().filter(|context| context.memory.pid == pid);
        contexts.map(|context| context.severed = severed).count() > 0
    }

    pub(super) fn device_named(&self, name: &str) -> Result<usize, String> {
        self.devices.iter().position(|device| device.name == name).ok_or_else(|| format!("no device is named '{name}'"))
    }

    /// Obeys a line from `hca_model_control` or `ctl`. Returns a number for the one and text for the other.
    pub fn control(&mut self, caller: i32, line: &str) -> Result<(i64, String), String> {
        let line = line.trim().to_lowercase();
        let (verb, rest) = line.split_once(' ').map_or((line.as_str(), ""), |(verb, rest)| (verb, rest.trim()));
        if self.watches_doorbells() {
            self.hear_doorbells();
        }
        match verb {
            "counter" => return self.counter(caller, rest).map(|value| (value, format!("{value}\n"))),
            "counters" => return Ok((0, self.device_counters())),
            "port-down" | "port-up" => self.set_port(self.device_named(rest)?, verb == "port-up"),
            "sever" | "rejoin" => {
                let pid = if rest == "self" { Some(caller) } else { rest.parse().ok() };
                if !pid.is_some_and(|pid| self.sever(pid, verb == "sever")) {
                    return Err(format!("'{rest}' is not 'self' or the number of a process, with a device open"));
                }
            }
            "fault" => {
                let plan = Plan::parse(rest)?;
                self.options.faults.retain(|other| other.fault != plan.fault);
                self.options.faults.push(plan);
            }
            "pause" | "resume" => self.paused = verb == "pause",
            "step" => self.step(),
            "advance" if self.options.step == Some(Stepping::Manual) => {
                let time: Duration = humantime::parse_duration(rest).map_err(|error| format!("'{rest}': {error}"))?;
                self.now = self.now.checked_add(time).ok_or("that is too long")?;
            }
            "advance" => return Err("advance needs --step manual".into()),
            _ => {
                let verbs =
                    "counter, counters, port-down, port-up, sever, rejoin, fault, pause, resume, step and advance";
                return Err(format!("'{verb}' is none of {verbs}"));
            }
        }
        Ok((0, String::new()))
    }
}
