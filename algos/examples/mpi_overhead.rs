//! What the `mpi` backend adds to the MPI call that it makes, for an allreduce of 64 KiB.
//!
//!     cargo build --release -p collscope-algos --features mpi --example mpi_overhead
//!     mpirun -np 2 --bind-to core target/release/examples/mpi_overhead
//!
//! The ways take turns in one process, and every input cache line is rewritten before each call.
//! A ratio is the median, over the rounds, of the way's time over that of `MPI_Allreduce`, and over
//! that of `MPI_Iallreduce`, in that round.

use std::error::Error;
use std::hint::black_box;
use std::time::Instant;

use collscope_algos::{Backend, Comm, ReduceOp};
use mpi::collective::SystemOperation;
use mpi::topology::SimpleCommunicator;
use mpi::traits::*;

const COUNT: usize = (64 << 10) / size_of::<f32>();
const ROUNDS: usize = 301;
const CALLS: usize = 50;
const WAYS: [&str; 5] = [
    "MPI_Iallreduce and MPI_Wait",
    "MPI_Allreduce",
    "Comm, its own buffers",
    "Comm, borrowed slices",
    "Comm, blocking_mpi",
];

fn main() -> Result<(), Box<dyn Error>> {
    let comm = Comm::builder().backend(Backend::Mpi).connect()?;
    let blocking = Comm::builder().backend(Backend::Mpi).blocking_mpi(true).connect()?;
    let (world, sum) = (SimpleCommunicator::world(), SystemOperation::sum());
    let (mut input, mut output) = (comm.alloc::<f32>(COUNT)?, comm.alloc::<f32>(COUNT)?);
    let mut times = vec![0.0; ROUNDS * WAYS.len()];
    for turn in 0..times.len() {
        let round = turn / WAYS.len();
        let way = (turn + round) % WAYS.len();
        world.barrier();
        let start = Instant::now();
        for _ in 0..CALLS {
            let from = input.as_mut_slice().ok_or("the buffer is on the host")?;
            let into = output.as_mut_slice().ok_or("the buffer is on the host")?;
            from.iter_mut().step_by(16).for_each(|value| *value = 1.0);
            let from = &*black_box(from);
            match way {
                0 => mpi::request::scope(|scope| {
                    world.immediate_all_reduce_into(scope, from, into, sum).wait_without_status();
                }),
                1 => world.all_reduce_into(from, into, sum),
                2 => comm.all_reduce(&input, &mut output, ReduceOp::Sum)?,
                3 => comm.all_reduce(from, into, ReduceOp::Sum)?,
                _ => blocking.all_reduce(from, into, ReduceOp::Sum)?,
            }
        }
        times[round * WAYS.len() + way] = start.elapsed().as_secs_f64() * 1e6 / CALLS as f64;
    }
    comm.all_reduce(&times.clone(), &mut times, ReduceOp::Max)?;

    let median = |of: &dyn Fn(&[f64]) -> f64| {
        let mut values: Vec<f64> = times.chunks(WAYS.len()).map(of).collect();
        values.sort_by(f64::total_cmp);
        values[ROUNDS / 2]
    };
    for (way, name) in WAYS.iter().enumerate().filter(|_| comm.rank() == 0) {
        let [immediate, blocking] = [0, 1].map(|bare| median(&|round| round[way] / round[bare]));
        let us = median(&|round| round[way]);
        println!("{name:28} {us:7.2} us  {blocking:.3}x blocking  {immediate:.3}x non-blocking");
    }
    Ok(())
}
