//! One op with its buffers and options, not yet issued.

use std::marker::PhantomData;
use std::time::Duration;

use collscope_model::{DType, OpKind, ReduceOp};
use collscope_profiler::Label;

use crate::memory::Region;
use crate::{Algo, Input, Output};

/// An op with its buffers, for [`Comm::run`](crate::Comm::run), [`Comm::start`](crate::Comm::start)
/// or a [`CallGroup`](crate::CallGroup).
///
/// Counts and element types come from the buffers. Any input of a collective but all-to-all-v
/// may be [`InPlace`](crate::InPlace).
#[derive(Debug)]
#[must_use = "a call does nothing until it is run"]
pub struct Call<'a> {
    pub(crate) kind: OpKind,
    pub(crate) input: Input<'a>,
    pub(crate) output: Region<'a>,
    pub(crate) output_dtype: DType,
    pub(crate) reduction: ReduceOp,
    pub(crate) peer: u32,
    pub(crate) counts: Option<[&'a [usize]; 2]>,
    pub(crate) algo: Option<Algo>,
    pub(crate) tag: Option<Label>,
    pub(crate) timeout: Option<Duration>,
    pub(crate) stream: Option<u64>,
    exclusive: PhantomData<Output<'a>>,
}

impl<'a> Call<'a> {
    #[inline]
    fn new(kind: OpKind, input: Input<'a>, output: Region<'a>, output_dtype: DType) -> Self {
        Self {
            kind,
            input,
            output,
            output_dtype,
            reduction: ReduceOp::Sum,
            peer: 0,
            counts: None,
            algo: None,
            tag: None,
            timeout: None,
            stream: None,
            exclusive: PhantomData,
        }
    }

    #[inline]
    fn between(kind: OpKind, input: Input<'a>, output: Output<'a>) -> Self {
        Self::new(kind, input, output.region, output.dtype)
    }

    /// Every rank gets the reduction of all inputs. The buffers are equally long.
    #[inline]
    pub fn all_reduce(
        input: impl Into<Input<'a>>,
        output: impl Into<Output<'a>>,
        reduction: ReduceOp,
    ) -> Self {
        Self { reduction, ..Self::between(OpKind::AllReduce, input.into(), output.into()) }
    }

    /// Every rank gets all inputs, in rank order. The output is `size` times the input.
    #[inline]
    pub fn all_gather(input: impl Into<Input<'a>>, output: impl Into<Output<'a>>) -> Self {
        Self::between(OpKind::AllGather, input.into(), output.into())
    }

    /// Each rank gets its part of the reduction of all inputs. The input is `size` times the output.
    #[inline]
    pub fn reduce_scatter(
        input: impl Into<Input<'a>>,
        output: impl Into<Output<'a>>,
        reduction: ReduceOp,
    ) -> Self {
        Self { reduction, ..Self::between(OpKind::ReduceScatter, input.into(), output.into()) }
    }

    /// Every rank gets the root's input. The other ranks' inputs are ignored.
    #[inline]
    pub fn broadcast(
        input: impl Into<Input<'a>>,
        output: impl Into<Output<'a>>,
        root: u32,
    ) -> Self {
        Self { peer: root, ..Self::between(OpKind::Broadcast, input.into(), output.into()) }
    }

    /// The root gets the reduction of all inputs. The other ranks' outputs are ignored.
    #[inline]
    pub fn reduce(
        input: impl Into<Input<'a>>,
        output: impl Into<Output<'a>>,
        reduction: ReduceOp,
        root: u32,
    ) -> Self {
        Self { reduction, peer: root, ..Self::between(OpKind::Reduce, input.into(), output.into()) }
    }

    /// The root gets all inputs, in rank order. The other ranks' outputs are ignored.
    #[inline]
    pub fn gather(input: impl Into<Input<'a>>, output: impl Into<Output<'a>>, root: u32) -> Self {
        Self { peer: root, ..Self::between(OpKind::Gather, input.into(), output.into()) }
    }

    /// Each rank gets its part of the root's input. The other ranks' inputs are ignored.
    #[inline]
    pub fn scatter(input: impl Into<Input<'a>>, output: impl Into<Output<'a>>, root: u32) -> Self {
        Self { peer: root, ..Self::between(OpKind::Scatter, input.into(), output.into()) }
    }

    /// Part `j` of rank `i`'s input becomes part `i` of rank `j`'s output. All parts are equal.
    #[inline]
    pub fn all_to_all(input: impl Into<Input<'a>>, output: impl Into<Output<'a>>) -> Self {
        Self::between(OpKind::AllToAll, input.into(), output.into())
    }

    /// All-to-all with an element count for each rank. The parts lie back to back, in rank order.
    #[inline]
    pub fn all_to_all_v(
        input: impl Into<Input<'a>>,
        send_counts: &'a [usize],
        output: impl Into<Output<'a>>,
        recv_counts: &'a [usize],
    ) -> Self {
        let counts = Some([send_counts, recv_counts]);
        Self { counts, ..Self::between(OpKind::AllToAllV, input.into(), output.into()) }
    }

    /// Finishes once every rank has reached it.
    #[inline]
    pub fn barrier() -> Self {
        let nothing = Input { region: Region::EMPTY, dtype: Some(DType::U8) };
        Self::new(OpKind::Barrier, nothing, Region::EMPTY, DType::U8)
    }

    /// Sends to `peer`, whose receives match this rank's sends in order.
    ///
    /// A send may wait for its receive, so ranks that send to each other need a group.
    #[inline]
    pub fn send(input: impl Into<Input<'a>>, peer: u32) -> Self {
        Self { peer, ..Self::new(OpKind::Send, input.into(), Region::EMPTY, DType::U8) }
    }

    /// Receives from `peer` a message of exactly the output's length and type.
    #[inline]
    pub fn recv(output: impl Into<Output<'a>>, peer: u32) -> Self {
        let nothing = Input { region: Region::EMPTY, dtype: Some(DType::U8) };
        Self { peer, ..Self::between(OpKind::Recv, nothing, output.into()) }
    }

    /// Uses this algorithm, whatever the settings and the size. `None` leaves the choice open.
    #[inline]
    pub fn algo(self, algo: impl Into<Option<Algo>>) -> Self {
        Self { algo: algo.into(), ..self }
    }

    /// Marks the op in its record.
    #[inline]
    pub fn tag(self, tag: Label) -> Self {
        Self { tag: Some(tag), ..self }
    }

    /// Overrides the communicator's timeout.
    #[inline]
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// Orders the op on this `CUstream`, not the communicator's. Other backends only record it.
    ///
    /// # Safety
    ///
    /// On `cuda` and `nccl`, the stream must belong to the device's primary context, and it and
    /// the buffers must stay alive and otherwise unused until the op has finished.
    #[inline]
    pub unsafe fn stream(self, stream: u64) -> Self {
        Self { stream: Some(stream), ..self }
    }
}
