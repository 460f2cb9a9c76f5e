//! What a backend can run, looked up once so that a call pays for a few loads only.

use collscope_config::Config;
use collscope_model::{DType, OpKind, ReduceOp};
use collscope_profiler::Label;

use crate::transport::Transport;
use crate::{Algo, Backend, Error, ErrorKind};

pub(crate) struct Capabilities {
    ops: Vec<Entry>,
    labels: [Label; Algo::ALL.len()],
}

struct Entry {
    algos: &'static [Algo],
    /// The algorithm for every size: the only one, or the one that the settings name.
    fixed: Option<Algo>,
    /// For each reduction, a bit for each dtype's code.
    dtypes: [u64; ReduceOp::ALL.len()],
}

impl Capabilities {
    pub fn new(transport: &dyn Transport, config: &Config) -> Self {
        let entry = |&kind: &OpKind| {
            let algos = transport.algos(kind);
            let setting = match kind {
                OpKind::AllReduce => config.allreduce_algo.as_deref(),
                OpKind::AllGather => config.allgather_algo.as_deref(),
                _ => None,
            };
            // One setting serves all backends, so those without the algorithm pass it over.
            let named = algos.iter().copied().find(|algo| Some(algo.name()) == setting);
            let fixed = match algos {
                [] => Some(Algo::Native),
                [only] => Some(*only),
                _ => named,
            };
            let dtypes = std::array::from_fn(|index| {
                let reduction = if kind.reduces() { ReduceOp::ALL[index] } else { ReduceOp::Sum };
                let has = |dtype| !algos.is_empty() && transport.supports(kind, dtype, reduction);
                DType::ALL
                    .iter()
                    .fold(0, |bits, &dtype| bits | u64::from(has(dtype)) << dtype.code())
            });
            Entry { algos, fixed, dtypes }
        };
        let labels = std::array::from_fn(|index| Label::new(Algo::ALL[index].name()));
        Self { ops: OpKind::ALL.iter().map(entry).collect(), labels }
    }

    #[inline]
    pub fn algos(&self, kind: OpKind) -> &'static [Algo] {
        self.ops[kind as usize].algos
    }

    #[inline]
    pub fn fixed(&self, kind: OpKind) -> Option<Algo> {
        self.ops[kind as usize].fixed
    }

    #[inline]
    pub fn label(&self, algo: Algo) -> Label {
        self.labels[algo as usize]
    }

    #[inline]
    pub fn supports(&self, kind: OpKind, dtype: DType, reduction: ReduceOp) -> bool {
        self.ops[kind as usize].dtypes[reduction as usize] >> dtype.code() & 1 == 1
    }

    #[cold]
    pub fn lacks(
        &self,
        backend: Backend,
        kind: OpKind,
        dtype: DType,
        reduction: ReduceOp,
    ) -> Error {
        let what = match (self.algos(kind), kind.reduces()) {
            ([], _) => kind.to_string(),
            (_, true) => format!("{kind} of {dtype} with {reduction}"),
            (_, false) => format!("{kind} of {dtype}"),
        };
        Error::new(ErrorKind::Unsupported, format!("the {backend} backend has no {what}"))
    }

    #[cold]
    pub fn lacks_algo(&self, backend: Backend, kind: OpKind, algo: Algo) -> Error {
        let names: Vec<&str> = self.algos(kind).iter().map(|algo| algo.name()).collect();
        let names = names.join(", ");
        let message = format!("the {backend} backend has no {algo} {kind}: it has {names}");
        Error::new(ErrorKind::Unsupported, message)
    }
}
