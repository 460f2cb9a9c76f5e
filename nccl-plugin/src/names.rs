//! NCCL's names for functions, types and algorithms.

use collscope_profiler::{DType, Label, OpKind};

/// NCCL has 7 algorithms and 3 protocols.
const MAX_ALGOS: usize = 32;

#[inline]
pub(crate) fn kind(func: &[u8]) -> OpKind {
    match func {
        b"AllReduce" => OpKind::AllReduce,
        b"AllGather" => OpKind::AllGather,
        b"ReduceScatter" => OpKind::ReduceScatter,
        b"Broadcast" => OpKind::Broadcast,
        b"Reduce" => OpKind::Reduce,
        b"Send" => OpKind::Send,
        b"Recv" => OpKind::Recv,
        b"AlltoAll" | b"AllToAll" => OpKind::AllToAll,
        b"Gather" => OpKind::Gather,
        b"Scatter" => OpKind::Scatter,
        _ => OpKind::Other,
    }
}

#[inline]
pub(crate) fn dtype(name: &[u8]) -> Option<DType> {
    Some(match name.strip_prefix(b"nccl")? {
        b"Float32" => DType::F32,
        b"Bfloat16" => DType::BF16,
        b"Float16" => DType::F16,
        b"Float64" => DType::F64,
        b"Int8" => DType::I8,
        b"Uint8" => DType::U8,
        b"Int32" => DType::I32,
        b"Uint32" => DType::U32,
        b"Int64" => DType::I64,
        b"Uint64" => DType::U64,
        b"Float8e4m3" => DType::F8E4M3,
        b"Float8e5m2" => DType::F8E5M2,
        _ => return None,
    })
}

/// The labels, such as `ring/ll128`, that one communicator has used.
#[derive(Default)]
pub(crate) struct Algos(Vec<Algo>);

struct Algo {
    algo: Box<[u8]>,
    protocol: Box<[u8]>,
    label: Label,
}

impl Algos {
    #[inline]
    pub fn label(&mut self, algo: &[u8], protocol: &[u8]) -> Option<Label> {
        match self.0.iter().find(|known| *known.algo == *algo && *known.protocol == *protocol) {
            Some(known) => Some(known.label),
            None => self.add(algo, protocol),
        }
    }

    #[cold]
    fn add(&mut self, algo: &[u8], protocol: &[u8]) -> Option<Label> {
        if algo.is_empty() || self.0.len() == MAX_ALGOS {
            return None;
        }
        let joined = [algo, protocol].join(&b'/').to_ascii_lowercase();
        let label = Label::new(String::from_utf8_lossy(&joined).trim_end_matches('/'));
        self.0.push(Algo { algo: algo.into(), protocol: protocol.into(), label });
        Some(label)
    }
}
