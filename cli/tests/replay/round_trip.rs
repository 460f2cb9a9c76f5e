//! Recording a replay gives the calls of the original.

use collscope_algos::{Algo, Call, CallGroup, Comm, DType, Input, Label, OpKind, Output, ReduceOp};
use collscope_model::Job;
use collscope_model::job::{Event, EventKind, OpRecord, Rank};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

use crate::{Folder, figures};

const MOST_RANKS: usize = 5;
const MOST_COUNT: usize = 5000;

/// An op on every communicator that one split made. Numbers are taken modulo what there is.
#[derive(Clone, Debug)]
struct Spec {
    family: usize,
    kind: OpKind,
    dtype: DType,
    reduction: ReduceOp,
    count: usize,
    /// The root or the sender, and the receiver.
    ends: (u32, u32),
    algo: usize,
    tagged: bool,
}

/// Every rank goes through the same stages, which makes any list of them a valid program.
#[derive(Clone, Debug)]
enum Stage {
    One(Spec),
    Group(Vec<Spec>),
    Split { family: usize, wishes: [(Option<u32>, i64); MOST_RANKS] },
    Destroy { family: usize },
}

fn spec() -> impl Strategy<Value = Spec> {
    let kinds = select(OpKind::ALL[1..].to_vec());
    let what = (kinds, select(&DType::ALL[..10]), select(ReduceOp::ALL));
    let count = prop_oneof![4 => 0..40usize, 1 => 0..MOST_COUNT];
    (0..9usize, what, count, (0..9u32, 0..9u32), 0..9usize, any::<bool>()).prop_map(
        |(family, (kind, dtype, reduction), count, ends, algo, tagged)| Spec {
            family,
            kind,
            dtype,
            reduction,
            count,
            ends,
            algo,
            tagged,
        },
    )
}

fn stage() -> impl Strategy<Value = Stage> {
    let wish = (prop::option::weighted(0.85, 7..9u32), -2..2i64);
    prop_oneof![
        8 => spec().prop_map(Stage::One),
        4 => prop::collection::vec(spec(), 1..6).prop_map(Stage::Group),
        2 => (0..9usize, prop::array::uniform5(wish)).prop_map(|(family, wishes)| Stage::Split { family, wishes }),
        1 => (1..9usize).prop_map(|family| Stage::Destroy { family }),
    ]
}

impl Spec {
    /// An all-to-all-v's sizes.
    fn counts(&self, comm: &Comm) -> [Vec<usize>; 2] {
        let (own, all) = (comm.rank() as usize, 0..comm.size() as usize);
        let size = |from: usize, to: usize| self.count * ((3 * from + to + self.algo) % 4) / 3;
        [all.clone().map(|to| size(own, to)).collect(), all.map(|from| size(from, own)).collect()]
    }

    /// This rank's calls: two if it sends to itself, and none if it has no part.
    fn calls<'a>(
        &self,
        comm: &Comm,
        input: &'a [u64],
        output: &'a mut [u64],
        counts: &'a [Vec<usize>; 2],
    ) -> Vec<Call<'a>> {
        let &Self { dtype, reduction, count, .. } = self;
        let (root, to, all) =
            (self.ends.0 % comm.size(), self.ends.1 % comm.size(), count * comm.size() as usize);
        let input = |len| Input::from(input).cast(dtype).slice(0..len);
        let output = Output::from(output).cast(dtype);
        let output = |len| output.slice(0..len);
        let calls = match self.kind {
            OpKind::AllReduce => vec![Call::all_reduce(input(count), output(count), reduction)],
            OpKind::AllGather => vec![Call::all_gather(input(count), output(all))],
            OpKind::ReduceScatter => {
                vec![Call::reduce_scatter(input(all), output(count), reduction)]
            }
            OpKind::Broadcast => vec![Call::broadcast(input(count), output(count), root)],
            OpKind::Reduce => vec![Call::reduce(input(count), output(count), reduction, root)],
            OpKind::Gather => vec![Call::gather(input(count), output(all), root)],
            OpKind::Scatter => vec![Call::scatter(input(all), output(count), root)],
            OpKind::AllToAll => vec![Call::all_to_all(input(all), output(all))],
            OpKind::AllToAllV => {
                let [send, recv] = counts;
                vec![Call::all_to_all_v(
                    input(send.iter().sum()),
                    send,
                    output(recv.iter().sum()),
                    recv,
                )]
            }
            OpKind::Barrier => vec![Call::barrier()],
            _ => {
                let send = (comm.rank() == root).then(|| Call::send(input(count), to));
                send.into_iter()
                    .chain((comm.rank() == to).then(|| Call::recv(output(count), root)))
                    .collect()
            }
        };
        let algos: &[Algo] = comm.algos(self.kind);
        let dress = |call: Call<'a>| if self.tagged { call.tag(Label::new("grads")) } else { call };
        calls.into_iter().map(|call| dress(call).algo(algos[self.algo % algos.len()])).collect()
    }
}

fn play(world: Comm, stages: &[Stage]) {
    let rank = world.rank() as usize;
    world.barrier().unwrap();
    let mut families = vec![Some(world)];
    for stage in stages {
        let made = families.len();
        match stage {
            Stage::One(spec) => issue(&families, std::slice::from_ref(spec), false),
            Stage::Group(specs) => issue(&families, specs, true),
            Stage::Split { family, wishes } => {
                let (name, (color, key)) = (format!("part{made}"), wishes[rank]);
                let parent = families[family % made].as_ref();
                families.push(parent.and_then(|parent| parent.split(&name, color, key).unwrap()));
            }
            Stage::Destroy { family } => {
                families.iter_mut().skip(*family).take(1).for_each(|comm| *comm = None)
            }
        }
    }
}

fn issue(families: &[Option<Comm>], specs: &[Spec], grouped: bool) {
    let input = vec![0u64; MOST_RANKS * MOST_COUNT];
    let own = specs
        .iter()
        .filter_map(|spec| Some((spec, families[spec.family % families.len()].as_ref()?)));
    let mut own: Vec<_> =
        own.map(|(spec, comm)| (spec, comm, input.clone(), spec.counts(comm))).collect();
    let mut calls = Vec::new();
    for (spec, comm, output, counts) in &mut own {
        calls
            .extend(spec.calls(comm, &input, output, counts).into_iter().map(|call| (*comm, call)));
    }
    if grouped || calls.len() > 1 {
        calls
            .into_iter()
            .fold(CallGroup::new(), |group, (comm, call)| group.with(comm, call))
            .run()
            .unwrap();
    } else {
        calls.into_iter().for_each(|(comm, call)| comm.run(call).unwrap());
    }
}

/// A rank's calls, a line each, without what differs between runs: ids, times and call sites.
fn transcript(job: &Job, rank: &Rank) -> Vec<String> {
    let comm = |member: u32| {
        let comm = job.comm(rank.members[member as usize].comm);
        format!("{} {:?} {:?}", comm.library, comm.name, comm.ranks)
    };
    let op = |op: &OpRecord| {
        let mut call = (*op.call).clone();
        (call.stack, call.thread) = (None, None);
        format!("#{} on {}: {call:?}, {:?}", op.seq, comm(op.member), op.state)
    };
    let event = |event: &Event| match event.kind {
        EventKind::CommCreate { member } => format!("create {}", comm(member)),
        EventKind::CommDestroy { member } => format!("destroy {}", comm(member)),
        EventKind::CommSplit { parent, color, key, member } => {
            format!("split {} by {color:?} {key} into {:?}", comm(parent), member.map(comm))
        }
        EventKind::GroupStart { .. } => "{".to_owned(),
        EventKind::GroupEnd { .. } => "}".to_owned(),
        ref other => format!("{other:?}"),
    };
    let events = rank.events.iter().map(|e| ((e.ops_before, 0), event(e)));
    let mut lines: Vec<_> =
        events.chain(rank.ops.iter().enumerate().map(|(at, o)| ((at, 1), op(o)))).collect();
    lines.sort_by_key(|line| line.0);
    lines.into_iter().map(|line| line.1).collect()
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: std::env::var("PROPTEST_CASES").map_or(24, |cases| cases.parse().unwrap()),
        rng_seed: RngSeed::Fixed(6),
        failure_persistence: None,
        max_shrink_iters: 200,
        ..ProptestConfig::default()
    })]

    #[test]
    fn recording_a_replay_gives_the_calls_of_the_original(
        ranks in 1..=MOST_RANKS as u32,
        stages in prop::collection::vec(stage(), 0..50),
    ) {
        let folder = Folder::new();
        folder.record(ranks, |world| play(world, &stages));
        let json = folder.json("replay job --out again", 0);
        let (job, again) = (folder.load("job"), folder.load("again"));
        let most = job.ranks().iter().map(|rank| rank.ops.len() as u64).max().unwrap();
        prop_assert_eq!(figures(&json), [most, 0, 0]);
        prop_assert_eq!((job.ranks().len(), again.ranks().len()), (ranks as usize, ranks as usize));
        for (first, second) in job.ranks().iter().zip(again.ranks()) {
            prop_assert_eq!(transcript(&job, first), transcript(&again, second));
        }
    }
}
