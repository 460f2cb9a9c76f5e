//! What each collective should give, worked out plainly on bytes.

use collscope_algos::{BF16, DType, F16, OpKind, ReduceOp};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

pub const DTYPES: [DType; 11] = {
    use DType::*;
    [I8, U8, I16, I32, U32, I64, U64, F16, BF16, F32, F64]
};

fn is_float(dtype: DType) -> bool {
    matches!(dtype, DType::F16 | DType::BF16 | DType::F32 | DType::F64)
}

/// Any integers, but floats whose sums and products over 8 ranks are exact in any order.
pub fn data(seed: u64, count: usize, dtype: DType) -> Vec<u8> {
    // A prime period, which no chunk size divides, keeps large cases quick in a debug build.
    const PERIOD: usize = 251;
    let mut rng = StdRng::seed_from_u64(seed);
    let mut period = Vec::new();
    for _ in 0..PERIOD.min(count) {
        let bits = rng.next_u64();
        let value = [-4.0, -2.0, -1.0, -0.5, 0.5, 1.0, 2.0, 1.0][bits as usize % 8];
        let bits = if is_float(dtype) { from_float(value, dtype) } else { bits };
        period.extend(&bits.to_le_bytes()[..dtype.size()]);
    }
    let mut bytes = period.repeat(count.div_ceil(PERIOD));
    bytes.truncate(count * dtype.size());
    bytes
}

fn from_float(value: f64, dtype: DType) -> u64 {
    match dtype {
        DType::F16 => F16::from_f32(value as f32).to_bits().into(),
        DType::BF16 => BF16::from_f32(value as f32).to_bits().into(),
        DType::F32 => (value as f32).to_bits().into(),
        _ => value.to_bits(),
    }
}

fn to_float(bits: u64, dtype: DType) -> f64 {
    match dtype {
        DType::F16 => F16::from_bits(bits as u16).to_f32().into(),
        DType::BF16 => BF16::from_bits(bits as u16).to_f32().into(),
        DType::F32 => f32::from_bits(bits as u32).into(),
        _ => f64::from_bits(bits),
    }
}

fn reduce_element(values: &[u64], dtype: DType, op: ReduceOp) -> u64 {
    if is_float(dtype) {
        let floats = values.iter().map(|&bits| to_float(bits, dtype));
        let result = match op {
            ReduceOp::Sum => floats.sum(),
            ReduceOp::Prod => floats.product(),
            ReduceOp::Max => floats.fold(f64::MIN, f64::max),
            ReduceOp::Min => floats.fold(f64::MAX, f64::min),
            _ => floats.sum::<f64>() / values.len() as f64,
        };
        return from_float(result, dtype);
    }
    let spare = 128 - 8 * dtype.size();
    let wrap = |value: i128| match dtype {
        DType::U8 | DType::U32 | DType::U64 => ((value as u128) << spare >> spare) as i128,
        _ => value << spare >> spare,
    };
    let integers = values.iter().map(|&bits| wrap(bits.into()));
    (match op {
        ReduceOp::Sum => integers.sum(),
        ReduceOp::Prod => integers.fold(1, i128::wrapping_mul),
        ReduceOp::Max => integers.max().unwrap(),
        ReduceOp::Min => integers.min().unwrap(),
        _ => wrap(integers.sum()) / values.len() as i128,
    }) as u64
}

/// The inputs must come from [`data`], whose period this relies on.
fn reduce(inputs: &[Vec<u8>], dtype: DType, op: ReduceOp) -> Vec<u8> {
    let (size, len) = (dtype.size(), inputs[0].len());
    let mut period = Vec::new();
    for at in (0..len.min(251 * size)).step_by(size) {
        let bits =
            |input: &Vec<u8>| input[at..at + size].iter().rfold(0, |n, &b| n << 8 | u64::from(b));
        let values: Vec<u64> = inputs.iter().map(bits).collect();
        period.extend(&reduce_element(&values, dtype, op).to_le_bytes()[..size]);
    }
    let mut bytes = period.repeat(len.div_ceil(period.len().max(1)));
    bytes.truncate(len);
    bytes
}

/// Each rank's output. `None` for a rank that gets nothing.
pub fn outputs(
    kind: OpKind,
    inputs: &[Vec<u8>],
    dtype: DType,
    op: ReduceOp,
    root: usize,
) -> Vec<Option<Vec<u8>>> {
    let size = inputs.len();
    let reduced = if kind.reduces() { reduce(inputs, dtype, op) } else { Vec::new() };
    let part =
        |all: &[u8], rank: usize| all[rank * all.len() / size..][..all.len() / size].to_vec();
    let output = |rank: usize| match kind {
        OpKind::Reduce | OpKind::Gather if rank != root => None,
        OpKind::AllReduce | OpKind::Reduce => Some(reduced.clone()),
        OpKind::AllGather | OpKind::Gather => Some(inputs.concat()),
        OpKind::ReduceScatter => Some(part(&reduced, rank)),
        OpKind::Broadcast => Some(inputs[root].clone()),
        OpKind::Scatter => Some(part(&inputs[root], rank)),
        OpKind::AllToAll => {
            Some(inputs.iter().map(|all| part(all, rank)).collect::<Vec<_>>().concat())
        }
        _ => unreachable!("{kind}"),
    };
    (0..size).map(output).collect()
}
