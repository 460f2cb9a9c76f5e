//! Measures a real GPU against the speed targets. The GPU check runs it; it only prints.

use std::sync::Barrier;
use std::time::{Duration, Instant};

use collscope_algos::{Algo, Backend, Buffer, Call, Comm, OpKind, ReduceOp};
use collscope_profiler::gpu::GpuTimer;
use collscope_profiler::gpu::driver::{Stream, call};
use collscope_profiler::{CommInfo, Op};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::device::{self, Spinner};
use crate::standin;
use crate::support::{Job, each_rank, gpu, samples};

/// The stand-in gets a token amount of work, to show that this code runs, and prints no figures.
struct Scale {
    large_bytes: usize,
    small_bytes: usize,
    batch: usize,
    rounds: usize,
}

fn row(what: String, measured: String, target: &str, met: Option<bool>) {
    let verdict = met.map_or("", |met| if met { "ok" } else { "MISSED" });
    let (measured, verdict) =
        if standin::get().is_some() { ("-", "") } else { (&*measured, verdict) };
    println!("| {what:<40} | {measured:<38} | {target:<12} | {verdict:<6} |");
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// Zeros can move faster than data does.
fn random_buffer(comm: &Comm, len: usize) -> Buffer<f32> {
    let mut rng = StdRng::seed_from_u64(comm.rank().into());
    let mut buffer = comm.alloc(len).unwrap();
    let values: Vec<f32> = (0..len.min(1 << 20)).map(|_| rng.random()).collect();
    for at in (0..len).step_by(values.len()) {
        buffer.upload(at, &values[..values.len().min(len - at)]).unwrap();
    }
    buffer
}

/// The seconds for one of `calls` calls in a row, from when all ranks start until all are done.
fn time(together: &Barrier, comm: &Comm, calls: usize, mut call: impl FnMut()) -> f64 {
    together.wait();
    let since = Instant::now();
    (0..calls).for_each(|_| call());
    device::stream_of(comm.stream().unwrap()).synchronize().unwrap();
    together.wait();
    let seconds = since.elapsed().as_secs_f64() / calls as f64;
    comm.synchronize().unwrap();
    seconds
}

fn bandwidth(ranks: u32, scale: &Scale) {
    let (together, bytes) = (Barrier::new(ranks as usize), scale.large_bytes);
    let (len, calls) = (bytes / 4, scale.batch.div_ceil(100));
    let times = each_rank(Job::new(Backend::Cuda, ranks).weight(100).connect(), |comm| {
        let (input, mut output) = (random_buffer(&comm, len), random_buffer(&comm, len));
        let (_inside, stream) = (device::enter(), device::stream_of(comm.stream().unwrap()));
        let mut times = [const { Vec::new() }; 3];
        for _ in 0..=scale.rounds {
            let (to, from) = (output.address(), input.address());
            // SAFETY: both buffers are that long.
            let copy = || unsafe { call!(cuMemcpyDtoDAsync_v2(to, from, bytes, stream.raw())) };
            times[0].push(time(&together, &comm, calls, || {
                (comm.rank() == 0).then(|| copy().unwrap());
            }));
            times[1].push(time(&together, &comm, calls, || {
                let call = Call::all_reduce(&input, &mut output, ReduceOp::Sum);
                comm.run(call.algo(Algo::Direct)).unwrap();
            }));
            times[2].push(time(&together, &comm, calls, || {
                let call =
                    Call::all_gather(input.input().slice(0..len / ranks as usize), &mut output);
                comm.run(call.algo(Algo::Direct)).unwrap();
            }));
        }
        // The first round warms up.
        times.map(|times| median(times[1..].to_vec()))
    });
    let [copy, all_reduce, all_gather] = times[0];
    let rate = |buffers: u32, seconds: f64| f64::from(buffers) * bytes as f64 / seconds / 1e9;
    let moved = [
        (OpKind::AllReduce, rate(2 * ranks, all_reduce)),
        (OpKind::AllGather, rate(ranks + 1, all_gather)),
    ];
    for (kind, moved) in moved {
        let (copied, what) = (rate(2, copy), format!("{kind}, 256 MiB, {ranks} ranks"));
        let measured =
            format!("{:.0}% of a copy ({moved:.0} / {copied:.0} GB/s)", 100.0 * moved / copied);
        row(what, measured, ">= 80%", Some(moved >= 0.8 * copied));
    }
}

/// The variants take turns, so that drift falls on all alike.
fn overhead(ranks: u32, scale: &Scale) {
    let job = || Job::new(Backend::Cuda, ranks);
    let jobs = [job().unprofiled(), job().weight(100), job().weight(1)];
    let mut variants = jobs.each_ref().map(|job| job.connect().into_iter());
    let comms =
        (0..ranks).map(|_| variants.each_mut().map(|comms| comms.next().unwrap())).collect();
    let together = Barrier::new(ranks as usize);
    let times = each_rank(comms, |comms: [Comm; 3]| {
        let _inside = device::enter();
        let mut buffers =
            comms.each_ref().map(|it| [(); 2].map(|()| random_buffer(it, scale.small_bytes / 4)));
        let mut times = [const { Vec::new() }; 3];
        for turn in 0..3 * (3 * scale.rounds + 1) {
            let variant = (turn + turn / 3) % 3;
            let (comm, [input, output]) = (&comms[variant], &mut buffers[variant]);
            let reduce = || comm.all_reduce(&*input, &mut *output, ReduceOp::Sum).unwrap();
            times[variant].push(time(&together, comm, scale.batch, reduce));
        }
        times.map(|times| median(times[1..].to_vec()))
    });
    let [off, sparse, dense] = times[0].map(|seconds| seconds * 1e6);
    for (weight, on, target) in [(100, sparse, "<= 1%"), (1, dense, "")] {
        let added = 100.0 * (on / off - 1.0);
        let what = format!("weight {weight}, 1 MiB allreduce, {ranks} ranks");
        let measured = format!("{added:+.1}% ({on:.2} / {off:.2} us)");
        row(what, measured, target, (weight == 100).then_some(added <= 1.0));
    }
}

/// What a `GpuTimer` adds to kernels that know nothing of it, on the stream and on the host.
fn timer_overhead(length: Duration, scale: &Scale) {
    let job = || Job::new(Backend::Cuda, 1);
    let jobs = [job().unprofiled(), job().weight(100), job().weight(1)];
    let (spinner, _inside) = (Spinner::get(), device::enter());
    let stream = Stream::create().unwrap();
    let timers = jobs.each_ref().map(|job| {
        let comm = job.profiler.communicator(CommInfo::new("outside", 1, 0, 1)).register();
        GpuTimer::new(&comm).unwrap()
    });
    // So few that no launch waits for room on the stream.
    let calls = scale.batch.div_ceil(10);
    let mut times = [(); 3].map(|()| (Vec::new(), Vec::new()));
    for turn in 0..3 * (9 * scale.rounds + 1) {
        let (variant, since) = ((turn + turn / 3) % 3, Instant::now());
        let each_us = || since.elapsed().as_secs_f64() * 1e6 / calls as f64;
        for _ in 0..calls {
            // SAFETY: the stream is never destroyed.
            let op = unsafe { timers[variant].begin(Op::barrier(), stream.raw() as u64) };
            spinner.spin(stream, length);
            op.end();
        }
        times[variant].0.push(each_us());
        stream.synchronize().unwrap();
        times[variant].1.push(each_us());
        jobs[variant].profiler.flush();
    }
    let [off, sparse, dense] = times.map(|(host, gpu)| (median(host), median(gpu)));
    for (weight, on) in [(100, sparse), (1, dense)] {
        let measured =
            format!("{:+.2} us on the GPU, {:+.2} on the host", on.1 - off.1, on.0 - off.0);
        row(format!("weight {weight}, timer on a {length:?} kernel"), measured, "", None);
    }
}

fn accuracy(length: Duration, scale: &Scale) {
    let (job, spinner, _inside) = (Job::new(Backend::Cuda, 1), Spinner::get(), device::enter());
    let comm = job.profiler.communicator(CommInfo::new("outside", 1, 0, 1)).register();
    let (timer, stream) = (GpuTimer::new(&comm).unwrap(), Stream::create().unwrap());
    let lengths: Vec<_> = (0..3 * scale.rounds)
        .map(|_| {
            // On an idle stream, the time would include the host's launch.
            let gate = spinner.block(stream);
            // SAFETY: the stream is never destroyed.
            let op = unsafe { timer.begin(Op::barrier(), stream.raw() as u64) };
            spinner.spin(stream, length);
            op.end();
            drop(gate);
            stream.synchronize().unwrap();
            spinner.last_length().as_nanos() as f64
        })
        .collect();
    let samples = samples(&job.profiler);
    assert_eq!(samples.len(), lengths.len());
    let errors = samples.iter().zip(lengths).map(|(sample, real)| sample.running_ns as f64 - real);
    let (error_us, length_us) = (median(errors.collect()) / 1e3, length.as_secs_f64() * 1e6);
    let measured = format!("{error_us:+.1} us ({:+.2}%)", 100.0 * error_us / length_us);
    let met = error_us.abs() <= f64::max(2.0, 0.02 * length_us);
    row(format!("event time of a {length:?} kernel"), measured, "2 us or 2%", Some(met));
}

#[test]
#[ignore = "a measurement: scripts/gpu-check runs it"]
fn print_table() {
    let _gpu = gpu();
    let scale = match standin::get() {
        Some(_) => Scale { large_bytes: 1 << 16, small_bytes: 1 << 10, batch: 2, rounds: 1 },
        None => Scale { large_bytes: 256 << 20, small_bytes: 1 << 20, batch: 2000, rounds: 7 },
    };
    println!("\n| {:<40} | {:<38} | {:<12} | {:<6} |", "What", "Measured", "Target", "");
    println!("|{:-<42}|{:-<40}|{:-<14}|{:-<8}|", "", "", "", "");
    [2, 4, 8].into_iter().for_each(|ranks| bandwidth(ranks, &scale));
    [2, 4, 8].into_iter().for_each(|ranks| overhead(ranks, &scale));
    timer_overhead(Duration::from_micros(20), &scale);
    [20, 200, 2000].into_iter().for_each(|us| accuracy(Duration::from_micros(us), &scale));
}
