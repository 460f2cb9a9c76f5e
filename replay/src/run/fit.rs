//! Fits a program to what the backend has. All ranks of an op decide alike, without talking.

use collscope_algos::{Algo, Comm, DType, OpKind};

use crate::deviations::Deviations;
use crate::pattern::DTYPES;
use crate::program::{Action, Program, Shape};

/// Gives calls of an element type that the backend lacks another, and takes out those that it
/// cannot make at all. Returns for each action whether it stays.
pub fn fit(program: &mut Program, world: &Comm, deviations: &mut Deviations) -> Vec<bool> {
    let mut uses = vec![0; program.actions.len()];
    program.steps.iter().for_each(|step| uses[step.0 as usize] += 1);
    let fit_one = |(action, uses): (&mut Action, u64)| {
        let Action::Call(shape) = action else { return true };
        let (kind, dtype, backend) = (shape.kind, shape.dtype, world.backend());
        let Some(usable) = usable_type(shape, world) else {
            let what = if world.algos(kind).is_empty() { "op" } else { "reduction" };
            deviations.skip(
                0,
                kind.name(),
                &format!("the {backend} backend lacks this {what}"),
                uses,
            );
            return false;
        };
        if usable != dtype {
            deviations.note(format!("{kind} of {dtype} ran as {usable}, with the same bytes"));
            retype(shape, usable);
        }
        true
    };
    program.actions.iter_mut().zip(uses).map(fit_one).collect()
}

/// A reduction also needs a type that has a pattern, or its result could not be verified.
fn usable_type(shape: &Shape, world: &Comm) -> Option<DType> {
    let alike = match shape.dtype {
        DType::C64 => DType::F32,
        DType::C128 => DType::F64,
        DType::I16 => DType::F16,
        _ => DType::U8,
    };
    [shape.dtype, alike, DType::U8].into_iter().find(|&dtype| {
        world.supports(shape.kind, dtype, shape.reduction)
            && (!shape.kind.reduces() || DTYPES.contains(&dtype))
    })
}

fn retype(shape: &mut Shape, dtype: DType) {
    let factor = (shape.dtype.size() / dtype.size()) as u64;
    let parts = shape.parts.iter_mut().flat_map(|p| [&mut p.send, &mut p.recv, &mut p.from]);
    parts
        .flatten()
        .chain([&mut shape.count])
        .for_each(|count| *count = count.saturating_mul(factor));
    shape.dtype = dtype;
}

/// The first that the backend has for the op of: `--algo`, the settings', the recorded one.
pub fn algo(shape: &Shape, comm: &Comm, asked: Option<Algo>) -> Algo {
    let config = comm.profiler().config();
    let setting = match shape.kind {
        OpKind::AllReduce => config.allreduce_algo.as_deref(),
        OpKind::AllGather => config.allgather_algo.as_deref(),
        _ => None,
    };
    // NCCL's own `Ring` is not ours, and a source's names are taken only as we write them.
    let named = |name: &str| Algo::ALL.iter().copied().find(|algo| algo.name() == name);
    let preferred = [asked, setting.and_then(named), shape.algo.as_deref().and_then(named)];
    let mut had =
        preferred.into_iter().flatten().filter(|algo| comm.algos(shape.kind).contains(algo));
    had.next().unwrap_or_else(|| comm.default_algo(shape.kind, shape.count as usize, shape.dtype))
}
