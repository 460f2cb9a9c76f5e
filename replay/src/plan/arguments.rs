//! Settles the arguments that the ranks of one op will use, from what each recorded.

use collscope_model::job::{Call, CommId, PeerCounts};
use collscope_model::{DType, OpKind, ReduceOp};

use crate::deviations::Deviations;
use crate::program::{Parts, total};

/// What all ranks of an op have in common.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Arguments<'a> {
    pub comm: CommId,
    /// `Send` for both ends of a transfer.
    pub kind: OpKind,
    pub dtype: DType,
    pub reduction: ReduceOp,
    /// For an all-to-all-v, the mean of what the ranks send.
    pub count: u64,
    pub root: u32,
    pub algo: Option<&'a str>,
    pub exchange: Option<Exchange<'a>>,
}

/// The sizes of an all-to-all-v.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Exchange<'a> {
    Known(Vec<&'a PeerCounts>),
    /// What each rank sends and receives in all.
    Totals(Vec<(u64, u64)>),
    /// One rank's, whatever its peers expect.
    Alone(Parts),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Obstacle {
    /// The ranks made different calls.
    Disagreement,
    Unusable(&'static str),
}

/// The one value that the calls state, if any does.
fn agreed<T: PartialEq>(values: impl Iterator<Item = Option<T>>) -> Result<Option<T>, Obstacle> {
    let mut values = values.flatten();
    let first = values.next();
    if values.all(|value| Some(value) == first) { Ok(first) } else { Err(Obstacle::Disagreement) }
}

impl<'a> Arguments<'a> {
    /// From the calls of all `size` ranks in order, or of a sender and its receiver, or of one rank
    /// that is to make its call whatever the others do. `hint` is a type that a peer stated.
    pub fn settle(
        comm: CommId,
        size: usize,
        calls: &[&'a Call],
        hint: Option<DType>,
        deviations: &mut Deviations,
    ) -> Result<Self, Obstacle> {
        let each = || calls.iter().copied();
        let family = |call: &Call| match call.kind {
            OpKind::Recv => OpKind::Send,
            OpKind::AllToAllV => OpKind::AllToAll,
            kind => kind,
        };
        let mut kind = agreed(each().map(|call| Some(family(call))))?.unwrap_or(OpKind::Other);
        if kind == OpKind::Other {
            return Err(Obstacle::Unusable("no backend has this op"));
        }
        let algo = each().find_map(|call| call.algo.as_deref());
        let (reduction, exchange) = (ReduceOp::Sum, None);
        let plain =
            Self { comm, kind, dtype: DType::U8, reduction, count: 0, root: 0, algo, exchange };
        if kind == OpKind::Barrier {
            return Ok(plain);
        }

        let dtype = agreed(each().map(|call| call.dtype))?.or(hint);
        let reduction = agreed(each().map(|call| call.reduction.filter(|_| kind.reduces())))?;
        let root = agreed(each().map(|call| call.peer.filter(|_| kind.has_root())))?;
        if root.is_some_and(|root| root as usize >= size) {
            return Err(Obstacle::Unusable("the root is not a rank of the communicator"));
        }
        let (count, exchange) = if each().any(|call| call.kind == OpKind::AllToAllV) {
            kind = OpKind::AllToAllV;
            let exchange = Exchange::of(calls, size, deviations)?;
            (exchange.mean_sent(), Some(exchange))
        } else {
            (count(calls, deviations)?, None)
        };

        if dtype.is_none() {
            deviations.note("the log lacks the element type of some calls: assumed f32");
        }
        if reduction.is_none() && kind.reduces() {
            deviations.note("the log lacks the reduction of some calls: assumed sum");
        }
        if root.is_none() && kind.has_root() {
            deviations.note("the log lacks the root of some calls: assumed rank 0");
        }
        let (dtype, reduction) = (dtype.unwrap_or(DType::F32), reduction.unwrap_or(ReduceOp::Sum));
        Ok(Self { kind, dtype, reduction, count, root: root.unwrap_or(0), exchange, ..plain })
    }
}

fn count(calls: &[&Call], deviations: &mut Deviations) -> Result<u64, Obstacle> {
    if let [send, recv] = calls
        && let (OpKind::Send, Some(sent), Some(room)) = (send.kind, send.count, recv.count)
        && sent < room
    {
        deviations
            .note("some receives had more room than their message: assumed the message's size");
        return Ok(sent);
    }
    let uneven = |call: &&Call| call.count.is_none() && call.recv_count.is_some();
    if calls.iter().any(uneven) {
        return Err(Obstacle::Unusable("no backend has this op with uneven shares"));
    }
    agreed(calls.iter().map(|call| call.count))?.ok_or(NO_SIZE)
}

const NO_SIZE: Obstacle = Obstacle::Unusable("the log lacks the size");

impl<'a> Exchange<'a> {
    fn of(calls: &[&'a Call], size: usize, deviations: &mut Deviations) -> Result<Self, Obstacle> {
        let per_peer = |call: &&'a Call| {
            call.peer_counts.as_deref().filter(|c| c.send.len() == size && c.recv.len() == size)
        };
        let alone = |send, recv| Self::Alone(Parts { send, recv, from: vec![0; size] });
        if let Some(all) = calls.iter().map(per_peer).collect::<Option<Vec<_>>>() {
            if all.len() < size {
                return Ok(alone(all[0].send.clone(), all[0].recv.clone()));
            }
            let arrives =
                |from: usize| (0..size).all(|to| all[from].send[to] == all[to].recv[from]);
            return if (0..size).all(arrives) {
                Ok(Self::Known(all))
            } else {
                Err(Obstacle::Disagreement)
            };
        }

        let totals = |call: &&'a Call| match (per_peer(call), call.kind) {
            (Some(counts), _) => Some((total(&counts.send), total(&counts.recv))),
            (None, OpKind::AllToAll) => call.count?.checked_mul(size as u64).map(|all| (all, all)),
            (None, _) => call.count.zip(call.recv_count),
        };
        let totals: Vec<(u64, u64)> =
            calls.iter().map(totals).collect::<Option<_>>().ok_or(NO_SIZE)?;
        let (sent, received): (Vec<u64>, Vec<u64>) = totals.iter().copied().unzip();
        if total(&sent) == u64::MAX {
            return Err(NO_SIZE);
        }
        if totals.len() == size && total(&sent) != total(&received) {
            return Err(Obstacle::Disagreement);
        }
        deviations.note(
            "the log has only the totals of some all-to-alls: assumed spread in proportion to them",
        );
        let even = |all| spread(all, &vec![1; size]);
        Ok(if totals.len() < size {
            alone(even(sent[0]), even(received[0]))
        } else {
            Self::Totals(totals)
        })
    }

    fn mean_sent(&self) -> u64 {
        let sent: Vec<u64> = match self {
            Self::Known(all) => all.iter().map(|counts| total(&counts.send)).collect(),
            Self::Totals(totals) => totals.iter().map(|totals| totals.0).collect(),
            Self::Alone(parts) => vec![total(&parts.send)],
        };
        total(&sent).div_ceil(sent.len() as u64)
    }

    /// The side of each rank, or only one if it is alone.
    pub fn parts(&self) -> Vec<Parts> {
        let sends: Vec<Vec<u64>> = match self {
            Self::Alone(parts) => return vec![parts.clone()],
            Self::Known(all) => all.iter().map(|counts| counts.send.clone()).collect(),
            Self::Totals(totals) => {
                let mut room: Vec<u64> = totals.iter().map(|totals| totals.1).collect();
                let row = |&(sent, _): &(u64, u64)| {
                    let row = spread(sent, &room);
                    room.iter_mut().zip(&row).for_each(|(room, taken)| *room -= taken);
                    row
                };
                totals.iter().map(row).collect()
            }
        };
        let mut from = vec![0u64; sends.len()];
        let side = |(place, send): (usize, &Vec<u64>)| {
            let recv: Vec<u64> = sends.iter().map(|row| row[place]).collect();
            let next = from.iter().zip(&recv).map(|(from, &n)| from.saturating_add(n)).collect();
            Parts { send: send.clone(), recv, from: std::mem::replace(&mut from, next) }
        };
        sends.iter().enumerate().map(side).collect()
    }
}

/// Divides `amount` in proportion to `weights`. If they add up to at least that, no share exceeds
/// its weight.
fn spread(amount: u64, weights: &[u64]) -> Vec<u64> {
    let all = u128::from(total(weights)).max(1);
    let (mut weighed, mut given) = (0, 0);
    let share = |&weight: &u64| {
        weighed += u128::from(weight);
        let due = (u128::from(amount) * weighed / all) as u64;
        due - std::mem::replace(&mut given, due)
    };
    weights.iter().map(share).collect()
}
