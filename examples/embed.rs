//! A small communication library that embeds collscope, as MCCL embeds CTRAN's profiler.
//!
//! It has its own algorithm, and samples on its own count of allreduces, so barriers do not shift
//! the samples. Try:
//!
//! ```sh
//! MCCL_CTRAN_ALGO_PROFILING_SAMPLING_WEIGHT=10 COLLSCOPE_DIR=records cargo run --example embed
//! ```

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{Receiver, Sender, channel};

use collscope::{CommInfo, Communicator, ConfigError, DType, Label, Op, Phase, Profiler, ReduceOp};

const RANKS: u32 = 4;

/// One rank of a ring of threads.
struct Ring {
    rank: u32,
    to_right: Sender<Vec<f32>>,
    from_left: Receiver<Vec<f32>>,
    allreduces: Arc<AtomicU64>,
    recorder: Communicator,
    algo: Label,
}

impl Ring {
    fn connect(profiler: &Profiler) -> Vec<Self> {
        let (mut senders, receivers): (Vec<_>, Vec<_>) = (0..RANKS).map(|_| channel()).unzip();
        senders.rotate_left(1);
        let ends = senders.into_iter().zip(receivers);
        let rank = |(rank, (to_right, from_left))| {
            let allreduces = Arc::new(AtomicU64::new(0));
            let info = CommInfo::new("mccl", 0x51, rank, RANKS).name("dp").global_rank(rank);
            let recorder =
                profiler.communicator(info).sample_counter(allreduces.clone()).register();
            Self { rank, to_right, from_left, allreduces, recorder, algo: Label::new("relay") }
        };
        (0..).zip(ends).map(rank).collect()
    }

    /// With `track_caller`, records show the application's line and not this one.
    #[track_caller]
    fn all_reduce(&self, values: &mut [f32]) {
        let op = Op::all_reduce(values.len(), DType::F32).reduction(ReduceOp::Sum);
        self.relay(op.algo(self.algo), values);
        self.allreduces.fetch_add(1, Ordering::Relaxed);
    }

    #[track_caller]
    fn barrier(&self) {
        self.relay(Op::barrier().algo(self.algo), &mut []);
    }

    /// Passes every rank's values once around the ring, adding them up on the way.
    #[track_caller]
    fn relay(&self, op: Op<'_>, values: &mut [f32]) {
        let mut op = self.recorder.begin(op);
        let mut passing = values.to_vec();
        for _ in 1..RANKS {
            op.start_phase(Phase::Ctrl);
            self.to_right.send(passing).expect("the right neighbour is there");
            op.waiting_on((self.rank + RANKS - 1) % RANKS);
            passing = self.from_left.recv().expect("the left neighbour is there");
            op.not_waiting();
            op.end_phase(Phase::Ctrl);

            let _data = op.phase(Phase::Data);
            values.iter_mut().zip(&passing).for_each(|(sum, value)| *sum += value);
        }
        op.finish();
    }
}

fn train(ring: &Ring) {
    for step in 0..100 {
        ring.recorder.set_step(step);
        let mut gradients = vec![ring.rank as f32; 4096];
        ring.all_reduce(&mut gradients);
        assert!(gradients.iter().all(|&sum| sum == 6.0));
        if step % 7 == 0 {
            ring.barrier();
        }
    }
}

fn run() -> Result<(), ConfigError> {
    let profiler = Profiler::from_env()?;
    std::thread::scope(|scope| {
        for ring in Ring::connect(&profiler) {
            scope.spawn(move || train(&ring));
        }
    });
    for row in profiler.snapshot().stats().iter().filter(|row| row.rank() == 0) {
        let median = row.quantile_ns(0.5).map_or("unknown".into(), |ns| format!("{ns} ns"));
        println!("{}: {} ops, {} sampled, median {median}", row.kind(), row.ops(), row.samples());
    }
    Ok(())
}

fn main() {
    if let Err(error) = run() {
        eprintln!("{error}");
        std::process::exit(2);
    }
}
