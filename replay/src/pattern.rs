//! Inputs whose results are exact in every element type, and the check of those results.

use collscope_algos::{BF16, DType, F16, ReduceOp};

/// Elements after which a pattern repeats. A prime, so that data in the wrong place shows.
pub const PERIOD: usize = 251;
/// Bytes that hold whole periods of any type, and are worth a call of `memcmp`.
const BLOCK: usize = PERIOD * 8;
const LINE: usize = 64;

/// The element types that patterns come in.
pub const DTYPES: [DType; 10] = {
    use DType::*;
    [I8, U8, I32, U32, I64, U64, F16, BF16, F32, F64]
};

/// An endless run of elements.
pub struct Pattern {
    dtype: DType,
    /// Two blocks, so that a whole one follows every start.
    bytes: Vec<u8>,
    /// The first bytes of each cache line, until they repeat.
    line_starts: Vec<[u8; 8]>,
    /// Backends round an average in different ways.
    inexact: bool,
}

impl Pattern {
    /// What `rank` of `ranks` puts in. Ops that do not reduce take `None`.
    pub fn input(dtype: DType, reduction: Option<ReduceOp>, rank: u32, ranks: u32) -> Self {
        Self::new(dtype, |index| value(dtype, reduction, rank, ranks, index))
    }

    /// The reduction of all ranks' inputs.
    pub fn reduced(dtype: DType, reduction: ReduceOp, ranks: u32) -> Self {
        Self::reduced_over(dtype, reduction, &Vec::from_iter(0..ranks), ranks)
    }

    /// The reduction of the inputs of some of the ranks.
    pub fn reduced_over(dtype: DType, reduction: ReduceOp, members: &[u32], ranks: u32) -> Self {
        let result = |index| {
            let values =
                members.iter().map(|&rank| value(dtype, Some(reduction), rank, ranks, index));
            match reduction {
                ReduceOp::Prod => values.product(),
                ReduceOp::Max => values.fold(f64::MIN, f64::max),
                ReduceOp::Min => values.fold(f64::MAX, f64::min),
                ReduceOp::Avg => values.sum::<f64>() / members.len() as f64,
                _ => values.sum(),
            }
        };
        Self { inexact: reduction == ReduceOp::Avg, ..Self::new(dtype, result) }
    }

    fn new(dtype: DType, value: impl Fn(usize) -> f64) -> Self {
        let period: Vec<u8> = (0..PERIOD).flat_map(|index| encode(dtype, value(index))).collect();
        let bytes = period.repeat(2 * BLOCK / period.len());
        let line_start = |line| bytes.as_chunks().0[line * LINE / 8 % PERIOD];
        Self { dtype, line_starts: (0..PERIOD).map(line_start).collect(), bytes, inexact: false }
    }

    fn block(&self, first: usize) -> &[u8] {
        &self.bytes[first % PERIOD * self.dtype.size()..][..BLOCK]
    }

    /// Writes the pattern, from its first element on.
    pub fn fill(&self, bytes: &mut [u8]) {
        for chunk in bytes.chunks_mut(BLOCK) {
            chunk.copy_from_slice(&self.bytes[..chunk.len()]);
        }
    }

    /// Writes the start of every 64 bytes again, as a program that computes its inputs would.
    #[inline]
    pub fn rewrite(&self, bytes: &mut [u8]) {
        let (lines, rest) = bytes.as_chunks_mut::<LINE>();
        for period in lines.chunks_mut(PERIOD) {
            for (line, start) in period.iter_mut().zip(&self.line_starts) {
                line[..8].copy_from_slice(start);
            }
        }
        if !rest.is_empty() {
            let start = &self.line_starts[lines.len() % PERIOD];
            match rest.first_chunk_mut() {
                Some(first) => *first = *start,
                None => rest.copy_from_slice(&start[..rest.len()]),
            }
        }
    }

    /// How many elements differ from the pattern, taken from element `first` on.
    pub fn wrong(&self, bytes: &[u8], first: usize) -> u64 {
        let (block, size) = (self.block(first), self.dtype.size());
        let differing = bytes.chunks(BLOCK).filter(|chunk| **chunk != block[..chunk.len()]);
        let pairs = differing.flat_map(|chunk| chunk.chunks(size).zip(block.chunks(size)));
        pairs.filter(|(found, expected)| !self.agrees(found, expected)).count() as u64
    }

    /// Within one unit in the last place, if inexact. Averages here are never negative.
    fn agrees(&self, found: &[u8], expected: &[u8]) -> bool {
        let bits = |bytes: &[u8]| bytes.iter().rfold(0, |bits, &byte| bits << 8 | u64::from(byte));
        let float = matches!(self.dtype, DType::F16 | DType::BF16 | DType::F32 | DType::F64);
        bits(found).abs_diff(bits(expected)) <= u64::from(self.inexact && float)
    }
}

/// A whole number, small enough that every partial result is exact in any order.
fn value(dtype: DType, reduction: Option<ReduceOp>, rank: u32, ranks: u32, index: usize) -> f64 {
    let seed = (u64::from(rank) << 8 | index as u64).wrapping_add(1);
    let mixed = seed.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let random = ((mixed ^ mixed >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 40) as u32;
    // Narrow types stay under 128 because the ranks take turns, six to an element.
    let has_turn = (rank as usize + index).is_multiple_of(ranks.div_ceil(6) as usize);
    f64::from(match reduction {
        Some(ReduceOp::Prod) => 1 + u32::from(has_turn) * (random % 2),
        Some(ReduceOp::Sum | ReduceOp::Avg) => {
            u32::from(has_turn || dtype.size() >= 4) * (1 + random % 16)
        }
        _ => 1 + random % 120,
    })
}

fn encode(dtype: DType, value: f64) -> Vec<u8> {
    let bits = match dtype {
        DType::F16 => F16::from_f32(value as f32).to_bits().into(),
        DType::BF16 => BF16::from_f32(value as f32).to_bits().into(),
        DType::F32 => (value as f32).to_bits().into(),
        DType::F64 => value.to_bits(),
        _ => value as u64,
    };
    bits.to_le_bytes()[..dtype.size()].to_vec()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_changed_element_is_one_wrong() {
        for dtype in DTYPES {
            let pattern = Pattern::reduced(dtype, ReduceOp::Sum, 5);
            let mut bytes = vec![0; 3_001 * dtype.size()];
            assert_eq!(pattern.wrong(&bytes, 0), 3_001);
            pattern.fill(&mut bytes);
            assert_eq!(pattern.wrong(&bytes[700 * dtype.size()..], 700), 0);
            assert!(pattern.wrong(&bytes, 64) > 2_000, "a shift must show");
            bytes[3_000 * dtype.size()] ^= 1;
            assert_eq!(pattern.wrong(&bytes, 0), 1);
        }
    }

    #[test]
    fn rewriting_touches_every_line_and_changes_no_value() {
        let pattern = Pattern::input(DType::U8, None, 1, 2);
        for len in [1, 4, 8, 64, 67, 40_003] {
            let mut bytes = vec![0; len];
            pattern.rewrite(&mut bytes);
            assert!(bytes.chunks(64).all(|line| line[0] != 0));
            pattern.fill(&mut bytes);
            pattern.rewrite(&mut bytes);
            assert_eq!(pattern.wrong(&bytes, 0), 0);
        }
    }

    #[test]
    fn results_fit_a_signed_byte_for_any_number_of_ranks() {
        for ranks in [1, 6, 7, 64, 100] {
            for &reduction in ReduceOp::ALL {
                assert!(
                    Pattern::reduced(DType::U8, reduction, ranks).bytes.iter().all(|&b| b < 128)
                );
            }
        }
    }
}
