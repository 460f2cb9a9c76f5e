//! Random training programs, and the faults that are put into them.

use collscope_model::job::{Call, PeerCounts};
use collscope_model::{DType, OpKind};
use rand::RngExt;
use rand::rngs::StdRng;

use crate::jobs::{at_line, call, with_peer};

/// One call of one rank.
#[derive(Clone, Debug)]
pub struct Step {
    pub comm: usize,
    pub call: Call,
    /// Neighbours with the same number, other than 0, are issued and run together.
    pub batch: u32,
}

pub struct Program {
    /// The global ranks of each communicator.
    pub comms: Vec<Vec<usize>>,
    /// Each rank's calls.
    pub steps: Vec<Vec<Step>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    None,
    /// Stops calling, and lives on.
    Stop,
    /// Stops calling, and exits.
    Exit,
    /// Is killed, inside an op or between two.
    Kill,
    /// Never finishes an op that its peers do.
    Stall,
    /// An op that all its ranks have entered never ends.
    Network,
    /// Passes another op, size or dtype.
    Differ,
    Skip,
    Extra,
    /// Swaps two neighbouring calls.
    Swap,
    Slow,
}

impl Program {
    pub fn random(rng: &mut StdRng) -> Self {
        let (tp, dp, pp) = loop {
            let tp = [1, 2, 4, 8][rng.random_range(0..4)];
            let (dp, pp) = (rng.random_range(1..=5), rng.random_range(1..=3));
            if (2..=40).contains(&(tp * dp * pp)) && tp * dp > 1 {
                break (tp, dp, pp);
            }
        };
        let world = tp * dp * pp;
        let (iterations, microbatches) = (rng.random_range(8..=14), rng.random_range(1..=2));
        let [sites, equal_sizes, broadcast, experts, ring, loss] =
            [(); 6].map(|()| rng.random_bool(0.5));

        let mut comms = vec![Vec::from_iter(0..world)];
        let mut group = |stride: usize, size: usize, rank: usize| {
            let first = rank - rank / stride % size * stride;
            let ranks: Vec<usize> = (0..size).map(|nth| first + nth * stride).collect();
            let known = comms.iter().skip(1).position(|comm| *comm == ranks).map(|at| at + 1);
            known.unwrap_or_else(|| {
                comms.push(ranks);
                comms.len() - 1
            })
        };
        let program = |rank: usize| {
            let (tensor, data, pipe) =
                (group(1, tp, rank), group(tp, dp, rank), group(tp * dp, pp, rank));
            let (replica, stage) = ((rank / tp % dp) as u32, (rank / (tp * dp)) as u32);
            let mut steps = Vec::new();
            let mut add = |comm: usize, mut call: Call, line: u32, batch: u32| {
                if call.kind != OpKind::AllToAllV {
                    call.count = Some(if equal_sizes { 64 } else { 64 * u64::from(line) });
                }
                steps.push(Step {
                    comm,
                    call: if sites { at_line(call, line) } else { call },
                    batch,
                });
            };
            let transfer = |kind: OpKind, peer: u32| with_peer(call(kind, 0), peer);
            for iteration in 0..iterations {
                if broadcast && tp > 1 {
                    add(tensor, transfer(OpKind::Broadcast, 0), 1, 0);
                }
                for forward in (0..2 * microbatches).map(|pass| pass < microbatches) {
                    let (earlier, later) =
                        (stage.checked_sub(1), Some(stage + 1).filter(|&s| s < pp as u32));
                    let (from, to, line) =
                        if forward { (earlier, later, 2) } else { (later, earlier, 5) };
                    from.into_iter()
                        .for_each(|peer| add(pipe, transfer(OpKind::Recv, peer), line, 0));
                    if tp > 1 {
                        let kind = if forward { OpKind::AllGather } else { OpKind::ReduceScatter };
                        add(tensor, call(kind, 0), line + 1, 0);
                        add(tensor, call(OpKind::AllReduce, 0), line + 2, 0);
                    }
                    to.into_iter()
                        .for_each(|peer| add(pipe, transfer(OpKind::Send, peer), line, 0));
                }
                if experts && dp > 1 {
                    add(data, uneven_exchange(replica, dp as u32, iteration), 8, 0);
                }
                if ring && dp > 1 {
                    let size = dp as u32;
                    add(data, transfer(OpKind::Send, (replica + 1) % size), 9, iteration + 1);
                    add(
                        data,
                        transfer(OpKind::Recv, (replica + size - 1) % size),
                        9,
                        iteration + 1,
                    );
                }
                if dp > 1 {
                    add(data, call(OpKind::AllReduce, 0), 10, 0);
                    add(data, call(OpKind::AllReduce, 0), 11, 0);
                }
                if loss {
                    add(0, call(OpKind::AllReduce, 0), 12, 0);
                }
            }
            add(0, Call::new(OpKind::Barrier), 13, 0);
            steps
        };
        let steps = (0..world).map(program).collect();
        Self { comms, steps }
    }

    /// Puts a fault into a rank's calls, at one that suits it. Gives that call's index.
    pub fn inject(&mut self, fault: Fault, rank: usize, rng: &mut StdRng) -> Option<usize> {
        let steps = &mut self.steps[rank];
        let suits = |at: &usize| {
            let (step, next) = (&steps[*at], steps.get(at + 1));
            let plain = |step: &Step| step.batch == 0;
            match fault {
                Fault::Differ => !matches!(step.call.kind, OpKind::Barrier | OpKind::AllToAllV),
                Fault::Swap => plain(step) && next.is_some_and(|n| plain(n) && n.comm != step.comm),
                Fault::Stall | Fault::Network => {
                    !step.call.kind.is_p2p() && !step.call.kind.has_root()
                }
                Fault::Extra => !step.call.kind.is_p2p(),
                _ => plain(step),
            }
        };
        let suitable: Vec<usize> = (steps.len() / 4..steps.len()).filter(suits).collect();
        let at = *suitable.get(rng.random_range(0..suitable.len().max(1)))?;
        match fault {
            Fault::Stop | Fault::Exit => steps.truncate(at),
            Fault::Skip => drop(steps.remove(at)),
            Fault::Swap => steps.swap(at, at + 1),
            Fault::Extra => {
                let call = at_line(call(OpKind::AllReduce, 3), 99);
                steps.insert(at, Step { call, ..steps[at] });
            }
            Fault::Differ => {
                let call = &mut steps[at].call;
                match rng.random_range(0..3) {
                    0 if !call.kind.is_p2p() => *call = Call::new(OpKind::Barrier),
                    1 => call.dtype = Some(DType::I32),
                    _ => call.count = call.count.map(|count| count + 1),
                }
            }
            _ => {}
        }
        Some(at)
    }
}

/// A legal all-to-all whose sizes differ by pair and by iteration.
fn uneven_exchange(place: u32, size: u32, iteration: u32) -> Call {
    let elements = |from: u32, to: u32| u64::from(1 + (3 * from + 5 * to + iteration) % 7);
    let send: Vec<u64> = (0..size).map(|peer| elements(place, peer)).collect();
    let recv: Vec<u64> = (0..size).map(|peer| elements(peer, place)).collect();
    Call {
        recv_count: Some(recv.iter().sum()),
        peer_counts: Some(Box::new(PeerCounts { send: send.clone(), recv })),
        ..call(OpKind::AllToAllV, send.iter().sum())
    }
}
