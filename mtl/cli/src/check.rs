//! `rustmx check`.

mod batch;
mod trials;

use std::collections::BTreeSet;

use anyhow::{Context, Result, anyhow, ensure};
use rustmx_rdma::Feature;

pub use batch::{Batch, Way};
use trials::{LEAST_MAX_SIZE, TRIALS, Trial};

use crate::open_mpi::Build;
use crate::output::{self, print, size};
use crate::pair::{self, Pair};
use crate::protocol::{Order, Reply};
use crate::settings::{Choices, PREFIX};
use crate::survey::{Node, is_rdma};

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    pair: pair::Options,
    /// The longest message
    #[arg(long, value_name = "SIZE", default_value = "3m", value_parser = output::parse_size)]
    max_size: usize,
}

/// A port's name, or none for a transport that needs none.
type Port<'a> = Option<&'a str>;

struct Check<'a> {
    options: &'a Options,
    choices: &'a Choices,
    nodes: &'a [Node; 2],
    batches: Vec<Batch>,
    /// None after a failure, until the next lane needs one.
    pair: Option<Pair>,
    tried: Vec<&'static str>,
    failures: usize,
    warnings: BTreeSet<String>,
}

pub fn run(options: &Options, choices: &Choices) -> Result<()> {
    let build = Build::this();
    print(build.describe())?;
    let mut pair = Pair::start(&options.pair)?;
    let orders = [(); 2].map(|()| Order::Survey(choices.clone()));
    let nodes = pair.ask(orders, |reply| if let Reply::Node(node) = reply { Some(*node) } else { None });
    let nodes = &nodes.context("looking for ports")?;
    let mut warnings: BTreeSet<_> = build.warnings().into_iter().collect();
    for node in &nodes[..if options.pair.is_local() { 1 } else { 2 }] {
        print(format_args!("\n{}", node.describe()))?;
        warnings.extend(node.warnings.iter().map(|warning| format!("{}: {warning}", node.node)));
    }
    let settings: Vec<_> = choices.0.iter().map(|(name, value)| format!("  {PREFIX}{name} = {value}\n")).collect();
    if !settings.is_empty() {
        print(format_args!("\nSettings\n{}", settings.concat().trim_end()))?;
    }

    let batches = Batch::all(options.max_size);
    let messages: usize = batches.iter().map(|batch| batch.class.sizes().len()).sum();
    print(format_args!("\nSending {messages} messages of up to {} each way", size(options.max_size as u64)))?;
    let mut check =
        Check { options, choices, nodes, batches, pair: Some(pair), tried: Vec::new(), failures: 0, warnings };
    rustmx_fabric::transport_names().into_iter().try_for_each(|transport| check.transport(transport))?;
    check.conclude()
}

impl<'a> Check<'a> {
    fn spans_nodes(&self) -> bool {
        self.nodes[0].node != self.nodes[1].node
    }

    fn applies(&self, transport: &str) -> bool {
        transport != "shm" || !self.spans_nodes()
    }

    /// Tries every port of either end that should carry `transport`.
    fn transport(&mut self, transport: &'static str) -> Result<()> {
        let ports = self.nodes.each_ref().map(|node| {
            let usable = node.transports.iter().filter(|each| each.name == transport && each.problem.is_none());
            usable.map(|each| each.port.as_deref()).collect::<Vec<_>>()
        });
        if ports.iter().any(Vec::is_empty) || !self.applies(transport) {
            return Ok(());
        }
        let mut covered = [Vec::new(), Vec::new()];
        for (side, other) in [(0, 1), (1, 0)] {
            for &port in &ports[side] {
                if covered[side].contains(&port) {
                    continue;
                }
                // Clusters are mostly cabled like to like.
                let mut partners = ports[other].clone();
                partners.sort_by_key(|partner| (*partner != port, covered[other].contains(partner)));
                let lanes =
                    partners.into_iter().map(|partner| if side == 0 { [port, partner] } else { [partner, port] });
                let (lane, result) = self.first_that_connects(transport, lanes.collect(), None)?;
                let passed = result.is_ok();
                self.record(transport, lane, self.standing_feature(transport, lane), result)?;
                for trial in TRIALS.iter().filter(|_| passed) {
                    self.try_feature(transport, lane, trial)?;
                }
                covered.iter_mut().zip(lane).for_each(|(covered, port)| covered.push(port));
            }
        }
        Ok(())
    }

    fn both_have(&self, lane: [Port; 2], feature: Feature) -> bool {
        self.nodes.iter().zip(lane).all(|(node, port)| node.has(port, feature))
    }

    /// The one that the lane uses unasked, unless a setting may have given its packets a GRH.
    fn standing_feature(&self, transport: &str, lane: [Port; 2]) -> Option<Feature> {
        let is_local = ["gid_index", "traffic_class"].iter().all(|&name| !self.choices.0.contains_key(name));
        let is_addressed = ["dc_mlx5", "ud_mlx5"].contains(&transport);
        Some(Feature::CompactAvs).filter(|&feature| is_local && is_addressed && self.both_have(lane, feature))
    }

    /// A setting that the user has given stands.
    fn try_feature(&mut self, transport: &'static str, lane: [Port<'a>; 2], trial: &Trial) -> Result<()> {
        let is_open = !self.choices.0.contains_key(trial.setting.0) && !self.options.pair.gpu;
        let suits = trial.transports.contains(&transport) && self.options.max_size >= LEAST_MAX_SIZE;
        if !(is_open && suits && self.both_have(lane, trial.feature)) {
            return Ok(());
        }
        let (_, result) = self.first_that_connects(transport, vec![lane], Some(trial))?;
        self.record(transport, lane, Some(trial.feature), result)
    }

    /// Returns the lane that was tried, and its verdict.
    fn first_that_connects(
        &mut self,
        transport: &str,
        lanes: Vec<[Port<'a>; 2]>,
        trial: Option<&Trial>,
    ) -> Result<([Port<'a>; 2], Result<()>)> {
        let mut refusal = None;
        for &lane in &lanes {
            let mut pair = self.pair.take().map_or_else(|| Pair::start(&self.options.pair), Ok)?;
            let result = self.try_lane(&mut pair, transport, lane, trial);
            self.warnings.append(&mut pair.warnings);
            self.pair = result.is_ok().then_some(pair);
            match result {
                Ok(Err(why)) => refusal = refusal.or(Some(why)),
                verdict => return Ok((lane, verdict.map(drop))),
            }
        }
        Ok((lanes[0], Err(anyhow!(refusal.expect("there was a lane")))))
    }

    /// The inner error says why the two ports do not reach each other.
    fn try_lane(
        &self,
        pair: &mut Pair,
        transport: &str,
        lane: [Port; 2],
        trial: Option<&Trial>,
    ) -> Result<Result<(), String>> {
        let peers = if transport == "self" { [0, 1] } else { [1, 0] };
        let choices = match trial {
            Some(&Trial { setting: (name, value), feature: Feature::TagMatching, .. }) => {
                // A tag list takes only pinned memory.
                self.choices.with(name, value).with("registration", "auto")
            }
            Some(&Trial { setting: (name, value), .. }) => self.choices.with(name, value),
            None => self.choices.clone(),
        };
        let connected = pair.connect(lane.map(|port| choices.only(transport, port)), peers)?;
        if connected.is_ok() {
            self.batches.iter().try_for_each(|&batch| pair.tell(Order::Exchange(batch)).context(batch))?;
            trial.into_iter().try_for_each(|trial| pair.tell(Order::ExpectCount(trial.counter.into())))?;
        }
        pair.tell(Order::Close).context("closing")?;
        Ok(connected.map(drop))
    }

    fn record(
        &mut self,
        transport: &'static str,
        lane: [Port; 2],
        with: Option<Feature>,
        verdict: Result<()>,
    ) -> Result<()> {
        self.tried.push(transport);
        let ports = lane[0].zip(lane[1]).map(|(ours, theirs)| format!(" from {ours} to {theirs}")).unwrap_or_default();
        let ports = with.map_or(ports.clone(), |feature| format!("{ports}, with {feature}"));
        match verdict {
            Ok(()) => print(format_args!("  ok      {transport}{ports}")),
            Err(error) => self.fail(format_args!("{transport}{ports}: {error:#}")),
        }
    }

    fn fail(&mut self, what: std::fmt::Arguments) -> Result<()> {
        self.failures += 1;
        print(format_args!("  FAILED  {what}"))
    }

    fn skipped(&self) -> String {
        let [here, there] = self.nodes.each_ref().map(|node| {
            node.transports
                .iter()
                .filter_map(|each| Some((each.name.as_str(), each.problem.clone()?)))
                .collect::<Vec<_>>()
        });
        let mut skipped = Vec::new();
        for (rank, (ours, theirs)) in [(&here, &there), (&there, &here)].into_iter().enumerate() {
            let place = format!("rank {rank} on {}", self.nodes[rank].node);
            let placed = |entry: &(&'a str, String)| (entry.0, format!("{place}: {}", entry.1));
            skipped.extend(ours.iter().map(|entry| if theirs.contains(entry) { entry.clone() } else { placed(entry) }));
        }
        skipped.extend(self.spans_nodes().then(|| ("shm", "the two ranks are on different nodes".into())));
        output::by_reason(skipped)
    }

    /// A check that left out what the user came to check must not pass.
    fn conclude(mut self) -> Result<()> {
        let options = self.choices.parse()?.fabric;
        let passed = self.tried.len() - self.failures;
        for &transport in options.transports.iter().flatten() {
            if !self.tried.contains(&transport) && self.applies(transport) {
                self.fail(format_args!("{transport}: {PREFIX}transports names it, but it is unavailable"))?;
            }
        }
        if self.failures == 0 && !self.tried.iter().any(|transport| is_rdma(transport)) {
            let has_cards = self.nodes.iter().all(|node| !node.ports.is_empty());
            if self.spans_nodes() && !self.tried.contains(&"tcp") {
                self.fail(format_args!("no transport joins the two nodes"))?;
            } else if options.asks_for_rdma() {
                self.fail(format_args!("the settings ask for RDMA, but it is unavailable"))?;
            } else if self.spans_nodes() && has_cards && options.transports.is_none() {
                self.fail(format_args!("both nodes have cards, but only TCP joins them"))?;
            }
        }
        let warnings = self.warnings.iter().map(|warning| format!("  {warning}")).collect::<Vec<_>>().join("\n");
        let sections = output::sections([("Skipped", self.skipped()), ("Warnings", warnings)]);
        let summary = format!("{sections}\n\n{passed} passed, {} failed", self.failures);
        // The last row has ended its own line.
        print(&summary[1..])?;
        ensure!(self.failures == 0, "the check failed");
        Ok(())
    }
}
