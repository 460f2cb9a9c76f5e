//! Real processes: this test binary again, in a role.

use std::io::{BufRead, BufReader, Read};
use std::path::Path;
use std::process::{Command, ExitStatus, Stdio};
use std::time::Duration;

use collscope_profiler::{CommInfo, DType, Op, Phase, Profiler, WorkResult};

use crate::support::{allreduce, comm, run_ops};

pub struct Child {
    process: std::process::Child,
    output: BufReader<std::process::ChildStdout>,
}

impl Child {
    /// Starts a role with `dir` and these variables, and waits until it is ready.
    pub fn start(role: &str, dir: &Path, vars: &[(&str, &str)]) -> Self {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.env_clear().env("ROLE", role).env("COLLSCOPE_DIR", dir).envs(vars.iter().copied());
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut process = command.spawn().unwrap();
        let mut child = Self { output: BufReader::new(process.stdout.take().unwrap()), process };
        assert_eq!(child.line(), "ready");
        child
    }

    pub fn line(&mut self) -> String {
        let mut line = String::new();
        self.output.read_line(&mut line).unwrap();
        line.trim_end().to_owned()
    }

    pub fn pid(&self) -> u32 {
        self.process.id()
    }

    pub fn signal(&self, signal: i32) {
        // SAFETY: the call takes no pointers, and the child has not been waited for.
        assert_eq!(unsafe { libc::kill(self.pid() as i32, signal) }, 0);
    }

    /// Lets it go on, and gives its status and standard error.
    pub fn finish(mut self) -> (ExitStatus, String) {
        drop(self.process.stdin.take());
        let mut log = String::new();
        self.process.stderr.take().unwrap().read_to_string(&mut log).unwrap();
        (self.process.wait().unwrap(), log)
    }

    pub fn kill(self) {
        self.signal(libc::SIGKILL);
        self.finish();
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

// Runs before the test harness does.
#[used]
#[unsafe(link_section = ".init_array")]
static ENTRY: extern "C" fn() = {
    extern "C" fn entry() {
        if let (Ok(role), Some(_)) = (std::env::var("ROLE"), std::env::var_os("COLLSCOPE_DIR")) {
            play(&role);
            std::process::exit(0);
        }
    }
    entry
};

fn number(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|value| value.parse().unwrap())
}

fn ready_then_wait() {
    println!("ready");
    std::io::stdin().read_to_end(&mut Vec::new()).unwrap();
}

/// As crash reporters do, it says a word and passes the signal to the handler that it replaced.
fn install_a_handler_of_the_hosts() {
    static EARLIER: std::sync::OnceLock<libc::sigaction> = std::sync::OnceLock::new();
    extern "C" fn handler(signal: i32) {
        // SAFETY: these calls are safe in a handler, and the pointers are valid.
        unsafe {
            libc::write(2, c"the host's handler\n".as_ptr().cast(), 19);
            libc::sigaction(signal, EARLIER.get().unwrap(), std::ptr::null_mut());
            libc::raise(signal);
        }
    }
    let current = || {
        // SAFETY: zeros are an action, and the call only writes to it.
        unsafe {
            let mut current: libc::sigaction = std::mem::zeroed();
            libc::sigaction(libc::SIGBUS, std::ptr::null(), &mut current);
            current
        }
    };
    EARLIER.get_or_init(current);
    let ours = handler as *const () as usize;
    // SAFETY: the handler has the right type.
    unsafe { libc::signal(libc::SIGBUS, ours) };
    crate::support::wait_until("the profiler goes first again", || current().sa_sigaction != ours);
}

/// Forks while another thread makes the process's first labels and profiler.
fn fork_beside_first_uses() {
    let starter = std::thread::spawn(|| {
        (0..3000).for_each(|number| _ = collscope_profiler::Label::new(&number.to_string()));
        Profiler::new(Default::default())
    });
    let mut children = Vec::new();
    while !starter.is_finished() && children.len() < 20 {
        // SAFETY: the child uses only the profiler, and an alarm ends it if that hangs.
        unsafe {
            children.push(libc::fork());
            if children.last() == Some(&0) {
                libc::alarm(50);
                run_ops(&comm(&Profiler::new(Default::default())), 1);
                libc::_exit(0);
            }
        }
    }
    for child in children {
        let mut status = -1;
        // SAFETY: the pointer is to a valid int.
        unsafe { libc::waitpid(child, &mut status, 0) };
        assert_eq!(status, 0);
    }
    println!("ready");
}

fn play(role: &str) {
    if let Some(bytes) = number("FILE_LIMIT") {
        // SAFETY: the pointer is to a valid limit.
        unsafe {
            libc::setrlimit(libc::RLIMIT_FSIZE, &libc::rlimit { rlim_cur: bytes, rlim_max: bytes })
        };
    }
    if number("BLOCK_SIGNALS").is_some() {
        // SAFETY: the set is initialised before it is read.
        unsafe {
            let mut all = std::mem::zeroed();
            libc::sigfillset(&mut all);
            libc::pthread_sigmask(libc::SIG_BLOCK, &all, std::ptr::null_mut());
        }
    }
    if role == "fork early" {
        return fork_beside_first_uses();
    }
    let profiler = Profiler::from_env().unwrap();
    if role == "unconnected" {
        return ready_then_wait();
    }
    let (rank, size) = (number("PLACE").unwrap_or(0) as u32, number("SIZE").unwrap_or(4) as u32);
    let own = profiler
        .communicator(CommInfo::new("nccl", number("ID").unwrap_or(1), rank, size))
        .register();
    run_ops(&own, number("OPS").unwrap_or(5));
    match role {
        "idle" => ready_then_wait(),
        "stuck" => {
            let mut op = own.begin(allreduce());
            op.start_phase(Phase::Data);
            op.waiting_on((rank + 1) % size);
            profiler.flush();
            ready_then_wait();
            println!("{}", op.finish());
        }
        // Every argument follows from the op's number, so a torn slot shows.
        "busy" => {
            println!("ready");
            loop {
                let n = own.next_seq();
                let mut op =
                    own.begin(Op::broadcast(n as usize * 3, DType::U8, n as u32 % size).stream(!n));
                op.start_phase(Phase::Ctrl);
                op.finish();
            }
        }
        // As "busy", with an op in flight whose communicator is gone, until its input ends.
        "working" => {
            if number("HANDLER").is_some() {
                install_a_handler_of_the_hosts();
            }
            let other = comm(&profiler);
            let held = other.begin(allreduce());
            let waiter = std::thread::spawn(ready_then_wait);
            while !waiter.is_finished() {
                run_ops(&own, 10);
                std::thread::sleep(Duration::from_micros(number("PAUSE_US").unwrap_or(0)));
            }
            drop(other);
            run_ops(&comm(&profiler), 10);
            assert_eq!((held.finish(), own.failure()), (WorkResult::Success, None));
        }
        "own fault" => {
            if number("HANDLER").is_some() {
                install_a_handler_of_the_hosts();
            }
            ready_then_wait();
            let file = tempfile::tempfile().unwrap();
            let map = memmap2::MmapOptions::new().len(8).map_raw(&file).unwrap();
            // SAFETY: the read is beyond the file's end, and so never returns.
            unsafe { map.as_ptr().read_volatile() };
        }
        "stuck at exit" => {
            let stall = |_: &collscope_profiler::Sample| std::thread::sleep(Duration::MAX);
            let abort = |_: &collscope_profiler::Failure| std::thread::sleep(Duration::MAX);
            let profilers = [(); 3].map(|()| {
                let config = collscope_profiler::Config::from_env().unwrap();
                let profiler = Profiler::builder(config).reporter(stall).build();
                let comm = profiler.communicator(CommInfo::new("nccl", 2, 0, 1)).on_abort(abort);
                let comm = comm.register();
                run_ops(&comm, 1);
                comm.begin(allreduce()).fail(WorkResult::CommError, 1);
                comm
            });
            ready_then_wait();
            std::mem::forget(profilers);
        }
        "paced" => {
            println!("ready");
            loop {
                run_ops(&own, 1);
                std::thread::sleep(Duration::from_micros(500));
            }
        }
        "exit" => {
            let reporter = |sample: &collscope_profiler::Sample| eprintln!("sample {}", sample.seq);
            let reported = Profiler::builder(Default::default()).reporter(reporter).build();
            run_ops(&comm(&reported), 3);
            println!("ready");
            std::process::exit(0);
        }
        "fork" => {
            let inherited = own.begin(allreduce());
            // SAFETY: the forked child uses only the profiler, whose business that is.
            let forked = unsafe { libc::fork() };
            if forked == 0 {
                inherited.finish();
                run_ops(&own, 100);
                drop((own, profiler));
                let fresh = Profiler::new(Default::default());
                run_ops(&comm(&fresh), 2);
                std::process::exit(i32::from(fresh.snapshot().samples().len() != 2));
            }
            let mut status = -1;
            // SAFETY: the pointer is to a valid int.
            unsafe { libc::waitpid(forked, &mut status, 0) };
            assert_eq!(status, 0);
            ready_then_wait();
            inherited.finish();
        }
        _ => panic!("no role {role}"),
    }
}
