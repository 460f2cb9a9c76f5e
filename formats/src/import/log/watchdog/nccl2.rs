//! The lines of nccl2, which is PyTorch's NCCL backend from 2.16 on.
//!
//! `[rank3]:[E1214 03:27:10.6 WorkNCCL.cpp:331] [TC][rank=1][name=0] Operation timed out after 600922 ms`
//! gives the rank's place in the group and the group's name, but nothing of the op.

use collscope_model::OpKind;
use collscope_model::job::{Call, Numbering};

use super::{Report, Tag, Work, short, speaker, stamp};
use crate::import::calls::index;
use crate::import::log::scan::{after, decimal, decimal_after};

pub const MARK: &str = "[TC][rank=";

/// The failures that a line reports. Two processes' messages may share it.
pub fn reports(line: &str) -> impl Iterator<Item = Report> {
    let pieces = line.split(MARK);
    pieces.clone().zip(pieces.skip(1)).filter_map(|(before, message)| report(before, message))
}

fn report(before: &str, message: &str) -> Option<Report> {
    let (rank, rest) = decimal(message)?;
    let (name, text) = rest.strip_prefix("][name=")?.split_once("] ")?;
    let (ran_ms, error) = if text.starts_with("Operation timed out") {
        (decimal_after(text, "after").and_then(|ms| u64::try_from(ms).ok()), None)
    } else if let Some(error) = text.strip_prefix("nccl hit async error") {
        (None, Some(after(error, ": ").unwrap_or(error)))
    } else {
        let reason = after(text.strip_prefix("Aborting process")?, "due to ")?;
        (None, Some(reason).filter(|reason| !reason.starts_with("timeout")))
    };
    let call = Call { numbering: Numbering::Unmatched, ..Call::new(OpKind::Other) };
    let error = error.map(|error| short(error.trim()));
    Some(Report {
        speaker: speaker(before),
        stamp: stamp(before),
        tag: Some(Tag { id: short(name), desc: None, rank: index(rank)? }),
        failed: None,
        work: Some(Box::new(Work { call, rank: index(rank), group_size: None, ran_ms, error })),
        status: None,
    })
}
