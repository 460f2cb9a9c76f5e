//! A rank's side: connects, runs the body, and turns its errors into an exit code.

use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use collscope_algos::{Comm, CommBuilder, Error, ErrorKind};
use collscope_config::LauncherKind;
use collscope_profiler::Profiler;

use super::{Plan, cores, worse};
use crate::output::Exit;

/// What a rank's body is given.
pub struct Rank {
    /// All the job's ranks.
    pub comm: Comm,
    peers: Peers,
}

/// Ranks that are threads get their communicators from the first, which makes them all at once.
enum Peers {
    Processes,
    FirstThread(Vec<Sender<Result<Comm, Error>>>),
    OtherThread(Receiver<Result<Comm, Error>>),
}

impl Rank {
    /// A collective: one more communicator of all the ranks, on the same backend.
    pub fn connect(&self, builder: CommBuilder) -> Result<Comm> {
        let builder = builder.backend(self.comm.backend());
        match &self.peers {
            Peers::Processes => Ok(builder.connect()?),
            Peers::OtherThread(first) => Ok(first.recv().context("rank 0 has ended")??),
            Peers::FirstThread(others) => {
                let mut all = builder.connect_threads(self.comm.size());
                let mut last = || {
                    all.as_mut()
                        .map(|all| all.pop().expect("one for each rank"))
                        .map_err(|e| e.clone())
                };
                // A thread that has ended is a lost peer, as a process would be.
                others.iter().rev().for_each(|other| drop(other.send(last())));
                Ok(last()?)
            }
        }
    }
}

type Body<'a> = &'a (dyn Fn(&Rank) -> Result<Exit> + Sync);

pub(super) fn run(plan: &Plan, threads: bool, body: Body) -> Exit {
    let profiler = Profiler::new(plan.config.clone());
    // Another launcher binds as its user told it to.
    if let Some(ours) = plan.launcher().filter(|l| plan.bind && l.kind == LauncherKind::Collscope) {
        cores::bind(ours.rank, plan.size);
    }
    let exit = match connect(plan, &profiler, threads) {
        Err(error) => failed(plan.launcher().map_or(0, |launcher| launcher.rank), &error.into()),
        Ok(ranks) if !threads => {
            ranks.into_iter().map(|rank| run_one(rank, body)).fold(Exit::Done, worse)
        }
        Ok(ranks) => thread::scope(|scope| {
            let spawn = |rank| scope.spawn(move || run_one(rank, body));
            let threads: Vec<_> = ranks.into_iter().map(spawn).collect();
            threads.into_iter().map(|t| t.join().unwrap_or(Exit::Fault)).fold(Exit::Done, worse)
        }),
    };
    profiler.flush();
    exit
}

/// This process's ranks: one, or all of them as threads.
fn connect(plan: &Plan, profiler: &Profiler, threads: bool) -> Result<Vec<Rank>, Error> {
    let builder = Comm::builder().backend(plan.backend).profiler(profiler);
    let builder = builder.library(&plan.library).name(&plan.name);
    if !threads {
        return Ok(vec![Rank { comm: builder.connect()?, peers: Peers::Processes }]);
    }
    let (senders, receivers): (_, Vec<_>) = (1..plan.size).map(|_| channel()).unzip();
    let others = receivers.into_iter().map(Peers::OtherThread);
    let peers = std::iter::once(Peers::FirstThread(senders)).chain(others);
    let comms = builder.connect_threads(plan.size)?;
    Ok(comms.into_iter().zip(peers).map(|(comm, peers)| Rank { comm, peers }).collect())
}

fn run_one(rank: Rank, body: Body) -> Exit {
    body(&rank).unwrap_or_else(|error| failed(rank.comm.rank(), &error))
}

fn failed(rank: u32, error: &anyhow::Error) -> Exit {
    use ErrorKind::{InvalidArgument, Unavailable, Unsupported};
    match error.downcast_ref::<Error>().map(Error::kind) {
        None | Some(InvalidArgument | Unavailable | Unsupported) => {
            // Rank 0 most likely has the same to say, and its exit ends the others.
            if rank != 0 {
                thread::sleep(Duration::from_secs(1));
            }
            log::error!("{error:#}");
            Exit::Unusable
        }
        Some(_) => {
            log::error!("rank {rank}: {error:#}");
            Exit::Fault
        }
    }
}
