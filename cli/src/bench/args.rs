//! The command line, after nccl-tests'.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use collscope_algos::{Algo, Backend, DType, OpKind, ReduceOp};
use collscope_config::{parse_allgather_algo, parse_size};

use collscope_replay::memory::Buffers;
use collscope_replay::pattern::DTYPES;

const EXAMPLES: &str = "\
Examples:
  collscope bench                                     allreduce on 2 ranks, 8 B to 64 MiB
  collscope bench --op allgather --algo bruck --ranks 4 -b 1K -e 1M -f 4
  collscope bench --buffers shared --rewrite-input --json
  mpirun -np 2 collscope bench --backend mpi

A size is that of the larger buffer. A time is the median, over 11 batches, of the slowest rank's
mean. The profiler is on, as the settings have it. Exits with 1 if a result was wrong.";

const OPS: [OpKind; 10] = {
    use OpKind::*;
    [
        AllReduce,
        AllGather,
        ReduceScatter,
        Broadcast,
        Reduce,
        Gather,
        Scatter,
        AllToAll,
        Barrier,
        Send,
    ]
};
const MOST_SIZES: usize = 10_000;

/// Time a collective over a range of sizes, as nccl-tests does.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// allreduce, allgather, reduce_scatter, broadcast, reduce, gather, scatter, alltoall, barrier
    /// or sendrecv.
    #[arg(long, default_value = "allreduce", value_parser = op)]
    pub op: OpKind,
    /// How many ranks [default: 2, or the launcher's].
    #[arg(long)]
    pub ranks: Option<u32>,
    /// The smallest size [default: 8].
    #[arg(short = 'b', long, value_name = "SIZE", value_parser = parse_size)]
    minbytes: Option<u64>,
    /// The largest size [default: 64M].
    #[arg(short = 'e', long, value_name = "SIZE", value_parser = parse_size)]
    maxbytes: Option<u64>,
    /// Each size is this many times the last.
    #[arg(short = 'f', long, value_name = "FACTOR", default_value_t = 2)]
    stepfactor: u64,
    /// Each size is this much more than the last, instead.
    #[arg(short = 'i', long, value_name = "SIZE", value_parser = parse_size)]
    stepbytes: Option<u64>,
    /// Calls in each batch [default: what moves 4 MiB, at most 200].
    #[arg(short = 'n', long, value_parser = clap::value_parser!(u64).range(1..))]
    pub iters: Option<u64>,
    /// Calls before the first batch of each size [default: one batch].
    #[arg(short = 'w', long = "warmup", alias = "warmup_iters")]
    pub warmup: Option<u64>,
    /// direct, ring, recursive_doubling or bruck [default: the settings', else by size].
    #[arg(long, value_name = "NAME")]
    algo: Option<String>,
    /// i8, u8, i32, u32, i64, u64, f16, bf16, f32 or f64; or nccl-tests' name for one.
    #[arg(short = 'd', long, alias = "datatype", default_value = "f32", value_parser = dtype)]
    pub dtype: DType,
    /// sum, prod, min, max or avg.
    #[arg(short = 'o', long, default_value = "sum")]
    pub redop: ReduceOp,
    /// The root of a broadcast, reduce, gather or scatter.
    #[arg(short = 'r', long, default_value_t = 0)]
    pub root: u32,
    /// host, cuda, nccl or mpi.
    #[arg(long, default_value = "host")]
    pub backend: Backend,
    /// Where the buffers come from [default: private on host, else shared].
    #[arg(long, ignore_case = true)]
    pub buffers: Option<Buffers>,
    /// Dirty every cache line of the input before each call, inside the timed region.
    #[arg(long)]
    pub rewrite_input: bool,
    /// Leave out the in-place measurement.
    #[arg(long)]
    pub no_in_place: bool,
    /// Keep the profiler's records in this folder.
    #[arg(long, value_name = "DIR")]
    pub out: Option<PathBuf>,
    /// Print one JSON object.
    #[arg(long)]
    pub json: bool,
}

impl Args {
    /// The sizes asked for, in rising order.
    pub fn sizes(&self) -> Result<Vec<u64>> {
        if self.op == OpKind::Barrier {
            return Ok(vec![0]);
        }
        let first = self.minbytes.unwrap_or(self.maxbytes.map_or(8, |last| last.min(8)));
        let last = self.maxbytes.unwrap_or(first.max(64 << 20));
        ensure!(first <= last, "-b {first} is above -e {last}");
        ensure!(last <= 1 << 46, "a size of {last} bytes fits no machine");
        let next = |&size: &u64| match self.stepbytes {
            _ if size == last => None,
            Some(step) => size.checked_add(step),
            None if size == 0 => Some(self.dtype.size() as u64),
            None => size.checked_mul(self.stepfactor),
        };
        let rises = self.stepbytes.map_or(self.stepfactor > 1, |step| step > 0);
        ensure!(rises || first == last, "sizes must rise: expected -f of 2 or more, or -i above 0");
        let sizes = std::iter::successors(Some(first), next).take_while(|&size| size <= last);
        let sizes: Vec<u64> = sizes.take(MOST_SIZES + 1).collect();
        ensure!(sizes.len() <= MOST_SIZES, "that is over {MOST_SIZES} sizes: take a larger -i");
        Ok(sizes)
    }

    /// The algorithm, by our name or CTRAN's. `None` leaves the choice open.
    pub fn algo(&self) -> Result<Option<Algo>> {
        let Some(text) = &self.algo else { return Ok(None) };
        let name = parse_allgather_algo(text).unwrap_or_else(|_| Some(text.clone()));
        Ok(name.map(|name| name.parse()).transpose()?)
    }
}

pub fn op_name(kind: OpKind) -> &'static str {
    if kind == OpKind::Send { "sendrecv" } else { kind.name() }
}

fn op(text: &str) -> Result<OpKind, String> {
    let letters = |name: &str| name.trim().replace(['_', '-'], "").to_ascii_lowercase();
    let found = OPS.into_iter().find(|&kind| letters(op_name(kind)) == letters(text));
    found.ok_or_else(|| format!("expected one of {}", OPS.map(op_name).join(", ")))
}

fn dtype(text: &str) -> Result<DType, String> {
    let name = match text.trim().to_ascii_lowercase().as_str() {
        "half" => "f16".to_owned(),
        "float" => "f32".to_owned(),
        "double" => "f64".to_owned(),
        other => other.replace("uint", "u").replace("int", "i").replace("float", "f"),
    };
    let found = DTYPES.into_iter().find(|dtype| dtype.name() == name);
    found.ok_or_else(|| format!("expected one of {}", DTYPES.map(DType::name).join(", ")))
}
