//! PyTorch's names for ops and dtypes, and what its tensor sizes mean as a count.

use std::sync::Arc;

use collscope_model::job::{Call, PeerCounts};
use collscope_model::{DType, OpKind};

/// A parsed `profiling_name`, such as `nccl:all_reduce` or `gloo:recv 2<-1`.
pub struct Name<'a> {
    pub library: Option<&'a str>,
    pub op: &'a str,
    /// For a send or receive, this rank's place in the group.
    pub own_rank: Option<u32>,
    pub peer: Option<u32>,
}

impl<'a> Name<'a> {
    pub fn parse(text: &'a str) -> Self {
        let (library, rest) = text.split_once(':').map_or((None, text), |(l, r)| (Some(l), r));
        let (op, route) = rest.trim_start_matches(':').split_once(' ').unwrap_or((rest, ""));
        let ends = route.split_once("->").or_else(|| route.split_once("<-"));
        let (own, peer) = ends.unwrap_or_default();
        Self { library, op, own_rank: own.trim().parse().ok(), peer: peer.trim().parse().ok() }
    }
}

/// The kind of an op, by its name in a dump or in a watchdog line.
pub fn kind(op: &str) -> OpKind {
    let letters = op.bytes().filter(u8::is_ascii_alphanumeric);
    let letters: String = letters.map(|c| char::from(c.to_ascii_lowercase())).collect();
    // The first match holds: `all_reduce_barrier` is a barrier.
    const STEMS: [(&str, OpKind); 11] = [
        ("barrier", OpKind::Barrier),
        ("allreduce", OpKind::AllReduce),
        ("allgather", OpKind::AllGather),
        ("reducescatter", OpKind::ReduceScatter),
        ("alltoall", OpKind::AllToAllV),
        ("broadcast", OpKind::Broadcast),
        ("reduce", OpKind::Reduce),
        ("gather", OpKind::Gather),
        ("scatter", OpKind::Scatter),
        ("send", OpKind::Send),
        ("recv", OpKind::Recv),
    ];
    STEMS.iter().find(|(stem, _)| letters.contains(stem)).map_or(OpKind::Other, |found| found.1)
}

/// A `ScalarType`'s name.
pub fn dtype(name: &[u8]) -> Option<DType> {
    Some(match name {
        b"Float" => DType::F32,
        b"BFloat16" => DType::BF16,
        b"Half" => DType::F16,
        b"Double" => DType::F64,
        b"Byte" => DType::U8,
        b"Char" => DType::I8,
        b"Short" => DType::I16,
        b"Int" => DType::I32,
        b"Long" => DType::I64,
        b"UInt32" => DType::U32,
        b"UInt64" => DType::U64,
        b"Bool" => DType::Bool,
        b"ComplexFloat" => DType::C64,
        b"ComplexDouble" => DType::C128,
        b"Float8_e4m3fn" | b"Float8_e4m3fnuz" => DType::F8E4M3,
        b"Float8_e5m2" | b"Float8_e5m2fnuz" => DType::F8E5M2,
        _ => return None,
    })
}

/// A call, from the elements of each of its input and output tensors.
pub fn call(op: &str, inputs: &[u64], outputs: &[u64]) -> Call {
    let mut call = Call::new(kind(op));
    let total = |sizes: &[u64]| sizes.iter().copied().reduce(u64::saturating_add);
    // With one tensor on this side and uneven ones on the other, the ranks' counts differ legally.
    let share = |own: &[u64], all: &[u64]| {
        let uneven = own.len() == 1 && all.iter().any(|&size| size != all[0]);
        total(own).filter(|_| !uneven)
    };
    call.count = match call.kind {
        OpKind::Barrier => Some(0),
        OpKind::AllGather => share(inputs, outputs),
        OpKind::ReduceScatter => share(outputs, inputs),
        OpKind::Gather | OpKind::AllToAllV => total(inputs),
        OpKind::Scatter => total(outputs),
        OpKind::Recv => total(outputs).or(total(inputs)),
        // A sparse tensor's size says nothing of what is sent.
        _ if op.contains("sparse") => None,
        // These give their size twice, so a corrupt one shows.
        OpKind::AllReduce | OpKind::Broadcast
            if total(inputs).zip(total(outputs)).is_some_and(|(a, b)| a != b && a.min(b) > 0) =>
        {
            None
        }
        _ => total(inputs).or(total(outputs)),
    };
    if call.count.is_none() && matches!(call.kind, OpKind::AllGather | OpKind::ReduceScatter) {
        call.recv_count = total(outputs);
    }
    if call.kind == OpKind::AllToAllV {
        call.recv_count = total(outputs);
        if inputs.len() > 1 && inputs.len() == outputs.len() {
            let counts = PeerCounts { send: inputs.to_vec(), recv: outputs.to_vec() };
            call.peer_counts = Some(Box::new(counts));
        }
    }
    if call.kind == OpKind::Other {
        call.name = Some(Arc::from(op));
    }
    call
}
