//! `collscope bench`.

mod args;
mod case;
mod table;
mod timing;

use anyhow::{Result, ensure};
use collscope_algos::{Backend, Comm, OpKind};
use collscope_model::text;
use serde::Serialize;

use crate::launch::{self, Plan};
use crate::output::{self, Exit};
pub use args::Args;
use case::{Case, Spec};
use collscope_replay::memory::{self, Buffers, Memory};
use table::{Figures, Row};
use timing::Timer;

#[derive(Serialize)]
struct Json<'a> {
    backend: &'static str,
    ranks: u32,
    buffers: Buffers,
    rewrite_input: bool,
    rows: &'a [Row],
}

pub fn run(args: Args) -> Result<Exit> {
    let sizes = args.sizes()?;
    let spec = Spec {
        kind: args.op,
        dtype: args.dtype,
        reduction: args.redop,
        root: args.root,
        algo: args.algo()?,
        rewrite_input: args.rewrite_input,
    };
    let on_gpu = matches!(args.backend, Backend::Cuda | Backend::Nccl);
    ensure!(
        !(on_gpu && args.rewrite_input),
        "--rewrite-input is for the CPU's caches, not a GPU's"
    );
    let mut plan = Plan::new(args.backend, args.ranks, 2)?;
    ensure!(args.root < plan.size(), "-r {}: the ranks are 0 to {}", args.root, plan.size() - 1);
    if !on_gpu {
        let local = plan.launcher().map_or(plan.size(), |l| l.local_size.unwrap_or(1));
        check_memory(sizes[sizes.len() - 1], local)?;
    }
    plan.config.dir = args.out.clone().or(plan.config.dir);
    plan.bind = !on_gpu;
    launch::run(&plan, |rank| sweep(&rank.comm, &args, spec, &sizes))
}

/// Refuses what the kernel would grant, and then kill some process for.
fn check_memory(largest: u64, ranks: u32) -> Result<()> {
    let needed = largest.saturating_mul(2 * u64::from(ranks));
    let available = memory::available().unwrap_or(u64::MAX);
    let [largest, shown_needed, shown_available] = [largest, needed, available].map(text::bytes);
    ensure!(
        needed <= available,
        "{ranks} ranks at {largest} need {shown_needed}, but {shown_available} of memory is available"
    );
    Ok(())
}

fn sweep(comm: &Comm, args: &Args, spec: Spec, sizes: &[u64]) -> Result<Exit> {
    let (Spec { kind, dtype, .. }, ranks) = (spec, comm.size());
    let buffers = args.buffers.unwrap_or_else(|| Buffers::usual(comm));
    let len = sizes[sizes.len() - 1] as usize / dtype.size();
    let mut input = Memory::new(comm, buffers, dtype, len)?;
    let mut output = Memory::new(comm, buffers, dtype, len)?;
    let mut timer = Timer::new(comm)?;
    let print =
        |text: &str| if comm.rank() == 0 && !args.json { output::print(text) } else { Ok(()) };

    let mut rows: Vec<Row> = Vec::new();
    for &size in sizes {
        let count = spec.count(size, ranks);
        let bytes = kind.bytes(count as u64, dtype, ranks);
        let calls = args.iters.unwrap_or(((4 << 20) / bytes.max(1) + 1).min(200));
        let mut measure = |input| {
            let mut case = Case::new(comm, spec, count, input, &mut output);
            let measured = timer.measure(&mut case, calls, args.warmup.unwrap_or(calls))?;
            anyhow::Ok(Figures::new(measured, bytes, kind.bus_factor(ranks)))
        };
        let mut figures = measure(Some(&mut input))?;
        let in_place =
            (spec.has_in_place() && !args.no_in_place).then(|| measure(None)).transpose()?;
        figures.wrong += in_place.map_or(0, |figures| figures.wrong);
        let row = Row {
            op: args::op_name(kind),
            algo: spec.algo.unwrap_or_else(|| comm.default_algo(kind, count, dtype)).name(),
            bytes,
            count,
            dtype: dtype.name(),
            reduction: kind.reduces().then_some(spec.reduction.name()),
            root: kind.has_root().then_some(spec.root),
            figures,
            in_place,
        };
        // Only now is it certain that the backend has the op.
        if rows.is_empty() {
            print(&(title(comm, kind, buffers) + &table::header()))?;
        }
        print(&row.line())?;
        rows.push(row);
    }
    print(&table::footer(&rows))?;
    if comm.rank() != 0 {
        // A launcher that saw this rank fail might end rank 0 before it has printed.
        return Ok(Exit::Done);
    }
    if args.json {
        let (backend, rewrite_input) = (comm.backend().name(), spec.rewrite_input);
        output::print_json(&Json { backend, ranks, buffers, rewrite_input, rows: &rows })?;
    }
    Ok(if rows.iter().all(|row| row.figures.wrong == 0) { Exit::Done } else { Exit::Fault })
}

fn title(comm: &Comm, kind: OpKind, buffers: Buffers) -> String {
    let (op, ranks, backend) = (args::op_name(kind), comm.size(), comm.backend());
    let buffers = if buffers == Buffers::Shared { "shared" } else { "private" };
    let config = comm.profiler().config();
    let weight = format!("on at weight {}", config.weight_for("nccl"));
    let profiler = if config.enable { &weight } else { "off" };
    format!("# {op} on {backend}, {ranks} ranks, {buffers} buffers, profiler {profiler}\n#\n")
}
