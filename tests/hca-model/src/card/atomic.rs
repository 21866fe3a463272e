//! The four atomic opcodes. Operands are big-endian, and the target is an integer of the host.

use super::rules::{Breach, require};
use crate::abi::*;

/// The modifier of a masked form is this, plus 0 for 4 bytes or 1 for 8.
const MASKED: u8 = 8;

#[derive(Clone, Copy)]
pub struct Atomic {
    pub width: usize,
    operation: Operation,
}

#[derive(Clone, Copy)]
enum Operation {
    CompareSwap {
        swap: u64,
        compare: u64,
        swap_mask: u64,
        compare_mask: u64,
    },
    /// No carry leaves a bit that is set in `boundaries`.
    Add {
        addend: u64,
        boundaries: u64,
    },
}

pub fn is_masked(opcode: u32) -> bool {
    matches!(opcode, MLX5_OPCODE_ATOMIC_MASKED_CS | MLX5_OPCODE_ATOMIC_MASKED_FA)
}

impl Atomic {
    /// Also returns the length of its segment, which `bytes` starts with.
    pub fn parse(opcode: u32, modifier: u8, bytes: &[u8]) -> Result<(Self, usize), Breach> {
        let sound = !is_masked(opcode) || (MASKED..=MASKED + 1).contains(&modifier);
        require!(sound, Malformed, "a masked atomic has modifier {modifier:#x}");
        let width = if is_masked(opcode) { 4 << (modifier - MASKED) } else { 8 };
        let len = if opcode == MLX5_OPCODE_ATOMIC_MASKED_CS { 4 * width } else { 16 };
        require!(bytes.len() >= len, Malformed, "the atomic segment runs past the request");
        let operand =
            |index: usize| bytes[index * width..][..width].iter().fold(0, |sum, &byte| sum << 8 | u64::from(byte));
        let (first, second) = (operand(0), operand(1));
        let operation = match opcode {
            MLX5_OPCODE_ATOMIC_FA => Operation::Add { addend: first, boundaries: 0 },
            MLX5_OPCODE_ATOMIC_MASKED_FA => Operation::Add { addend: first, boundaries: second },
            MLX5_OPCODE_ATOMIC_CS => {
                Operation::CompareSwap { swap: first, compare: second, swap_mask: !0, compare_mask: !0 }
            }
            _ => {
                Operation::CompareSwap { swap: first, compare: second, swap_mask: operand(2), compare_mask: operand(3) }
            }
        };
        Ok((Self { width, operation }, len))
    }

    /// The bytes that replace `old`.
    pub fn apply(self, old: &[u8]) -> Vec<u8> {
        let old = if self.width == 4 { u32::from_prefix(old).into() } else { u64::from_prefix(old) };
        let new = match self.operation {
            Operation::CompareSwap { compare, compare_mask, .. } if (old ^ compare) & compare_mask != 0 => old,
            Operation::CompareSwap { swap, swap_mask, .. } => (old & !swap_mask) | (swap & swap_mask),
            Operation::Add { addend, boundaries } => {
                (old & !boundaries).wrapping_add(addend & !boundaries) ^ ((old ^ addend) & boundaries)
            }
        };
        if self.width == 4 { (new as u32).bytes().into() } else { new.bytes().into() }
    }

    /// Turns the old value into the reply. Only 8 bytes in a buffer keep the host's order.
    pub fn order_reply(self, old: &mut [u8], in_cqe: bool) {
        if cfg!(target_endian = "little") && (in_cqe || self.width == 4) {
            old.reverse();
        }
    }
}
