//! Inputs, and what plain arithmetic makes of them.

use collscope_algos::{DType, ReduceOp};
use half::{bf16, f16};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

/// Values repeat after this many, which keeps large cases quick. It is prime, so no slice, chunk
/// or lane that is misplaced can land on equal values.
const PERIOD: usize = 251;

fn repeated(period: Vec<u8>, count: usize, dtype: DType) -> Vec<u8> {
    let mut bytes = period.repeat(count.div_ceil(PERIOD));
    bytes.truncate(count * dtype.size());
    bytes
}

/// Every type and reduction gives an exact result on these, in whatever order it adds.
fn values(seed: u64, rank: u32, dtype: DType, reduction: ReduceOp) -> Vec<i64> {
    let mut rng = StdRng::seed_from_u64(seed << 8 | u64::from(rank));
    let most = match (reduction, dtype) {
        (ReduceOp::Prod, _) => 2,
        (_, DType::I8 | DType::U8) => 15,
        // Sums of these need more bits than the types have, so they must be accumulated in f32.
        (_, DType::BF16) => 255,
        (_, DType::F16) => 2047,
        (_, DType::I64 | DType::U64 | DType::F64) => 1 << 45,
        _ => 1 << 20,
    };
    let unsigned = matches!(dtype, DType::U8 | DType::U32 | DType::U64);
    let value = |_| rng.random_range(if unsigned { 0 } else { -most }..=most);
    // Products get no zeros, whose sign integers would not predict.
    (0..PERIOD).map(value).map(|value| if value == 0 { 1 } else { value }).collect()
}

fn encode(value: i64, divisor: i64, dtype: DType, bytes: &mut Vec<u8>) {
    let single = value as f32 / divisor as f32;
    match dtype {
        DType::F16 => bytes.extend(f16::from_f32(single).to_le_bytes()),
        DType::BF16 => bytes.extend(bf16::from_f32(single).to_le_bytes()),
        DType::F32 => bytes.extend(single.to_le_bytes()),
        DType::F64 => bytes.extend((value as f64 / divisor as f64).to_le_bytes()),
        _ => bytes.extend(&(value / divisor).to_le_bytes()[..dtype.size()]),
    }
}

/// A rank's input.
pub fn input(seed: u64, rank: u32, count: usize, dtype: DType, reduction: ReduceOp) -> Vec<u8> {
    let mut bytes = Vec::new();
    for value in values(seed, rank, dtype, reduction) {
        encode(value, 1, dtype, &mut bytes);
    }
    repeated(bytes, count, dtype)
}

/// The reduction of every rank's input.
pub fn reduced(seed: u64, ranks: u32, count: usize, dtype: DType, reduction: ReduceOp) -> Vec<u8> {
    let of_rank = |rank| values(seed, rank, dtype, reduction);
    let mut totals: Vec<i64> = of_rank(0);
    for rank in 1..ranks {
        for (total, value) in totals.iter_mut().zip(of_rank(rank)) {
            *total = match reduction {
                ReduceOp::Prod => *total * value,
                ReduceOp::Max => value.max(*total),
                ReduceOp::Min => value.min(*total),
                _ => *total + value,
            };
        }
    }
    let divisor = if reduction == ReduceOp::Avg { ranks.into() } else { 1 };
    let mut bytes = Vec::new();
    totals.into_iter().for_each(|total| encode(total, divisor, dtype, &mut bytes));
    repeated(bytes, count, dtype)
}
