//! The layouts that shortcuts get wrong, and the very large ones.

use super::Case;
use crate::{
    pattern,
    talk::*,
    wrapper::{Pages, job::with_attached_buffer},
};

pub const CASES: &[Case] = &[
    case!(empty_messages),
    case!(separate_allocations_at_bottom),
    case!(contiguous_data_away_from_the_pointer),
    case!(a_message_ends_inside_an_element),
    case!(interleaved_columns_transpose),
    case!(beyond_four_gibibytes).huge(),
    case!(more_blocks_than_an_int_counts).huge(),
];

fn empty_messages() {
    let nothing = Datatype::of::<i32>().contiguous(0);
    let empties = || [blank(0), nothing.times(9).blank(), blank(0).at_bottom(), Layout::strided(0, 4, 7).blank()];
    for (call, mode) in RECEIVE_CALLS.into_iter().flat_map(|call| [(call, Mode::Standard), (call, Mode::Synchronous)]) {
        for index in 0..empties().len() {
            let roomy = [blank(100_000), Layout::strided(400, 4, 7).blank()];
            for buffer in empties().into_iter().chain(roomy) {
                step!("kind {index}, {mode:?} to {call:?}");
                let mut send = to(peer(), 1).isend(mode, empties().into_iter().nth(index).unwrap());
                assert_received(from(peer(), 1).receive_by(call, buffer), Status::of(peer(), 1, 0), 0);
                send.finish();
            }
        }
    }
}

/// Two blocks far apart, the second below the first, named by their absolute addresses.
fn separate_allocations_at_bottom() {
    for (call, len) in RECEIVE_CALLS.into_iter().flat_map(|call| CLASSES.map(|len| (call, len))) {
        step!("{len} bytes, {call:?}");
        let layout = Datatype::byte().hindexed(&[(len, MIB as _), (13, 0)]).times(1);
        let mut send = to(peer(), 7).isend(Mode::Standard, layout.filled(len).at_bottom());
        let received = from(peer(), 7).receive_by(call, layout.blank().at_bottom());
        assert_received(received, Status::of(peer(), 7, len + 13), len);
        send.finish();
    }
}

/// cm includes the type's offset in the address for some calls and versions, and not for others.
fn contiguous_data_away_from_the_pointer() {
    let modes = [Mode::Standard, Mode::Synchronous, Mode::Buffered];
    let calls = modes.into_iter().flat_map(|mode| SEND_CALLS.map(|call| (mode, call)));
    let shapes = [(72, false), (-40, false), (72, true), (-40, true)];
    let trials =
        calls.flat_map(|call| shapes.map(|shape| (call, shape))).flat_map(|rest| CLASSES.map(|len| (rest, len)));
    for (turn, (((mode, call), (shift, resized)), len)) in trials.enumerate().filter(|trial| sampled(trial.0)) {
        let (receive, count) = (nth(&RECEIVE_CALLS, turn), nth(&[1, 4], turn));
        step!("{len} bytes at {shift} in {count} elements, resized: {resized}, {call:?} {mode:?} to {receive:?}");
        let shifted = Datatype::byte().hindexed(&[(len / count, shift)]);
        let layout = if resized { shifted.resized(0, shifted.extent()) } else { shifted }.times(count);
        if rank() == 0 {
            with_attached_buffer(1, len, || to(1, 1).send_by(call, mode, layout.filled(turn)));
        } else {
            assert_received(from(0, 1).receive_by(receive, layout.blank()), Status::of(0, 1, len), turn);
        }
    }
}

fn a_message_ends_inside_an_element() {
    let (double, int) = (Datatype::of::<f64>(), Datatype::of::<i32>());
    let record = Datatype::structure(&[(3, 0, double.clone()), (1, 48, int), (1, 56, double)]);
    for (turn, len) in (1..80).chain(CLASSES.into_iter().flat_map(|len| [len - 3, len + 5])).enumerate() {
        step!("{len} bytes");
        for target in [peer(), rank()] {
            let mut send = to(target, 1).isend(Mode::Standard, filled(len, turn));
            let buffer = record.times(len / record.size() + 2).blank();
            let received = from(target, 1).receive_by(nth(&RECEIVE_CALLS, turn), buffer);
            assert_received(received, Status::of(target, 1, len), turn);
            send.finish();
        }
    }
}

/// Columns resized to one element, so that each starts inside the one before.
fn interleaved_columns_transpose() {
    for edge in [2, 9, 64, 301] {
        step!("{edge} by {edge}");
        let columns = Datatype::of::<f64>().vector(edge, 1, edge as i32).resized(0, 8).times(edge);
        let (matrix, len) = (pattern::generate(columns.size(), edge), columns.size());
        let cell = |index: usize| &matrix[8 * (index % edge * edge + index / edge)..][..8];
        let transposed: Vec<u8> = (0..edge * edge).flat_map(cell).copied().collect();
        let mut source = columns.blank();
        source.span_mut().copy_from_slice(&matrix);
        for (sent, mut buffer) in [(source, blank(len)), (filled(len, edge), columns.blank())] {
            let mut send = to(peer(), 1).isend(Mode::Standard, sent);
            assert_eq!(from(peer(), 1).recv(&mut buffer), Status::of(peer(), 1, len));
            pattern::assert_same(buffer.span(), &transposed);
            send.finish();
        }
    }
}

fn beyond_four_gibibytes() {
    /// The sender maps one tile over and over. 61 is odd, so an offset that wraps at a power of two reads wrong bytes.
    const TILE: usize = 61 * MIB;
    const LEN: usize = 4160 * MIB + 8;
    let word = Datatype::of::<u64>();
    step!("{LEN} bytes");
    if rank() == 0 {
        let layout = word.times(LEN / 8);
        let mut buffer = layout.in_pages(Pages::tiled(layout.footprint(), TILE));
        pattern::fill(&mut buffer.span_mut()[..TILE], 1);
        return to(1, 1).send(Mode::Standard, &buffer);
    }
    let layout = word.times(LEN / 8 + 32);
    let mut buffer = layout.in_pages(Pages::huge(layout.footprint()));
    buffer.span_mut()[LEN..].fill(pattern::BLANK);
    assert_eq!(from(0, 1).probe(), Status::of(0, 1, LEN));
    assert_eq!(from(0, 1).recv(&mut buffer), Status::of(0, 1, LEN));
    buffer.span()[..LEN].chunks(TILE).for_each(|tile| pattern::assert_filled(tile, 1));
    pattern::assert_blank(&buffer.span()[LEN..], "after the message");
}

/// Both sides take every other byte. The sender's rows overlap, each one block further on, so it needs little memory.
fn more_blocks_than_an_int_counts() {
    const BLOCKS: usize = 32_771;
    const ROWS: usize = 65_537;
    const _: () = assert!(BLOCKS * ROWS > 1 << 31);
    let row = Datatype::byte().vector(BLOCKS, 1, 2);
    let source = Layout::strided(BLOCKS + ROWS, 1, 2).filled(1);
    step!("{} blocks", BLOCKS * ROWS);
    if rank() == 0 {
        let mut buffer = row.hvector(ROWS, 1, 2).times(1).blank();
        let len = buffer.span().len();
        buffer.span_mut().copy_from_slice(&source.span()[..len]);
        return to(1, 1).send(Mode::Standard, &buffer);
    }
    let layout = row.resized(0, 2 * BLOCKS as mpi::Address).times(ROWS);
    let mut buffer = layout.in_pages(Pages::huge(layout.footprint()));
    buffer.clear();
    assert_eq!(from(0, 1).recv(&mut buffer), Status::of(0, 1, BLOCKS * ROWS));
    for (index, row) in buffer.span().chunks(2 * BLOCKS).enumerate() {
        pattern::assert_same(row, &source.span()[2 * index..][..row.len()]);
    }
}
