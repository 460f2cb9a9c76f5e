//! What an op costs through the C API, beside the same op in Rust. Both have the record file on.

use std::ffi::{CStr, CString, c_char, c_void};
use std::hint::black_box;
use std::path::Path;
use std::process::Command;

use collscope_profiler::{CommInfo, Communicator, Config, DType, Label, Op, Profiler, ReduceOp};

const ROUNDS: usize = 501;
const OPS: u64 = 20_000;

type NewComm = unsafe extern "C" fn(*const c_char, u64, i64) -> *mut c_void;
type RunOps = unsafe extern "C" fn(*mut c_void, u64) -> u64;

/// Compiles `loop.c` and loads it.
fn c_side(scratch: &Path) -> (NewComm, RunOps) {
    let library = std::env::current_exe().unwrap().with_file_name("libcollscope.so");
    let built = scratch.join("loop.so");
    let mut cc = Command::new("cc");
    cc.current_dir(env!("CARGO_MANIFEST_DIR"));
    cc.args(["-O2", "-shared", "-fPIC", "-I../capi/include", "benches/c_api/loop.c", "-o"]);
    let rpath = format!("-Wl,-rpath,{}", library.parent().unwrap().display());
    assert!(cc.arg(&built).arg(&library).arg(rpath).status().expect("a C compiler").success());
    let path = CString::new(built.to_str().unwrap()).unwrap();
    // SAFETY: the names are C strings, and the types are those in `loop.c`.
    unsafe {
        let loaded = libc::dlopen(path.as_ptr(), libc::RTLD_NOW);
        assert!(!loaded.is_null(), "{:?}", CStr::from_ptr(libc::dlerror()));
        let find = |name: &CStr| libc::dlsym(loaded, name.as_ptr());
        (
            std::mem::transmute::<*mut c_void, NewComm>(find(c"c_comm")),
            std::mem::transmute::<*mut c_void, RunOps>(find(c"c_ops")),
        )
    }
}

/// As `recorded` in `benches/overhead.rs`.
#[inline(never)]
fn rust_ops(comm: &Communicator, ring: Label) {
    for _ in 0..OPS {
        let op = Op::all_reduce(black_box(1024), DType::F32).reduction(ReduceOp::Sum);
        black_box(black_box(comm).begin(op.algo(ring)).finish());
    }
}

/// By this thread's CPU time, which leaves out other processes.
fn ns_per_op(ops: impl FnOnce()) -> f64 {
    let now = || {
        let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
        // SAFETY: the pointer is to a local.
        unsafe { libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, &mut time) };
        time.tv_sec as f64 * 1e9 + time.tv_nsec as f64
    };
    let start = now();
    ops();
    (now() - start) / OPS as f64
}

fn main() {
    if !std::env::args().any(|argument| argument == "--bench") {
        return;
    }
    // Not the temporary folder, which may be in memory.
    let scratch = Path::new(env!("CARGO_TARGET_TMPDIR")).join("c_api");
    let _ = std::fs::remove_dir_all(&scratch);
    std::fs::create_dir_all(&scratch).unwrap();
    let (new_comm, run_ops) = c_side(&scratch);
    let dir = CString::new(format!("dir={}", scratch.display())).unwrap();
    let mut config = Config::default();
    config.dir = Some(scratch);
    let (profiler, ring) = (Profiler::new(config), Label::new("ring"));

    println!("case      Rust ns  C ns  C/Rust   medians of {ROUNDS} interleaved rounds");
    for (id, (name, weight)) in (1..).zip([("recorded", 1 << 50), ("sampled", 1)]) {
        let info = CommInfo::new("nccl", id, 0, 8);
        let rust = profiler.communicator(info).sampling_weight(weight).register();
        // SAFETY: the setting is a C string.
        let c = unsafe { new_comm(dir.as_ptr(), id, weight) };
        // SAFETY: the communicator came from that library.
        let c_ops = || assert_eq!(unsafe { run_ops(c, OPS) }, rust.next_seq(), "all are recorded");
        let round = |_| [ns_per_op(|| rust_ops(&rust, ring)), ns_per_op(c_ops)];
        let rounds: Vec<[f64; 2]> = (0..ROUNDS).map(round).collect();
        let median = |of: fn(&[f64; 2]) -> f64| {
            let mut values: Vec<f64> = rounds.iter().map(of).collect();
            *values.select_nth_unstable_by(ROUNDS / 2, f64::total_cmp).1
        };
        let (rust, c, ratio) = (median(|r| r[0]), median(|r| r[1]), median(|r| r[1] / r[0]));
        println!("{name:<9} {rust:>7.1} {c:>5.1} {ratio:>7.2}");
    }
}
