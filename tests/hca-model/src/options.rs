//! The command line.

use std::ffi::OsString;
use std::fmt::Display;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use clap::{Parser, ValueEnum};

use crate::card::faults::{Plan, probability};
use crate::card::query::MAX_READS;
use crate::card::rules::Rule;

/// Runs a command with software ConnectX-5 cards present. See docs/contributing/hca-model.md.
#[derive(Parser)]
#[command(name = "run")]
pub struct Options {
    /// Adds a device: any of ib, roce, down, no-dc, no-bf, grh, no-ip, gateway, mtu=BYTES, max-msg=SIZE, rate=GBPS,
    /// cpus=FIRST-LAST, fabric=N, subnet=N, lid=N, sm-lid=N, dc-reads=N, tclass=N, devx, odp, no-atomics, no-masked,
    /// pci-atomics, no-compact, no-dmabuf and no-tm, joined by commas
    #[arg(long = "device", value_name = "SPEC", value_parser = DeviceSpec::parse, default_value = "ib")]
    pub devices: Vec<DeviceSpec>,
    /// Limits the memory that each process may register
    #[arg(long, value_name = "SIZE", value_parser = size)]
    pub memlock: Option<u64>,
    /// Injects a fault: NAME=PROBABILITY, or NAME@N for its Nth chance
    #[arg(long = "fault", value_name = "PLAN", value_parser = Plan::parse)]
    pub faults: Vec<Plan>,
    /// Seeds faults, delays and the order in which queues are served
    #[arg(long, default_value_t = 1)]
    pub seed: u64,
    /// The longest that the card holds back a request, a delivery or a completion
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration, default_value = "100us")]
    pub lag: Duration,
    /// How often it holds one back [default: 0.02, or 0 when stepped]
    #[arg(long, value_name = "PROBABILITY", value_parser = probability)]
    pub lag_rate: Option<f64>,
    /// Gives up on a silent peer after this long, if the QP's own timeout and retry count allow longer
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    pub retry_time: Option<Duration>,
    /// Makes the card work only in steps
    #[arg(long, value_name = "WHEN", ignore_case = true)]
    pub step: Option<Stepping>,
    /// Answers a breach of these rules as a card would, and goes on
    #[arg(long, value_name = "RULE", value_delimiter = ',', ignore_case = true)]
    pub allow: Vec<Rule>,
    /// Writes the counters to this file after the run
    #[arg(long, value_name = "FILE")]
    pub counters: Option<PathBuf>,
    #[arg(required = true, trailing_var_arg = true)]
    pub command: Vec<OsString>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Stepping {
    /// At hca_model_step(), on a virtual clock
    Manual,
    /// Also on entry to opal_progress and ucp_worker_progress, on the real clock
    Progress,
}

#[derive(Clone)]
pub struct DeviceSpec {
    pub roce: bool,
    pub down: bool,
    pub dc: bool,
    /// How many reads a DCI may have in flight.
    pub dc_reads: u8,
    pub blueflame: bool,
    pub grh_required: bool,
    pub mtu: u64,
    pub max_message: u64,
    /// The codes of its width and speed.
    pub link: (u8, u8),
    /// The cores near it, if it says.
    pub cpus: Option<RangeInclusive<u16>>,
    /// What it is cabled to.
    pub fabric: u8,
    /// What its addresses say: an InfiniBand prefix, or an Ethernet link with its IPv4 subnet.
    pub subnet: u8,
    pub lid: Option<u16>,
    pub sm_lid: u16,
    pub has_ip: bool,
    /// A router takes its packets for other subnets, even those that it cannot deliver.
    pub gateway: bool,
    /// The traffic class that the site has set for the port.
    pub traffic_class: Option<u8>,
    /// It opens contexts with the DEVX flag.
    pub devx: bool,
    pub paging: bool,
    pub atomics: bool,
    pub masked_atomics: bool,
    /// The bus does its atomics, which may then overtake one another.
    pub pci_atomics: bool,
    pub compact_avs: bool,
    pub dmabuf: bool,
    pub tag_matching: bool,
}

/// What a ConnectX-5 reports as `max_msg_sz`.
const MAX_MESSAGE: u64 = 1 << 30;
const UNICAST_LIDS: RangeInclusive<u16> = 1..=0xbfff;
/// Linux can be built for no more.
const LAST_CPU: u16 = 8191;

/// Gb/s, with InfiniBand's codes for a width and a speed that make it. Ethernet ports report in those too.
const RATES: [(&str, (u8, u8)); 8] = [
    ("10", (1, 4)),
    ("25", (1, 32)),
    ("40", (2, 4)),
    ("50", (1, 64)),
    ("56", (2, 16)),
    ("100", FOUR_LANES_OF_EDR),
    ("200", (2, 64)),
    ("400", (2, 128)),
];
const FOUR_LANES_OF_EDR: (u8, u8) = (2, 32);

impl DeviceSpec {
    fn parse(text: &str) -> Result<Self, String> {
        let mut spec = Self {
            roce: false,
            down: false,
            dc: true,
            dc_reads: MAX_READS,
            blueflame: true,
            grh_required: false,
            mtu: 0,
            max_message: MAX_MESSAGE,
            link: FOUR_LANES_OF_EDR,
            cpus: None,
            fabric: 0,
            subnet: 0,
            lid: None,
            sm_lid: 1,
            has_ip: true,
            gateway: false,
            traffic_class: None,
            devx: false,
            paging: false,
            atomics: true,
            masked_atomics: true,
            pci_atomics: false,
            compact_avs: true,
            dmabuf: true,
            tag_matching: true,
        };
        let mut subnet = None;
        for word in text.to_lowercase().split(',') {
            match word.split_once('=').map_or((word.trim(), ""), |(name, value)| (name.trim(), value.trim())) {
                ("ib", "") => spec.roce = false,
                ("roce", "") => spec.roce = true,
                ("down", "") => spec.down = true,
                ("no-dc", "") => spec.dc = false,
                ("no-bf", "") => spec.blueflame = false,
                ("grh", "") => spec.grh_required = true,
                ("no-ip", "") => spec.has_ip = false,
                ("gateway", "") => spec.gateway = true,
                ("devx", "") => spec.devx = true,
                ("odp", "") => spec.paging = true,
                ("no-atomics", "") => (spec.atomics, spec.masked_atomics) = (false, false),
                ("no-masked", "") => spec.masked_atomics = false,
                ("pci-atomics", "") => spec.pci_atomics = true,
                ("no-compact", "") => spec.compact_avs = false,
                ("no-dmabuf", "") => spec.dmabuf = false,
                ("no-tm", "") => spec.tag_matching = false,
                ("mtu", value) => match size(value)? {
                    mtu @ (256 | 512 | 1024 | 2048 | 4096) => spec.mtu = mtu,
                    _ => return Err("mtu must be 256, 512, 1024, 2048 or 4096".into()),
                },
                ("max-msg", value) => match size(value)? {
                    max @ 1..=MAX_MESSAGE => spec.max_message = max,
                    _ => return Err("max-msg must be from 1 to 1g".into()),
                },
                ("fabric", value) => spec.fabric = number("fabric", value, 0..=u8::MAX)?,
                ("subnet", value) => subnet = Some(number("subnet", value, 0..=u8::MAX)?),
                ("lid", value) => spec.lid = Some(number("lid", value, UNICAST_LIDS)?),
                ("sm-lid", value) => spec.sm_lid = number("sm-lid", value, UNICAST_LIDS)?,
                ("dc-reads", value) => spec.dc_reads = number("dc-reads", value, 1..=MAX_READS)?,
                ("tclass", value) => spec.traffic_class = Some(number("tclass", value, 0..=u8::MAX)?),
                ("rate", value) => match RATES.iter().find(|rate| rate.0 == value) {
                    Some(&(_, link)) => spec.link = link,
                    None => return Err(format!("rate must be one of {}", RATES.map(|rate| rate.0).join(", "))),
                },
                ("cpus", value) => {
                    let (first, last) = value.split_once('-').unwrap_or((value, value));
                    let first = number("cpus", first, 0..=LAST_CPU)?;
                    spec.cpus = Some(first..=number("cpus", last, first..=LAST_CPU)?);
                }
                _ => {
                    return Err(format!(
                        "'{word}' is none of ib, roce, down, no-dc, no-bf, grh, no-ip, gateway, mtu=, max-msg=, rate=, \
                         cpus=, fabric=, subnet=, lid=, sm-lid=, dc-reads=, tclass=, devx, odp, no-atomics, no-masked, \
                         pci-atomics, no-compact, no-dmabuf and no-tm"
                    ));
                }
            }
        }
        if spec.mtu == 0 {
            // 1024 is what fits a 1500-byte Ethernet frame.
            spec.mtu = if spec.roce { 1024 } else { 4096 };
        }
        spec.subnet = subnet.unwrap_or(spec.fabric);
        spec.grh_required |= spec.roce;
        Ok(spec)
    }
}

fn number<N: FromStr + PartialOrd + Display>(name: &str, text: &str, range: RangeInclusive<N>) -> Result<N, String> {
    let number = text.parse().ok().filter(|number| range.contains(number));
    number.ok_or_else(|| format!("{name} must be from {} to {}", range.start(), range.end()))
}

fn size(text: &str) -> Result<u64, String> {
    parse_size::Config::new()
        .with_binary()
        .parse_size(text.trim())
        .map_err(|_| format!("'{text}' is not a size like 64k"))
}
