//! The ops in one rank's events.
//!
//! NCCL's are its kernels, which carry the call's arguments or refer to the event that has them.
//! gloo's are events on its threads, which name neither their group nor their peer.

use std::collections::VecDeque;

use collscope_model::job::Call;
use collscope_model::{DType, OpKind};
use rustc_hash::FxHashMap;
use serde_json::Value;

use super::parse::{Event, Role, Trace};
use crate::import::torch::call::{call, dtype, kind};

/// An op as the trace gives it. Times are nanoseconds after its base time.
pub struct Traced<'t> {
    pub library: &'t str,
    /// The name of its process group.
    pub group: Option<String>,
    /// Its peer, if it has one, is a rank of the group.
    pub call: Call,
    /// Its peer as a global rank.
    pub global_peer: Option<u32>,
    /// Ops that one kernel ran share this, unless it is 0.
    pub batch: u32,
    pub issued: u64,
    pub started: u64,
    pub ended: u64,
}

/// In the order issued.
pub fn ops(trace: &Trace) -> Vec<Traced<'_>> {
    let mut ops = on_the_host(trace);
    ops.extend(on_the_gpu(trace));
    ops.sort_by_key(|op| op.issued);
    ops
}

fn with_role(trace: &Trace, role: Role) -> impl Iterator<Item = &Event> {
    trace.events.iter().filter(move |event| event.role == role)
}

/// The elements of the first tensor, or list of tensors, that an event was given.
fn elements(event: &Event) -> Option<u64> {
    fn of(dims: &[Value]) -> Option<u64> {
        match dims.first() {
            Some(Value::Array(_)) => {
                dims.iter().try_fold(0u64, |sum, one| sum.checked_add(of(one.as_array()?)?))
            }
            _ => dims.iter().try_fold(1u64, |all, dim| all.checked_mul(dim.as_u64()?)),
        }
    }
    of(event.args["Input Dims"][0].as_array()?)
}

/// A type as C++ names it.
fn element_type(name: &str) -> Option<DType> {
    Some(match name {
        "float" => DType::F32,
        "double" => DType::F64,
        "int" => DType::I32,
        "long int" | "long" => DType::I64,
        "short int" => DType::I16,
        "unsigned char" => DType::U8,
        "signed char" => DType::I8,
        "bool" => DType::Bool,
        name => return dtype(name.strip_prefix("c10::")?.as_bytes()),
    })
}

fn on_the_host(trace: &Trace) -> Vec<Traced<'_>> {
    // Two threads run gloo's ops, so only the program's calls give their order.
    let mut calls: FxHashMap<OpKind, VecDeque<&Event>> = FxHashMap::default();
    let mut ops = Vec::new();
    for event in &trace.events {
        if event.role == Role::Call {
            calls.entry(kind(&event.name)).or_default().push_back(event);
        }
        let Some((library, name)) =
            event.name.split_once(':').filter(|_| event.role == Role::HostOp)
        else {
            continue;
        };
        let size = elements(event);
        let mut call = call(name, size.as_slice(), &[]);
        if matches!(call.kind, OpKind::Gather | OpKind::Scatter | OpKind::AllToAllV) {
            call.count = None;
        }
        let element = event.args["Input type"][0].as_str().filter(|_| call.kind != OpKind::Barrier);
        call.dtype = element.and_then(element_type);
        let open = calls.entry(call.kind).or_default();
        let fits = |one: &&Event| elements(one) == size || call.kind == OpKind::AllGather;
        let issued = open.iter().take(8).position(fits).or(Some(0)).and_then(|at| open.remove(at));
        if call.kind.is_p2p() && !name.contains("AnySource") {
            let peer = issued.and_then(|issued| issued.args["Concrete Inputs"][2].as_str());
            call.peer = peer.and_then(|peer| peer.parse().ok());
        }
        let (issued, started, ended) = (issued.unwrap_or(event).start, event.start, event.end);
        ops.push(Traced {
            library,
            group: None,
            call,
            global_peer: None,
            batch: 0,
            issued,
            started,
            ended,
        });
    }
    ops
}

fn collective_name(event: &Event) -> Option<&str> {
    event.args["Collective name"].as_str()
}

fn on_the_gpu(trace: &Trace) -> Vec<Traced<'_>> {
    let external_id = |event: &Event| event.args["External id"].as_u64();
    let arguments = || with_role(trace, Role::Arguments);
    let by_id: FxHashMap<_, _> =
        arguments().filter_map(|one| Some((external_id(one)?, one))).collect();
    let is_transfer = |one: &&Event| collective_name(one).is_some_and(|name| kind(name).is_p2p());
    let mut transfers = arguments().filter(is_transfer).peekable();

    let launched = |kernel: &Event| {
        let launch = kernel.args["correlation"].as_u64().and_then(|id| trace.launches.get(&id));
        let called = || Some(by_id.get(&external_id(kernel)?)?.start);
        launch.copied().or_else(called).unwrap_or(kernel.start)
    };
    let mut kernels: Vec<_> =
        with_role(trace, Role::Kernel).map(|one| (launched(one), one)).collect();
    kernels.sort_by_key(|kernel| kernel.0);
    let mut ops = Vec::new();
    for ((issued, kernel), batch) in kernels.into_iter().zip(1..) {
        // One kernel runs all the sends and receives that were issued since the last.
        let mut described: Vec<&Event> =
            std::iter::from_fn(|| transfers.next_if(|one| one.start <= issued)).collect();
        if described.is_empty() {
            let linked = external_id(kernel).and_then(|id| by_id.get(&id).copied());
            described.push(linked.filter(|_| collective_name(kernel).is_none()).unwrap_or(kernel));
        }
        let batch = if described.len() > 1 { batch } else { 0 };
        ops.extend(described.into_iter().map(|event| {
            let number = |key: &str| event.args[key].as_u64();
            let (inputs, outputs) = (number("In msg nelems"), number("Out msg nelems"));
            let name = collective_name(event).unwrap_or_else(|| kernel_name(&kernel.name));
            let mut call = call(name, inputs.as_slice(), outputs.as_slice());
            call.dtype = event.args["dtype"].as_str().and_then(|name| dtype(name.as_bytes()));
            call.stream = kernel.args["stream"].as_u64();
            let peer = number("Dst Rank").or(number("Src Rank")).filter(|_| call.kind.is_p2p());
            let group = &event.args["Process Group Name"];
            Traced {
                library: "nccl",
                group: group.as_str().map(str::to_owned).or(group.as_u64().map(|n| n.to_string())),
                call,
                global_peer: peer.and_then(|peer| peer.try_into().ok()),
                batch,
                issued,
                started: kernel.start,
                ended: kernel.end,
            }
        }));
    }
    ops
}

/// The op in a kernel's name, such as `ncclDevKernel_AllReduce_Sum_f32_RING_LL(...)`.
fn kernel_name(kernel: &str) -> &str {
    match kernel.split(['_', '(', '<']).nth(1) {
        Some("SendRecv") => "transfers",
        name => name.unwrap_or("kernel"),
    }
}
