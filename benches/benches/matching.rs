//! The cost of one match, by pattern and queue depth. Each queue is emptied in the order that is worst for a list.

use criterion::{BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};
use rustmx_engine::matching::Matcher;
use rustmx_engine::{Envelope, Pattern};

const DEPTHS: [u32; 5] = [1, 8, 64, 4096, 40_960];
const KINDS: [&str; 3] = ["exact", "any_source", "any_tag"];

/// Entries differ in whatever the pattern does not leave open.
fn pair(kind: &str, contexts: u32, number: u32) -> (Pattern, Envelope) {
    let envelope = Envelope { context: number % contexts, source: number, tag: number as i32 };
    let source = if kind == "any_source" { Pattern::ANY_SOURCE } else { envelope.source };
    let tag = if kind == "any_tag" { Pattern::ANY_TAG } else { envelope.tag };
    (Pattern { context: envelope.context, source, tag }, envelope)
}

type Round = fn(&mut Matcher, &[(Pattern, Envelope)]);

fn receives_wait(matcher: &mut Matcher, pairs: &[(Pattern, Envelope)]) {
    for (slot, &(pattern, _)) in (0..).zip(pairs) {
        matcher.add_receive(pattern, slot);
    }
    for (slot, &(_, envelope)) in pairs.iter().enumerate().rev() {
        assert_eq!(matcher.take_receive(envelope), Some(slot as u32));
    }
}

fn messages_wait(matcher: &mut Matcher, pairs: &[(Pattern, Envelope)]) {
    for (slot, &(_, envelope)) in (0..).zip(pairs) {
        matcher.add_message(envelope, slot);
    }
    for (slot, &(pattern, _)) in pairs.iter().enumerate().rev() {
        assert_eq!(matcher.take_message(pattern), Some(slot as u32));
    }
}

fn matching(criterion: &mut Criterion) {
    for (queue, round) in [("posted", receives_wait as Round), ("unexpected", messages_wait)] {
        let mut group = criterion.benchmark_group(queue);
        let by_depth =
            KINDS.into_iter().flat_map(|kind| DEPTHS.map(|depth| (BenchmarkId::new(kind, depth), kind, 1, depth)));
        let by_contexts =
            [100, 1000].map(|contexts| (BenchmarkId::new("communicators", contexts), "exact", contexts, 40_960));
        for (id, kind, contexts, depth) in by_depth.chain(by_contexts) {
            let pairs: Vec<_> = (0..depth).map(|number| pair(kind, contexts, number)).collect();
            let mut matcher = Matcher::default();
            group.throughput(Throughput::Elements(depth.into()));
            group.bench_function(id, |bencher| bencher.iter(|| round(&mut matcher, &pairs)));
        }
    }
}

criterion_group!(name = benches; config = rustmx_benches::quick(); targets = matching);
criterion_main!(benches);
