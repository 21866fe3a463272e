//! Words each atomic operation as one of mlx5's four opcodes.

use crate::driver::AtomicWork;
use rustmx_transport::AtomicOperation;
use rustmx_verbs_sys::abi::*;

pub struct AtomicSegment {
    pub opcode: u8,
    pub modifier: u8,
    bytes: [u8; 32],
    len: usize,
}

impl AtomicSegment {
    /// `width` is 4 or 8.
    pub fn new(AtomicWork { operation, operand, .. }: AtomicWork, width: usize) -> Self {
        // A masked add has boundaries that no carry crosses. A masked swap has a value to compare, and a mask for each.
        let (opcode, operands): (u8, &[u64]) = match (operation, width) {
            (AtomicOperation::Add, 8) => (MLX5_OPCODE_ATOMIC_FA, &[operand, 0]),
            (AtomicOperation::CompareSwap(expected), 8) => (MLX5_OPCODE_ATOMIC_CS, &[operand, expected]),
            (AtomicOperation::Add, _) => (MLX5_OPCODE_ATOMIC_MASKED_FA, &[operand, 0]),
            (AtomicOperation::Xor, _) => (MLX5_OPCODE_ATOMIC_MASKED_FA, &[operand, !0]),
            (AtomicOperation::CompareSwap(expected), _) => (MLX5_OPCODE_ATOMIC_MASKED_CS, &[operand, expected, !0, !0]),
            (AtomicOperation::Swap, _) => (MLX5_OPCODE_ATOMIC_MASKED_CS, &[operand, 0, !0, 0]),
            (AtomicOperation::Or, _) => (MLX5_OPCODE_ATOMIC_MASKED_CS, &[operand, 0, operand, 0]),
            (AtomicOperation::And, _) => (MLX5_OPCODE_ATOMIC_MASKED_CS, &[operand, 0, !operand, 0]),
        };
        let mut bytes = [0; 32];
        for (place, operand) in bytes.chunks_mut(width).zip(operands) {
            place.copy_from_slice(&operand.to_be_bytes()[8 - width..]);
        }
        let is_masked = opcode >= MLX5_OPCODE_ATOMIC_MASKED_CS;
        let modifier = if is_masked { 8 + u8::from(width == 8) } else { 0 };
        Self { opcode, modifier, bytes, len: (operands.len() * width).max(16) }
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes[..self.len]
    }
}
