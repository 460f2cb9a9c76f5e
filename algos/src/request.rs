//! A call as backends see it: checked, with its count, algorithm and buffers worked out.

use std::panic::Location;
use std::time::Duration;

use collscope_model::{DType, OpKind, ReduceOp};
use collscope_profiler::{ActiveOp, Communicator, Group, Label, Op};

use crate::memory::Region;
use crate::{Algo, Call, Error};

/// One call. The buffers have exactly the op's sizes; one that this rank does not use is empty.
/// In place, the smaller is this rank's part of the larger.
#[derive(Clone, Copy)]
pub(crate) struct Request<'a> {
    pub kind: OpKind,
    pub dtype: DType,
    /// As in NCCL: see [`OpKind`].
    pub count: usize,
    /// `Sum` for ops that do not reduce.
    pub reduction: ReduceOp,
    /// The root, or the other end of a send or receive; else 0.
    pub peer: u32,
    pub algo: Algo,
    pub input: Region<'a>,
    pub output: Region<'a>,
    /// An all-to-all-v's elements to and from each rank.
    pub counts: Option<[&'a [usize]; 2]>,
    /// The call's own timeout. See [`Self::timeout`].
    pub own_timeout: Option<Duration>,
    pub algo_label: Label,
    pub tag: Option<Label>,
    pub caller: &'static Location<'static>,
    pub stream: Option<u64>,
    pub recorder: &'a Communicator,
    pub group: Option<&'a Group>,
}

impl<'a> Request<'a> {
    /// What the profiler is told.
    #[inline(always)]
    pub fn op(&self) -> Op<'a> {
        let mut op = match self.counts {
            Some([send, recv]) => Op::all_to_all_v(send, recv, self.dtype),
            None => Op::new(self.kind, self.count, self.dtype),
        };
        if self.kind.has_root() || self.kind.is_p2p() {
            op = op.peer(self.peer);
        }
        op = op.algo(self.algo_label).caller(self.caller);
        if self.kind.reduces() {
            op = op.reduction(self.reduction);
        }
        if let Some(tag) = self.tag {
            op = op.tag(tag);
        }
        if let Some(stream) = self.stream {
            op = op.stream(stream);
        }
        if let Some(timeout) = self.own_timeout {
            op = op.timeout(timeout);
        }
        op
    }

    /// Records the op, in its group if it has one. Call it once, on the caller's thread.
    #[inline]
    pub fn begin(&self) -> ActiveOp {
        match self.group {
            Some(group) => group.begin(self.recorder, self.op()),
            None => self.recorder.begin(self.op()),
        }
    }

    /// The call's timeout, else the communicator's.
    #[allow(dead_code, reason = "only backends that are behind features need it")]
    pub fn timeout(&self) -> Duration {
        self.own_timeout.unwrap_or_else(|| self.recorder.timeout())
    }
}

/// Ends an op with an error, which gives the watchdog's log its text.
#[cold]
pub(crate) fn fail_op(op: ActiveOp, error: &Error) {
    op.fail_with(error.result(), error.code(), error.message());
}

/// What a call's buffers say about it.
pub(crate) struct Shape<'a> {
    pub dtype: DType,
    pub count: usize,
    pub input: Region<'a>,
    pub output: Region<'a>,
    /// What is wrong with the call. The rest is then a best guess, for the record.
    pub fault: Option<Error>,
}

impl<'a> Shape<'a> {
    #[inline(always)]
    pub fn of(call: &Call<'a>, rank: u32, size: u32) -> Self {
        let (kind, root) = (call.kind, call.peer == rank);
        let (rank, size) = (rank as usize, size as usize);
        // How many times the count each buffer holds on this rank.
        let (input_parts, output_parts) = match kind {
            OpKind::AllGather => (1, size),
            OpKind::ReduceScatter => (size, 1),
            OpKind::AllToAll => (size, size),
            OpKind::Broadcast => (usize::from(root), 1),
            OpKind::Reduce => (1, usize::from(root)),
            OpKind::Gather => (1, usize::from(root) * size),
            OpKind::Scatter => (usize::from(root) * size, 1),
            OpKind::Send => (1, 0),
            OpKind::Recv => (0, 1),
            _ => (1, 1),
        };
        let dtype = call.input.dtype.filter(|_| input_parts > 0).unwrap_or(call.output_dtype);
        let shift = dtype.size().trailing_zeros();
        let (mut input, mut output) = (call.input.region, call.output);
        let in_place = call.input.dtype.is_none();
        let count = if in_place {
            let parts = kind.bytes(1, DType::U8, size as u32) as usize;
            let count = (output.bytes >> shift) / parts;
            let own = if parts > 1 { rank * count..(rank + 1) * count } else { 0..count };
            let part =
                |n| if n == 1 { call.output.elements(own.clone(), dtype) } else { call.output };
            (input, output) = (part(input_parts), part(output_parts));
            count
        } else if input_parts == 1 {
            input.bytes >> shift
        } else if output_parts == 1 {
            output.bytes >> shift
        } else {
            (input.bytes >> shift) / size
        };
        if input_parts == 0 {
            input = Region::EMPTY;
        }
        if output_parts == 0 {
            output = Region::EMPTY;
        }

        let bytes = count << shift;
        let fault = if call.peer as usize >= size {
            Some(no_such_rank(kind, call.peer, size))
        } else if output_parts > 0 && call.output_dtype != dtype {
            Some(mixed_types(kind, dtype, call.output_dtype))
        } else if in_place && (kind == OpKind::Send || kind == OpKind::AllToAllV) {
            Some(Error::invalid(format!("{kind} cannot be in place")))
        } else if let Some(counts) = call.counts {
            check_counts(counts, [input.bytes >> shift, output.bytes >> shift], size).err()
        } else if in_place {
            let whole = kind.bytes(count as u64, dtype, size as u32) == call.output.bytes as u64;
            (!whole).then(|| uneven(kind, call.output.bytes >> shift, size))
        } else if input.bytes != bytes.wrapping_mul(input_parts) {
            Some(wrong_length(kind, "input", input.bytes >> shift, count, input_parts))
        } else if output.bytes != bytes.wrapping_mul(output_parts) {
            Some(wrong_length(kind, "output", output.bytes >> shift, count, output_parts))
        } else {
            None
        };
        Self { dtype, count, input, output, fault }
    }
}

#[cold]
fn no_such_rank(kind: OpKind, rank: u32, size: usize) -> Error {
    let role = if kind.is_p2p() { "peer" } else { "root" };
    Error::invalid(format!("{kind}: the {role} is {rank}, but the ranks are 0 to {}", size - 1))
}

#[cold]
fn mixed_types(kind: OpKind, input: DType, output: DType) -> Error {
    Error::invalid(format!("{kind}: the input is {input}, but the output is {output}"))
}

#[cold]
fn uneven(kind: OpKind, len: usize, size: usize) -> Error {
    Error::invalid(format!("{kind}: {len} elements do not divide among {size} ranks"))
}

#[cold]
fn wrong_length(kind: OpKind, buffer: &str, len: usize, count: usize, parts: usize) -> Error {
    let expected = match parts {
        1 => count.to_string(),
        _ if kind == OpKind::AllToAll && buffer == "input" => return uneven(kind, len, parts),
        _ => format!("{} ({count} for each of {parts} ranks)", count.saturating_mul(parts)),
    };
    Error::invalid(format!("{kind}: the {buffer} has {len} elements, expected {expected}"))
}

fn check_counts(counts: [&[usize]; 2], lens: [usize; 2], size: usize) -> Result<(), Error> {
    let names = [("send", "input"), ("receive", "output")];
    for ((counts, len), (way, buffer)) in counts.into_iter().zip(lens).zip(names) {
        let (given, sum) = (counts.len(), counts.iter().map(|&n| n as u128).sum::<u128>());
        let problem = if given != size {
            format!("there are {given} {way} counts for {size} ranks")
        } else if sum != len as u128 {
            format!("the {buffer} has {len} elements, but the {way} counts add up to {sum}")
        } else {
            continue;
        };
        return Err(Error::invalid(format!("{}: {problem}", OpKind::AllToAllV)));
    }
    Ok(())
}
