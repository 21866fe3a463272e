//! The formats of mlx5's tag matching, which no installed header gives.

use crate::driver::Change;
use rustmx_verbs_sys::abi::mlx5_wqe_tm_seg;

/// A CQE's `app`, if its `app_op` is one of the events below.
pub const TAG_MATCHING: u8 = 1;

pub const CONSUMED: u8 = 1;
pub const EXPECTED: u8 = 2;
pub const UNEXPECTED: u8 = 3;
pub const APPEND: u8 = 5;
pub const REMOVE: u8 = 6;
pub const SYNC: u8 = 7;
pub const CONSUMED_DECLINED: u8 = 9;
pub const CONSUMED_WHOLE: u8 = 0xa;
pub const CONSUMED_WHOLE_DECLINED: u8 = 0xb;
pub const CANCELLED: u8 = 0xc;

const WANTS_CQE: u8 = 0x80;
const HAS_COUNT: u8 = 0x40;

pub fn segment(change: Change) -> mlx5_wqe_tm_seg {
    let (operation, index, count, (tag, mask)) = match change {
        Change::Sync { count } => (0, 0, Some(count), (0, 0)),
        Change::Append { next, tag, mask, count, .. } => (1, next, Some(count), (tag, mask)),
        Change::Remove { entry } => (2, entry, None, (0, 0)),
    };
    mlx5_wqe_tm_seg {
        opcode: operation << 4,
        flags: WANTS_CQE | count.map_or(0, |_| HAS_COUNT),
        index: index.to_be(),
        sw_cnt: count.unwrap_or(0).to_be(),
        append_tag: tag.to_be(),
        append_mask: mask.to_be(),
        ..Default::default()
    }
}
