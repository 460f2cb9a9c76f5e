//! Times another library's CUDA kernel, launched directly and from a graph.
//!
//!     cargo run --release --features cuda --example embed_cuda
//!
//! The profiler is given only a raw stream. This library happens to use cudarc for the rest.

use std::error::Error;
use std::process::ExitCode;

use collscope::gpu::GpuTimer;
use collscope::{CommInfo, DType, Label, Op, Profiler};
use cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode, is_culib_present};
use cudarc::driver::{CudaContext, DevicePtr, DriverError, LaunchConfig, PushKernelArg};

/// `values[i] *= factor`, standing in for the library's collective.
const SCALE: &str = "
.version 7.0
.target sm_80
.address_size 64
.visible .entry scale(.param .u64 values, .param .f32 factor, .param .u32 count) {
    .reg .pred %past_end;
    .reg .u32 %i, %block, %width, %count;
    .reg .u64 %at;
    .reg .f32 %value, %factor;
    ld.param.u64 %at, [values];
    ld.param.f32 %factor, [factor];
    ld.param.u32 %count, [count];
    mov.u32 %i, %tid.x;
    mov.u32 %block, %ctaid.x;
    mov.u32 %width, %ntid.x;
    mad.lo.u32 %i, %block, %width, %i;
    setp.ge.u32 %past_end, %i, %count;
    @%past_end ret;
    mad.wide.u32 %at, %i, 4, %at;
    ld.f32 %value, [%at];
    mul.f32 %value, %value, %factor;
    st.f32 [%at], %value;
    ret;
}";
const COUNT: u32 = 1024;

fn main() -> ExitCode {
    run().map_or_else(
        |error| {
            eprintln!("embed_cuda: {error}");
            ExitCode::from(2)
        },
        |()| ExitCode::SUCCESS,
    )
}

fn run() -> Result<(), Box<dyn Error>> {
    // SAFETY: it only tries to load the driver, without which cudarc would panic.
    if !unsafe { is_culib_present() } {
        return Err("this example needs an NVIDIA GPU and its driver".into());
    }
    let context = CudaContext::new(0)?;
    // SAFETY: there is one stream, so nothing needs cudarc's events to order it.
    unsafe { context.disable_event_tracking() };
    let stream = context.new_stream()?;
    let scale = context.load_module(SCALE.into())?.load_function("scale")?;
    let values = stream.clone_htod(&[1.0f32; COUNT as usize])?;
    let address = values.device_ptr(&stream).0;

    let profiler = Profiler::from_env()?;
    let info = CommInfo::new("mylib", 1, 0, 1).device(0);
    let comm = profiler.communicator(info).sampling_weight(10).register();
    let timer = GpuTimer::new(&comm)?;
    let algo = Label::new("scale");

    let collective = || -> Result<(), DriverError> {
        let op = Op::all_reduce(COUNT as usize, DType::F32).algo(algo);
        // SAFETY: the stream is alive, and belongs to the context that the timer was made in.
        let op = unsafe { timer.begin(op, stream.cu_stream() as u64) };
        let mut launch = stream.launch_builder(&scale);
        launch.arg(&address).arg(&-1.0f32).arg(&COUNT);
        // SAFETY: these are the kernel's parameters.
        let launched = unsafe { launch.launch(LaunchConfig::for_num_elems(COUNT)) };
        match launched {
            Ok(_) => op.end(),
            Err(error) => op.fail(error.0 as i32, "the launch failed"),
        }
        launched.map(drop)
    };

    for _ in 0..25 {
        collective()?;
    }
    // The profiler sees the capture but not the launches. Each replay is still an op of its own.
    stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL)?;
    collective()?;
    let flags = CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
    let graph = stream.end_capture(flags)?.ok_or("nothing was captured")?;
    for _ in 0..26 {
        graph.launch()?;
    }
    let result = stream.clone_dtoh(&values)?;
    stream.synchronize()?;
    assert!(result.iter().all(|&value| value == -1.0), "51 changes of sign");

    println!("{:>4}  {:<10}  {:>10}  {:>10}", "op", "timer", "queued us", "running us");
    for sample in profiler.snapshot().samples() {
        let [queued, running] = [sample.queued_ns, sample.running_ns].map(|ns| ns as f64 / 1e3);
        println!("{:>4}  {:<10}  {queued:>10.1}  {running:>10.1}", sample.seq, sample.timer);
    }
    Ok(())
}
