//! What ranks must agree on about an op, in one word, and the error when they do not.

use std::fmt::{self, Write};

use collscope_model::{DType, OpKind, ReduceOp, text};

use crate::transport::Request;
use crate::{Algo, Error, ErrorKind};

/// From the lowest bit: count (40), op (4), dtype (6), reduction (3), root (6), algorithm (3),
/// refused (1). The top bit is free for the transport.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Signature(pub u64);

impl Signature {
    const REFUSED: u64 = 1 << 62;
    const MOST: u64 = (1 << 40) - 1;

    /// A send and its receive have the same signature.
    #[inline]
    pub fn of(request: &Request<'_>) -> Self {
        let &Request { dtype, reduction, algo, .. } = request;
        let (kind, count, root) = match request.kind {
            OpKind::Send | OpKind::Recv => (OpKind::Send, request.count, 0),
            OpKind::AllToAllV => (OpKind::AllToAllV, 0, 0),
            kind => (kind, request.count, request.peer & 63),
        };
        Self(
            (count as u64).min(Self::MOST)
                | (kind as u64) << 40
                | (dtype as u64) << 44
                | (reduction as u64) << 50
                | u64::from(root) << 53
                | (algo as u64) << 59,
        )
    }

    /// An exchange of this many bytes that is not one of the user's ops.
    pub fn internal(bytes: usize, split: bool) -> Self {
        Self(bytes as u64 | u64::from(split) << 53)
    }

    pub fn refused(self) -> Self {
        Self(self.0 | Self::REFUSED)
    }

    pub fn is_refused(self) -> bool {
        self.0 & Self::REFUSED != 0
    }

    fn field(self, shift: u32, bits: u32) -> u8 {
        (self.0 >> shift) as u8 & ((1 << bits) - 1)
    }

    /// The op's name.
    pub fn name(self) -> &'static str {
        match OpKind::from_code(self.field(40, 4)) {
            None | Some(OpKind::Other) if self.field(53, 6) == 1 => "split",
            None | Some(OpKind::Other) => "set-up",
            Some(kind) => kind.name(),
        }
    }

    /// The count and the type, such as `1024 f32`.
    pub fn elements(self) -> String {
        let dtype = DType::from_code(self.field(44, 6)).map_or("?", DType::name);
        format!("{} {dtype}", self.0 & Self::MOST)
    }
}

impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())?;
        let kind = OpKind::from_code(self.field(40, 4)).unwrap_or(OpKind::Other);
        match kind {
            OpKind::Other | OpKind::Barrier => return Ok(()),
            OpKind::AllToAllV => write!(f, "({}", self.elements().trim_start_matches("0 "))?,
            _ => write!(f, "({}", self.elements())?,
        }
        if let (true, Some(reduction)) = (kind.reduces(), ReduceOp::from_code(self.field(50, 3))) {
            write!(f, ", {reduction}")?;
        }
        // A root that was refused may not have fitted its field.
        if kind.has_root() && !self.is_refused() {
            write!(f, ", root {}", self.field(53, 6))?;
        }
        let algo = Algo::ALL.get(usize::from(self.field(59, 3)));
        write!(f, ", {})", algo.map_or("?", |algo| algo.name()))
    }
}

/// `rank 3` or `ranks 0-2,5`.
pub(crate) fn ranks_text(ranks: &[u32]) -> String {
    let plural = if ranks.len() == 1 { "" } else { "s" };
    format!("rank{plural} {}", text::rank_ranges(ranks, 32))
}

/// The error for a collective that these ranks, in order, called in different ways.
#[cold]
pub(crate) fn mismatch(comm: &str, seq: u64, calls: &[(u32, Signature)]) -> Error {
    let mut sides: Vec<(Signature, Vec<u32>)> = Vec::new();
    for &(rank, signature) in calls {
        match sides.iter_mut().find(|side| side.0 == signature) {
            Some(side) => side.1.push(rank),
            None => sides.push((signature, vec![rank])),
        }
    }
    let mut message = format!("ranks disagree about collective #{seq} on {comm:?}");
    for (index, (signature, ranks)) in sides.iter().enumerate() {
        let separator = if index == 0 { ':' } else { ';' };
        let refused = if signature.is_refused() { " with bad arguments" } else { "" };
        let _ = write!(message, "{separator} {} called {signature}{refused}", ranks_text(ranks));
    }
    Error::naming(ErrorKind::Mismatch, calls.iter().map(|call| call.0).collect(), message)
}
