//! A random job with a fault or none, and how far each of its ranks gets.

use collscope_model::OpKind;
use rand::RngExt;
use rand::rngs::StdRng;

/// One call of one rank.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Call {
    pub comm: usize,
    pub kind: OpKind,
    pub count: u64,
    /// The peer of a send or receive, as a place in the communicator.
    pub peer: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    None,
    /// The rank stops calling.
    Stops(usize),
    /// The rank passes another size.
    Differs(usize),
    /// The rank swaps two calls on different communicators.
    Swaps(usize),
    /// An op that all its ranks have entered never ends.
    Network,
}

#[derive(Debug)]
pub struct Job {
    /// Tells this job's ids and pids from another's.
    pub id: u64,
    /// When it began, in seconds since the Unix epoch.
    pub start: u64,
    /// The global ranks of each communicator. The first is the world.
    pub comms: Vec<Vec<usize>>,
    pub fault: Fault,
    /// The calls that each rank issued. They run in order, and the host may be ahead of them.
    pub calls: Vec<Vec<Call>>,
    /// How many of them finished.
    pub finished: Vec<usize>,
}

pub fn pick<T: Copy>(rng: &mut StdRng, choices: &[T]) -> T {
    choices[rng.random_range(0..choices.len())]
}

impl Job {
    pub fn random(rng: &mut StdRng, start: u64) -> Self {
        let (rows, columns) = pick(rng, &[(1, 3), (2, 2), (2, 2), (2, 3), (3, 2), (2, 4)]);
        let world = rows * columns;
        let mut comms = vec![Vec::from_iter(0..world)];
        if rows > 1 {
            comms.extend((0..rows).map(|row| (row * columns..(row + 1) * columns).collect()));
            comms.extend((0..columns).map(|first| (first..world).step_by(columns).collect()));
        }
        let rank = rng.random_range(0..world);
        let faults =
            [Fault::Stops(rank), Fault::Stops(rank), Fault::Differs(rank), Fault::Swaps(rank)];
        let fault = if rng.random_bool(0.7) {
            pick(rng, &faults)
        } else {
            pick(rng, &[Fault::None, Fault::Network])
        };
        Self::run(comms, fault, rng, start)
    }

    /// A healthy job of the same ranks that ran a day earlier.
    pub fn earlier(&self, rng: &mut StdRng) -> Self {
        Self::run(self.comms.clone(), Fault::None, rng, self.start - 86_400)
    }

    fn run(comms: Vec<Vec<usize>>, mut fault: Fault, rng: &mut StdRng, start: u64) -> Self {
        let mut calls = program(&comms, rng);
        let mut stuck = None;
        let rank = match fault {
            Fault::Stops(rank) | Fault::Differs(rank) | Fault::Swaps(rank) => rank,
            Fault::None | Fault::Network => 0,
        };
        let own = &mut calls[rank];
        let suits = |&at: &usize| match fault {
            Fault::Swaps(_) => own.get(at + 1).is_some_and(|next| next.comm != own[at].comm),
            Fault::Differs(_) | Fault::Network => own[at].peer.is_none(),
            _ => true,
        };
        let suitable: Vec<usize> = (own.len() / 3..own.len()).filter(suits).collect();
        match (fault, (!suitable.is_empty()).then(|| pick(rng, &suitable))) {
            (Fault::Stops(_), Some(at)) => own.truncate(at),
            (Fault::Differs(_), Some(at)) => own[at].count += 1,
            (Fault::Swaps(_), Some(at)) => own.swap(at, at + 1),
            (Fault::Network, Some(at)) => stuck = Some((rank, at)),
            _ => fault = Fault::None,
        }
        let finished = execute(&comms, &calls, stuck);
        let ahead = pick(rng, &[1, 1, 4, 12]);
        calls.iter_mut().zip(&finished).for_each(|(calls, done)| calls.truncate(done + ahead));
        Self { id: rng.random_range(1 << 40..1 << 60), start, comms, fault, calls, finished }
    }

    pub fn world(&self) -> usize {
        self.calls.len()
    }

    pub fn faulty(&self) -> Option<usize> {
        match self.fault {
            Fault::Stops(rank) | Fault::Differs(rank) | Fault::Swaps(rank) => Some(rank),
            Fault::None | Fault::Network => None,
        }
    }

    pub fn hangs(&self) -> bool {
        (0..self.world()).any(|rank| self.finished[rank] < self.calls[rank].len())
    }

    /// The communicators that a rank is in, each with its place there.
    pub fn memberships(&self, rank: usize) -> impl Iterator<Item = (usize, usize)> {
        let place = move |ranks: &Vec<usize>| ranks.iter().position(|&member| member == rank);
        self.comms.iter().enumerate().filter_map(move |(comm, ranks)| Some((comm, place(ranks)?)))
    }

    pub fn place(&self, rank: usize, comm: usize) -> usize {
        self.comms[comm].iter().position(|&member| member == rank).unwrap()
    }

    /// How many collectives and how many transfers a rank had issued on a call's communicator,
    /// that call included.
    pub fn numbers(&self, rank: usize, at: usize) -> (u64, u64) {
        let calls = &self.calls[rank];
        let same = || calls[..=at].iter().filter(|call| call.comm == calls[at].comm);
        let transfers = same().filter(|call| call.peer.is_some()).count();
        ((same().count() - transfers) as u64, transfers as u64)
    }
}

/// The same few rounds again and again, and then a collective of all.
fn program(comms: &[Vec<usize>], rng: &mut StdRng) -> Vec<Vec<Call>> {
    let mut calls = vec![Vec::new(); comms[0].len()];
    let (with_transfers, equal_sizes) = (rng.random_bool(0.4), rng.random_bool(0.3));
    let rounds: Vec<usize> = (0..comms.len()).chain([0]).collect();
    let mut add = |comm: usize, kind: OpKind, count: u64| {
        for (place, &rank) in comms[comm].iter().enumerate() {
            let call = |kind, peer| Call { comm, kind, count, peer };
            if kind != OpKind::Send {
                calls[rank].push(call(kind, None));
                continue;
            }
            calls[rank].extend(place.checked_sub(1).map(|from| call(OpKind::Recv, Some(from))));
            calls[rank]
                .extend((place + 1 < comms[comm].len()).then(|| call(kind, Some(place + 1))));
        }
    };
    let kinds = [OpKind::AllReduce, OpKind::AllReduce, OpKind::AllGather, OpKind::Send];
    let kinds = &kinds[..3 + usize::from(with_transfers)];
    let rounds: Vec<(usize, OpKind)> =
        rounds.into_iter().map(|comm| (comm, pick(rng, kinds))).collect();
    for _ in 0..rng.random_range(3..7) {
        for (nth, &(comm, kind)) in rounds.iter().enumerate() {
            add(comm, kind, if equal_sizes { 64 } else { 64 * (nth as u64 + 1) });
        }
    }
    add(0, OpKind::AllReduce, 1);
    calls
}

/// How many calls each rank finishes. An op ends once it is the oldest of all its ranks, and they
/// agree about it. The op at `stuck` never does.
fn execute(comms: &[Vec<usize>], calls: &[Vec<Call>], stuck: Option<(usize, usize)>) -> Vec<usize> {
    let mut finished = vec![0; calls.len()];
    loop {
        let current = |rank: usize| {
            calls[rank].get(finished[rank]).filter(|_| stuck != Some((rank, finished[rank])))
        };
        let ready = (0..calls.len()).find_map(|rank| {
            let call = current(rank)?;
            let ranks = &comms[call.comm];
            let Some(peer) = call.peer else {
                return ranks
                    .iter()
                    .all(|&rank| current(rank) == Some(call))
                    .then(|| ranks.clone());
            };
            let place = ranks.iter().position(|&member| member == rank);
            let receive = Call { kind: OpKind::Recv, peer: place, ..*call };
            (call.kind == OpKind::Send && current(ranks[peer]) == Some(&receive))
                .then(|| vec![rank, ranks[peer]])
        });
        let Some(ranks) = ready else { return finished };
        ranks.into_iter().for_each(|rank| finished[rank] += 1);
    }
}
