//! What each MPI function does, from its name.

use collscope_profiler::OpKind;

/// When the op that a call describes runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Form {
    Blocking,
    Nonblocking,
    /// At each `MPI_Start`.
    Persistent,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Collective {
    Barrier,
    Broadcast,
    Reduce,
    AllReduce,
    ReduceScatterBlock,
    ReduceScatter,
    Scan,
    Gather,
    GatherV,
    Scatter,
    ScatterV,
    AllGather,
    AllGatherV,
    AllToAll,
    AllToAllV,
    AllToAllW,
    Neighbor,
}

impl Collective {
    pub fn is_named_by_its_kind(self) -> bool {
        use Collective::*;
        let is_variant =
            matches!(self, ReduceScatterBlock | GatherV | ScatterV | AllGatherV | AllToAllW);
        !is_variant && !matches!(self, Scan | Neighbor)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Constructor {
    /// It has the parent's members.
    Duplicate,
    /// All of the parent's ranks make the call.
    FromParent,
    /// Only the new members do, with a tag.
    FromGroup,
    /// Two groups do, each on a parent of its own.
    BetweenGroups,
}

/// Which of its requests a wait or a test completes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Completes {
    /// `(request, [flag], status)`
    One,
    /// `(count, requests, [flag], statuses)`
    All,
    /// `(count, requests, index, [flag], status)`
    Any,
    /// `(count, requests, how many, indices, statuses)`
    Some,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Action {
    Collective(Collective),
    /// A send or a receive.
    Transfer(OpKind),
    /// Both at once; `replace` shares one buffer between them.
    Exchange {
        replace: bool,
    },
    /// `matched` takes the message, for a later `MatchedReceive`.
    Probe {
        matched: bool,
    },
    MatchedReceive,
    Wait(Completes),
    Test(Completes),
    Start {
        all: bool,
    },
    Cancel,
    FreeRequest,
    GetStatus,
    /// `made` is the argument that gets the new communicator.
    Construct {
        how: Constructor,
        made: usize,
    },
    FreeComm,
    Init,
    Finalize,
    Abort,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Function {
    /// The name of its blocking form, in lower case and without `MPI_`.
    pub base: &'static str,
    pub action: Action,
    pub form: Form,
    /// Its counts are `MPI_Count`s, not `int`s.
    pub large: bool,
    /// For a function that moves data, a letter for each argument before the communicator:
    /// `c` is a count, and the others are arrays of counts or displacements. An array has one entry
    /// for each peer (`p`; `r` if only the root gives it, `s` if not in place), for each rank of the
    /// local group (`l`), or for each neighbour that sends in (`i`) or is sent out to (`o`).
    pub counts: &'static str,
}

const FUNCTIONS: &[(&str, Action, &str)] = {
    use self::Collective as C;
    use Action::*;
    use Constructor::*;
    &[
        ("barrier", Collective(C::Barrier), ""),
        ("bcast", Collective(C::Broadcast), "-c--"),
        ("reduce", Collective(C::Reduce), "--c---"),
        ("allreduce", Collective(C::AllReduce), "--c--"),
        ("reduce_scatter_block", Collective(C::ReduceScatterBlock), "--c--"),
        ("reduce_scatter", Collective(C::ReduceScatter), "--l--"),
        ("scan", Collective(C::Scan), "--c--"),
        ("exscan", Collective(C::Scan), "--c--"),
        ("gather", Collective(C::Gather), "-c--c--"),
        ("gatherv", Collective(C::GatherV), "-c--rr--"),
        ("scatter", Collective(C::Scatter), "-c--c--"),
        ("scatterv", Collective(C::ScatterV), "-rr--c--"),
        ("allgather", Collective(C::AllGather), "-c--c-"),
        ("allgatherv", Collective(C::AllGatherV), "-c--pp-"),
        ("alltoall", Collective(C::AllToAll), "-c--c-"),
        ("alltoallv", Collective(C::AllToAllV), "-ss--pp-"),
        ("alltoallw", Collective(C::AllToAllW), "-ss--pp-"),
        ("neighbor_allgather", Collective(C::Neighbor), "-c--c-"),
        ("neighbor_allgatherv", Collective(C::Neighbor), "-c--ii-"),
        ("neighbor_alltoall", Collective(C::Neighbor), "-c--c-"),
        ("neighbor_alltoallv", Collective(C::Neighbor), "-oo--ii-"),
        ("neighbor_alltoallw", Collective(C::Neighbor), "-o---i--"),
        ("send", Transfer(OpKind::Send), "-c---"),
        ("bsend", Transfer(OpKind::Send), "-c---"),
        ("rsend", Transfer(OpKind::Send), "-c---"),
        ("ssend", Transfer(OpKind::Send), "-c---"),
        ("recv", Transfer(OpKind::Recv), "-c---"),
        ("sendrecv", Exchange { replace: false }, "-c----c---"),
        ("sendrecv_replace", Exchange { replace: true }, "-c-----"),
        ("probe", Probe { matched: false }, ""),
        ("mprobe", Probe { matched: true }, ""),
        ("mrecv", MatchedReceive, "-c-"),
        ("wait", Wait(Completes::One), ""),
        ("waitall", Wait(Completes::All), ""),
        ("waitany", Wait(Completes::Any), ""),
        ("waitsome", Wait(Completes::Some), ""),
        ("test", Test(Completes::One), ""),
        ("testall", Test(Completes::All), ""),
        ("testany", Test(Completes::Any), ""),
        ("testsome", Test(Completes::Some), ""),
        ("start", Start { all: false }, ""),
        ("startall", Start { all: true }, ""),
        ("cancel", Cancel, ""),
        ("request_free", FreeRequest, ""),
        ("request_get_status", GetStatus, ""),
        ("comm_dup", Construct { how: Duplicate, made: 1 }, ""),
        ("comm_dup_with_info", Construct { how: Duplicate, made: 2 }, ""),
        ("comm_create", Construct { how: FromParent, made: 2 }, ""),
        ("comm_split", Construct { how: FromParent, made: 3 }, ""),
        ("comm_split_type", Construct { how: FromParent, made: 4 }, ""),
        ("cart_create", Construct { how: FromParent, made: 5 }, ""),
        ("cart_sub", Construct { how: FromParent, made: 2 }, ""),
        ("graph_create", Construct { how: FromParent, made: 5 }, ""),
        ("dist_graph_create", Construct { how: FromParent, made: 8 }, ""),
        ("dist_graph_create_adjacent", Construct { how: FromParent, made: 9 }, ""),
        ("intercomm_merge", Construct { how: FromParent, made: 2 }, ""),
        ("comm_create_group", Construct { how: FromGroup, made: 3 }, ""),
        ("intercomm_create", Construct { how: BetweenGroups, made: 5 }, ""),
        ("comm_free", FreeComm, ""),
        ("comm_disconnect", FreeComm, ""),
        ("init", Init, ""),
        ("init_thread", Init, ""),
        ("finalize", Finalize, ""),
        ("abort", Abort, ""),
    ]
};

impl Function {
    /// `name` is what follows `MPI_`.
    pub fn parse(name: &str) -> Option<Self> {
        let name = name.to_ascii_lowercase();
        let (name, large) = name.strip_suffix("_c").map_or((&*name, false), |name| (name, true));
        let forms = [
            (Some(name.to_owned()), Form::Blocking),
            (name.strip_prefix('i').map(str::to_owned), Form::Nonblocking),
            (name.strip_prefix("comm_i").map(|rest| format!("comm_{rest}")), Form::Nonblocking),
            (name.strip_suffix("_init").map(str::to_owned), Form::Persistent),
        ];
        forms.into_iter().find_map(|(wanted, form)| {
            let &(base, action, counts) =
                FUNCTIONS.iter().find(|row| Some(row.0) == wanted.as_deref())?;
            Some(Self { base, action, form, large, counts })
        })
    }

    /// The argument that is the communicator of a function that moves data.
    #[inline(always)]
    pub fn comm_arg(&self) -> usize {
        self.counts.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_gives_the_function_and_its_form() {
        let parse = |name| Function::parse(name).map(|it| (it.base, it.form, it.large));
        assert_eq!(parse("Init"), Some(("init", Form::Blocking, false)));
        assert_eq!(parse("Iallreduce_c"), Some(("allreduce", Form::Nonblocking, true)));
        assert_eq!(parse("Ssend_init_c"), Some(("ssend", Form::Persistent, true)));
        assert_eq!(parse("Comm_idup"), Some(("comm_dup", Form::Nonblocking, false)));
        assert_eq!(parse("Put"), None);
    }

    #[test]
    fn every_name_that_the_preload_defines_is_known() {
        let exports = concat!(env!("CARGO_MANIFEST_DIR"), "/../mpi-preload/src/exports.rs");
        let exports = std::fs::read_to_string(exports).unwrap();
        let literals = exports.split('"').skip(1).step_by(2);
        let names: Vec<_> =
            literals.filter(|name| !name.starts_with('_') && !name.ends_with('_')).collect();
        assert!(names.len() > FUNCTIONS.len());
        assert_eq!(names.iter().find(|name| Function::parse(name).is_none()), None);
    }
}
