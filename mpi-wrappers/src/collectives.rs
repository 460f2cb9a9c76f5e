//! Collectives in their three forms, and the op that each one's arguments describe.

use std::ffi::c_int;

use collscope_profiler::{ActiveOp, CallSite, DType, Label, Op, OpKind};

use crate::call::Call;
use crate::comms::Comm;
use crate::functions::{Action, Collective};
use crate::requests::{Pending, Persistent};
use crate::wrapper::{Wrapper, end};

/// The commonest collective has a copy of the op's path to itself.
pub(crate) extern "C-unwind" fn allreduce(wrapper: &Wrapper, call: Call) -> c_int {
    wrapper.around(
        call,
        #[inline(always)]
        |site| {
            let comm = wrapper.comm(call, 5)?;
            let arguments = Arguments { wrapper, call, comm, collective: Collective::AllReduce };
            Some(comm.begin(&wrapper.mpi.process, arguments.op()?.call_site(site)))
        },
        end,
    )
}

pub(crate) extern "C-unwind" fn blocking(wrapper: &Wrapper, call: Call) -> c_int {
    wrapper.around(call, |site| Arguments::of(wrapper, call)?.begin(site, false), end)
}

pub(crate) extern "C-unwind" fn nonblocking(wrapper: &Wrapper, call: Call) -> c_int {
    wrapper.around(
        call,
        |site| Arguments::of(wrapper, call)?.begin(site, true),
        |op, code| Pending::new(op).posted(wrapper, call, wrapper.function.comm_arg() + 1, code),
    )
}

/// Setting one up is a collective too, whose number tells its starts from those of another.
pub(crate) extern "C-unwind" fn persistent(wrapper: &Wrapper, call: Call) -> c_int {
    let (mpi, comm_arg) = (wrapper.mpi, wrapper.function.comm_arg());
    wrapper.around(
        call,
        |site| {
            let op = Arguments::of(wrapper, call)?.op()?.algo(wrapper.algo);
            let comm = mpi.comms.shared(mpi.library, wrapper.handle(call, comm_arg))?;
            let name = Label::new(&format!("{}_init", wrapper.function.base));
            let set_up = comm.begin_rare(&mpi.process, wrapper.named_op(site).tag(name));
            Some((Persistent::collective(comm, op, set_up.seq()), set_up))
        },
        |(persistent, set_up), code| {
            end(set_up, code);
            persistent.set_up(wrapper, call, comm_arg + 2, code);
        },
    )
}

#[derive(Clone, Copy)]
struct Arguments<'a> {
    wrapper: &'a Wrapper,
    call: Call,
    comm: &'a Comm,
    collective: Collective,
}

impl<'a> Arguments<'a> {
    #[inline(always)]
    fn of(wrapper: &'a Wrapper, call: Call) -> Option<Self> {
        let Action::Collective(collective) = wrapper.function.action else { return None };
        Some(Self {
            wrapper,
            call,
            comm: wrapper.comm(call, wrapper.function.comm_arg())?,
            collective,
        })
    }

    fn begin(self, site: CallSite, nonblocking: bool) -> Option<ActiveOp> {
        let Self { wrapper, comm, collective, .. } = self;
        if matches!(collective, Collective::AllToAllV | Collective::AllToAllW) && !comm.is_inter() {
            let (send, receive) = self.bytes_per_peer()?;
            let op = Op::all_to_all_v(&send, &receive, DType::U8);
            return Some(
                comm.begin_rare(
                    &wrapper.mpi.process,
                    complete(op, wrapper.algo, site, nonblocking),
                ),
            );
        }
        Some(
            comm.begin(&wrapper.mpi.process, complete(self.op()?, wrapper.algo, site, nonblocking)),
        )
    }

    /// `None` if MPI will refuse the arguments.
    #[inline(always)]
    fn op(self) -> Option<Op<'static>> {
        use Collective::*;
        let plain = |kind, (count, dtype)| Op::new(kind, count, dtype);
        let (name, peers) = (self.wrapper.name, self.comm.peers() as usize);
        let op = match self.collective {
            Barrier => Op::barrier(),
            Broadcast => {
                self.rooted(|_| Some(plain(OpKind::Broadcast, self.data(1)?)), OpKind::Broadcast)?
            }
            Reduce => {
                self.rooted(|_| Some(self.reducing(OpKind::Reduce, self.data(2)?)), OpKind::Reduce)?
            }
            AllReduce => self.reducing(OpKind::AllReduce, self.data(2)?),
            ReduceScatterBlock => self.reducing(OpKind::ReduceScatter, self.data(2)?),
            ReduceScatter => {
                let ranks = self.comm.members.place.size as usize;
                self.reducing(OpKind::ReduceScatter, self.mean(2, 3, ranks)?)
            }
            Scan => self.reducing(OpKind::Other, self.data(2)?).tag(name),
            // The side that is never `MPI_IN_PLACE` gives the size.
            Gather => self.per_rank(OpKind::Gather, || self.data(4), 1)?,
            GatherV => self.per_rank(OpKind::Gather, || self.mean(4, 6, peers), 1)?.uneven(),
            Scatter => self.per_rank(OpKind::Scatter, || self.data(1), 4)?,
            ScatterV => self.per_rank(OpKind::Scatter, || self.mean(1, 3, peers), 5)?.uneven(),
            AllGather => plain(OpKind::AllGather, self.data(4)?),
            AllGatherV => {
                // In bytes, so that ranks with different datatypes round alike.
                let (count, dtype) = self.elements(self.sum(4, peers)?, 6);
                plain(
                    OpKind::AllGather,
                    (count.saturating_mul(dtype.size()).div_ceil(peers), DType::U8),
                )
            }
            AllToAll => plain(OpKind::AllToAll, self.data(4)?),
            AllToAllV | AllToAllW => {
                let sent = self.bytes_per_peer()?.0.into_iter().fold(0, usize::saturating_add);
                plain(OpKind::AllToAllV, (sent, DType::U8)).uneven()
            }
            Neighbor => plain(OpKind::Other, (0, DType::U8)).tag(name).uneven(),
        };
        Some(if self.comm.is_inter() { op.uneven() } else { op })
    }

    #[inline(always)]
    fn data(self, count: usize) -> Option<(usize, DType)> {
        self.wrapper.data(self.call, count)
    }

    #[inline(always)]
    fn reducing(self, kind: OpKind, (count, dtype): (usize, DType)) -> Op<'static> {
        let op = Op::new(kind, count, dtype);
        let reduction = self.wrapper.mpi.library.abi.reduction(self.wrapper.handle(self.call, 4));
        reduction.map_or(op, |reduction| op.reduction(reduction))
    }

    /// `op` is told whether this rank is the root.
    #[inline(always)]
    fn rooted(
        self,
        op: impl FnOnce(bool) -> Option<Op<'static>>,
        kind: OpKind,
    ) -> Option<Op<'static>> {
        let (comm, named) = (self.comm, self.call.int(self.wrapper.function.comm_arg() - 1));
        let root = match comm.peer(named) {
            Some(root) => root,
            None if !comm.is_inter() => return None,
            None if named == self.wrapper.mpi.library.abi.root => comm.rank(),
            // It is in the root's group of an intercommunicator, and none of its arguments counts.
            None => return Some(Op::new(kind, 0, DType::U8)),
        };
        Some(op(root == comm.rank())?.peer(root))
    }

    /// A gather or a scatter, whose size the root and the others give in different arguments.
    #[inline(always)]
    fn per_rank(
        self,
        kind: OpKind,
        at_root: impl FnOnce() -> Option<(usize, DType)>,
        count_elsewhere: usize,
    ) -> Option<Op<'static>> {
        let op = |is_root| {
            let (count, dtype) = if is_root { at_root() } else { self.data(count_elsewhere) }?;
            Some(Op::new(kind, count, dtype))
        };
        self.rooted(op, kind)
    }

    fn count_at(self, array: usize, index: usize) -> Option<u64> {
        let count = match self.wrapper.function.large {
            true => self.call.element::<i64>(array, index)?,
            false => self.call.element::<c_int>(array, index)?.into(),
        };
        count.try_into().ok()
    }

    fn sum(self, array: usize, ranks: usize) -> Option<u64> {
        (0..ranks).try_fold(0u64, |sum, rank| sum.checked_add(self.count_at(array, rank)?))
    }

    fn elements(self, count: u64, datatype: usize) -> (usize, DType) {
        let mpi = self.wrapper.mpi;
        mpi.datatypes.elements(mpi.library, count, self.wrapper.handle(self.call, datatype))
    }

    /// The mean of an array of counts, rounded up.
    fn mean(self, array: usize, datatype: usize, ranks: usize) -> Option<(usize, DType)> {
        Some(self.elements(self.sum(array, ranks)?.div_ceil(ranks as u64), datatype))
    }

    /// What an all-to-all sends to each peer, and what it receives.
    fn bytes_per_peer(self) -> Option<(Vec<usize>, Vec<usize>)> {
        let Self { wrapper, call, .. } = self;
        let (mpi, abi) = (wrapper.mpi, &wrapper.mpi.library.abi);
        let side = |counts: usize| {
            let bytes = |peer| {
                let datatype = match self.collective {
                    Collective::AllToAllW => abi.handle_at(call, counts + 2, peer)?,
                    _ => abi.handle(call, counts + 2),
                };
                let count = self.count_at(counts, peer)?;
                let (count, dtype) = mpi.datatypes.elements(mpi.library, count, datatype);
                Some(count.saturating_mul(dtype.size()))
            };
            (0..self.comm.peers() as usize).map(bytes).collect::<Option<Vec<_>>>()
        };
        let receive = side(5)?;
        Some((if call.word(0) == abi.in_place { receive.clone() } else { side(1)? }, receive))
    }
}

#[inline(always)]
fn complete(op: Op<'_>, algo: Label, site: CallSite, nonblocking: bool) -> Op<'_> {
    let op = op.algo(algo).call_site(site);
    if nonblocking { op.nonblocking() } else { op }
}
