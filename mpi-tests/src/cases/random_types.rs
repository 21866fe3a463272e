//! Seeded random types from every constructor must agree with `MPI_Pack` and `MPI_Unpack`, and leave their gaps alone.

use fastrand::Rng;
use mpi::Address;

use super::Case;
use crate::{
    pattern,
    talk::*,
    wrapper::{Distribution, Order},
};

pub const CASES: &[Case] =
    &[case!(to_a_peer), case!(to_self).ranks(1), case!(forty_constructors_deep), case!(loops_nested_twenty_deep)];

/// A type this wide gets only constructors that do not multiply it, which keeps a trial quick.
const WIDE: Address = 20_000;
/// The most memory that a large count may spread over.
const LARGEST_SPAN: usize = 4 * MIB;

struct Generator {
    random: Rng,
    /// Whether blocks may overlap, as they may in a send.
    overlapping: bool,
    /// The one basic type to use, so that two different layouts have the same signature.
    only_leaf: Option<usize>,
}

fn width(datatype: &Datatype) -> Address {
    let span = datatype.span(1);
    (span.end - span.start).max(datatype.extent().abs())
}

impl Generator {
    fn leaf(&mut self) -> Datatype {
        let leaves = [Datatype::of::<u8>, Datatype::of::<i16>, Datatype::of::<i32>, Datatype::of::<f64>];
        nth(&leaves, self.only_leaf.unwrap_or_else(|| self.random.usize(..)))()
    }

    fn nest(&mut self, depth: usize) -> Datatype {
        let mut datatype = self.leaf();
        for level in 0..depth {
            // A deep nest grows slowly, so that its outer levels still repeat.
            let may_grow = width(&datatype).max(datatype.size() as Address) < WIDE && self.random.usize(..depth) < 6;
            let wrapped = if may_grow { self.repeat(&datatype) } else { self.decorate(&datatype, level + 1 == depth) };
            if wrapped.size() > 0 {
                datatype = self.untangle(wrapped);
            }
        }
        datatype
    }

    /// Keeps consecutive elements of a receive type apart.
    fn untangle(&mut self, datatype: Datatype) -> Datatype {
        let tangled = datatype.extent().abs() < width(&datatype);
        if tangled && !self.overlapping { datatype.resized(0, width(&datatype)) } else { datatype }
    }

    /// The space after a block: often none, so that blocks merge.
    fn gap(&mut self) -> Address {
        self.random.isize(if self.overlapping { -2 } else { 0 }..=4) * isize::from(self.random.u8(..4) > 0)
    }

    fn sign(&mut self) -> Address {
        if self.random.u8(..4) == 0 { -1 } else { 1 }
    }

    /// Mostly a few; sometimes enough for a vector kernel, if the element is small.
    fn count(&mut self, element: &Datatype) -> usize {
        let most = if width(element) < 200 && self.random.u8(..3) == 0 { 70 } else { 5 };
        self.random.usize(1..=most)
    }

    /// Places for blocks of these widths, rising, falling or shuffled, and starting on either side of zero.
    fn places(&mut self, widths: &[Address]) -> Vec<Address> {
        let mut order: Vec<usize> = (0..widths.len()).collect();
        match self.random.u8(..4) {
            0 => self.random.shuffle(&mut order),
            1 => order.reverse(),
            _ => {}
        }
        // Even gaps hide a stride in the list, for the plan to find.
        let even_gap = self.random.bool().then(|| self.gap());
        let (mut next, mut places) = (self.random.isize(-9..=9), vec![0; widths.len()]);
        for index in order {
            places[index] = next;
            next += widths[index] + even_gap.unwrap_or_else(|| self.gap());
        }
        places
    }

    fn repeat(&mut self, element: &Datatype) -> Datatype {
        let (count, length) = (self.count(element), self.random.usize(1..=4));
        let lengths: Vec<usize> = (0..count).map(|_| self.random.usize(0..=4)).collect();
        let extent = element.extent().abs();
        let widths =
            |lengths: &[usize], unit| lengths.iter().map(|&length| length as Address * unit).collect::<Vec<_>>();
        let narrow = |places: Vec<Address>| places.into_iter().map(|place| place as i32);
        match self.random.u8(..10) {
            0 => element.contiguous(count),
            1 => element.vector(count, length, ((length as Address + self.gap()) * self.sign()) as i32),
            2 => {
                let stride = length as Address * extent + self.gap();
                element.hvector(count, length, stride * self.sign())
            }
            3 => {
                let places = narrow(self.places(&widths(&lengths, 1)));
                element.indexed(&lengths.into_iter().zip(places).collect::<Vec<_>>())
            }
            4 => {
                let places = self.places(&widths(&lengths, extent));
                element.hindexed(&lengths.into_iter().zip(places).collect::<Vec<_>>())
            }
            5 => {
                let places = narrow(self.places(&widths(&vec![length; count], 1)));
                element.indexed_block(length, &places.collect::<Vec<_>>())
            }
            6 => element.hindexed_block(length, &self.places(&widths(&vec![length; count], extent))),
            7 => self.structure(element, length),
            8 => self.subarray(element),
            _ => self.darray(element),
        }
    }

    /// A constructor that takes its element once.
    fn decorate(&mut self, element: &Datatype, outermost: bool) -> Datatype {
        match self.random.u8(..4) {
            0 => element.dup(),
            1 => element.hindexed(&[(0, 50), (1, self.random.isize(-30..=30))]),
            2 => self.structure(element, 1),
            _ => {
                let sign = if outermost { self.sign() } else { 1 };
                let extent = (width(element) + self.gap()).max(1);
                element.resized(self.random.isize(-16..=16), extent * sign)
            }
        }
    }

    fn structure(&mut self, element: &Datatype, length: usize) -> Datatype {
        let mut fields = vec![(length, element.clone())];
        for _ in 0..self.random.u8(..4) {
            let depth = usize::from(self.random.u8(..4) == 0 && length > 1);
            fields.push((self.random.usize(0..=3), self.nest(depth)));
        }
        self.random.shuffle(&mut fields);
        let spans: Vec<_> = fields.iter().map(|(length, field)| field.span(*length)).collect();
        let places = self.places(&spans.iter().map(|span| span.end - span.start).collect::<Vec<_>>());
        let place = |(index, (length, field)): (usize, _)| (length, places[index] - spans[index].start, field);
        Datatype::structure(&fields.into_iter().enumerate().map(place).collect::<Vec<_>>())
    }

    fn order(&mut self) -> Order {
        if self.random.bool() { Order::C } else { Order::Fortran }
    }

    fn subarray(&mut self, element: &Datatype) -> Datatype {
        let dimensions = self.random.u8(1..=3);
        let dimension = |_| {
            let size = self.random.usize(1..=6);
            let start = self.random.usize(..size);
            (size, start..self.random.usize(start + 1..=size))
        };
        let dimensions: Vec<_> = (0..dimensions).map(dimension).collect();
        element.subarray(&dimensions, self.order())
    }

    fn darray(&mut self, element: &Datatype) -> Datatype {
        let dimensions = self.random.u8(1..=2);
        let dimension = |_| {
            let cyclic = Distribution::Cyclic(self.random.i32(1..=3));
            let distribution = if self.random.bool() { cyclic } else { Distribution::Block };
            (self.random.usize(7..=12), distribution, self.random.usize(1..=3))
        };
        let dimensions: Vec<_> = (0..dimensions).map(dimension).collect();
        let process = self.random.usize(..dimensions.iter().map(|dimension| dimension.2).product::<usize>());
        element.darray(process, &dimensions, self.order())
    }
}

/// Sends one pair of types several times. The first use of a small type takes another path than later ones.
fn trial(seed: usize, depth: usize) {
    let mut random = Rng::with_seed(seed as u64);
    let only_leaf = random.bool().then(|| random.usize(..));
    let mut generate = |overlapping| Generator { random: random.fork(), overlapping, only_leaf }.nest(depth);
    step!("seed {seed}, making the types");
    let (sent, received) = match (only_leaf, seed % 4) {
        (Some(_), turn) => (generate(turn == 0), generate(false)),
        (None, 0) => (generate(true), Datatype::byte()),
        (None, 1) => (Datatype::byte(), generate(false)),
        (None, _) => {
            let both = generate(false);
            (both.clone(), both)
        }
    };
    let sample = received.times(3).filled(seed).pack();
    assert!(sample == pattern::generate(sample.len(), seed), "the generator made a receive type that overlaps");
    let most = |datatype: &Datatype| LARGEST_SPAN / (width(datatype) as usize).max(1) * datatype.size();
    let large = scaled(random.usize(20_000..300_000)).min(most(&sent)).min(most(&received)) / sent.size();
    for count in [1, random.usize(2..40).min(large), large, random.usize(2..40).min(large), 1, 1] {
        let room = (count * sent.size()).div_ceil(received.size()) + random.usize(0..3);
        step!("seed {seed}, {count} elements of {} bytes into {room} of {}", sent.size(), received.size());
        transfer(&sent.times(count), &received.times(room), &mut random);
    }
}

/// Sends from the first rank to the last.
fn transfer(sent: &Layout, received: &Layout, random: &mut Rng) {
    let (last, call, persistent) = (world().size() - 1, nth(&RECEIVE_CALLS, random.usize(..)), random.bool());
    let mut source = sent.blank();
    pattern::fill(source.span_mut(), random.usize(..));
    let message = source.pack();
    let mut place = |buffer: Buffer| if random.u8(..5) == 0 { buffer.at_bottom() } else { buffer };
    let (source, buffer) = (place(source), place(received.blank()));
    let send = || (rank() == 0).then(|| to(last, 1).start_send(persistent, Mode::Standard, source));
    let (request, outcome) = if rank() != last {
        (send(), None)
    } else if call == ReceiveCall::Irecv {
        let posted = from(0, 1).irecv(buffer);
        (send(), Some(posted.complete()))
    } else {
        (send(), Some(from(0, 1).receive_by(call, buffer)))
    };
    if let Some((status, buffer)) = outcome {
        assert_eq!(status, Status::of(0, 1, message.len()));
        buffer.assert_holds_message(message);
    }
    request.into_iter().for_each(|mut request| request.finish());
}

fn to_a_peer() {
    (0..scaled(1000)).for_each(|seed| trial(seed, 1 + seed % 5));
}

fn to_self() {
    (0..scaled(600)).for_each(|seed| trial(10_000 + seed, 1 + seed % 5));
}

fn forty_constructors_deep() {
    (0..scaled(100)).for_each(|seed| trial(20_000 + seed, 40));
}

/// Each level doubles the one below at an odd distance, so no loop can be folded into another.
fn loops_nested_twenty_deep() {
    let mut datatype = Datatype::byte();
    let mut random = Rng::with_seed(1);
    for depth in 1..=20 {
        step!("depth {depth}");
        datatype = datatype.hvector(2, 1, width(&datatype) + 1 + depth % 3);
        let (nested, flat) = (datatype.times(1), Layout::bytes(datatype.size()));
        for (sent, received) in [(&nested, &flat), (&flat, &nested), (&nested, &nested)] {
            transfer(sent, received, &mut random);
        }
    }
}
