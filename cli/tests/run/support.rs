//! An installed collscope, a working folder, and jobs that are watched while they run.

use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};
use std::{env, thread};

use serde_json::Value;
use tempfile::TempDir;

/// Lays the command and its libraries out in `bin` and `lib`, as an installer does.
pub fn install(prefix: &Path, libraries: &[&str]) {
    let built = env::current_exe().unwrap();
    ["bin", "lib"].iter().for_each(|folder| fs::create_dir_all(prefix.join(folder)).unwrap());
    fs::hard_link(env!("CARGO_BIN_EXE_collscope"), prefix.join("bin/collscope")).unwrap();
    let python = concat!(env!("CARGO_MANIFEST_DIR"), "/../python");
    std::os::unix::fs::symlink(python, prefix.join("lib/python")).unwrap();
    for name in libraries {
        fs::hard_link(built.with_file_name(name), prefix.join("lib").join(name)).unwrap();
    }
}

/// One installation for all tests, which also has `rank`, from `rank.c`.
pub fn prefix() -> &'static Path {
    static PREFIX: OnceLock<PathBuf> = OnceLock::new();
    PREFIX.get_or_init(|| {
        let prefix = Path::new(env!("CARGO_TARGET_TMPDIR")).join("installed");
        let _ = fs::remove_dir_all(&prefix);
        install(&prefix, &["libcollscope.so", "libcollscope_mpi.so"]);
        let mut cc = Command::new(env::var_os("CC").unwrap_or_else(|| "cc".into()));
        cc.current_dir(env!("CARGO_MANIFEST_DIR")).args(["-I../capi/include", "tests/run/rank.c"]);
        cc.arg(prefix.join("lib/libcollscope.so")).arg("-Wl,-rpath,$ORIGIN/../lib");
        assert!(
            cc.arg("-o").arg(prefix.join("bin/rank")).status().expect("a C compiler").success()
        );
        prefix.canonicalize().unwrap()
    })
}

#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < Duration::from_secs(60), "waited in vain for {what}");
        thread::sleep(Duration::from_millis(10));
    }
}

pub fn is_running(pid: &str) -> bool {
    fs::read_to_string(format!("/proc/{}/stat", pid.trim()))
        .is_ok_and(|stat| !stat.contains(") Z "))
}

pub struct Sandbox(TempDir);

impl Sandbox {
    pub fn new() -> Self {
        Self(tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// A shell's command line, which finds `collscope` and `rank`.
    pub fn command(&self, line: &str) -> Command {
        let mut shell = Command::new("sh");
        let path = format!("{}/bin:{}", prefix().display(), env::var("PATH").unwrap());
        shell.args(["-c", line]).current_dir(&self.0).env_clear().env("PATH", path);
        shell.env("HOME", self.0.path()).env("COLLSCOPE_STACKS", "off");
        shell
    }

    /// Starts a command line in a process group of its own, with its output in two files.
    pub fn start(&self, line: &str) -> Running {
        static JOBS: AtomicU32 = AtomicU32::new(0);
        let number = JOBS.fetch_add(1, Ordering::Relaxed);
        let [out, err] = ["out", "err"].map(|end| self.path(&format!("{number}.{end}")));
        let mut command = self.command(line);
        command.stdout(File::create(&out).unwrap()).stderr(File::create(&err).unwrap());
        Running { child: command.stdin(Stdio::piped()).process_group(0).spawn().unwrap(), out, err }
    }

    /// Standard output and standard error of a command line that must end with this code.
    #[track_caller]
    pub fn run(&self, line: &str, code: i32) -> (String, String) {
        let mut job = self.start(line);
        assert_eq!(job.wait().code(), Some(code), "{}\n{}", job.out(), job.err());
        (job.out(), job.err())
    }

    /// The verdict and the culprits that `analyze` gives.
    pub fn analyze(&self, paths: &str) -> (String, Vec<u64>) {
        let output = self.command(&format!("collscope analyze --json {paths}")).output().unwrap();
        let json: Value =
            serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"));
        let culprits = json["culprits"].as_array().unwrap().iter().filter_map(Value::as_u64);
        (json["verdict"].as_str().unwrap().to_owned(), culprits.collect())
    }

    /// The names in a folder, sorted.
    pub fn list(&self, folder: &str) -> Vec<String> {
        let entries = fs::read_dir(self.path(folder)).unwrap();
        let mut names: Vec<_> =
            entries.map(|e| e.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }

    /// The saved console in a folder.
    pub fn console(&self, folder: &str) -> String {
        let parts = self.list(folder).into_iter().filter(|name| name.starts_with("console"));
        parts.map(|name| fs::read_to_string(self.path(folder).join(name)).unwrap()).collect()
    }
}

/// Writes `./<name>`, a launcher whose ranks each do one of `parts`, and gives its command.
pub fn launcher(sandbox: &Sandbox, name: &str, parts: &[&str]) -> String {
    let rank = |(rank, part)| format!("RANK={rank} rank {part} &\n");
    let ranks: String = parts.iter().enumerate().map(rank).collect();
    let script =
        format!("export WORLD_SIZE={} COLLSCOPE_RUN_ID={name}\n{ranks}wait\n", parts.len());
    fs::write(sandbox.path(name), script).unwrap();
    format!("sh {name}")
}

/// Starts a `collscope run` for each rank, as srun would. `$RANK` in `flags` is the rank.
pub fn run_per_rank(sandbox: &Sandbox, flags: &str, parts: &[&str]) -> Vec<Running> {
    let size = parts.len();
    let start = |(rank, part)| {
        let variables = format!("export RANK={rank} WORLD_SIZE={size} COLLSCOPE_RUN_ID=job");
        sandbox.start(&format!("{variables}; exec collscope run {flags} -- rank {part}"))
    };
    parts.iter().enumerate().map(start).collect()
}

/// Dropped, its whole process group is killed.
pub struct Running {
    pub child: Child,
    pub out: PathBuf,
    pub err: PathBuf,
}

impl Running {
    pub fn out(&self) -> String {
        fs::read_to_string(&self.out).unwrap()
    }

    pub fn err(&self) -> String {
        fs::read_to_string(&self.err).unwrap()
    }

    /// Waits for a text on either stream.
    #[track_caller]
    pub fn expect(&self, text: &str) {
        wait_until(text, || self.out().contains(text) || self.err().contains(text));
    }

    pub fn signal(&self, signal: i32) {
        // SAFETY: takes no pointers.
        unsafe { libc::kill(self.child.id() as i32, signal) };
    }

    pub fn signal_group(&self, signal: i32) {
        // SAFETY: takes no pointers.
        unsafe { libc::kill(-(self.child.id() as i32), signal) };
    }

    #[track_caller]
    pub fn wait(&mut self) -> ExitStatus {
        drop(self.child.stdin.take());
        wait_until("the job's end", || self.child.try_wait().unwrap().is_some());
        self.child.wait().unwrap()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if thread::panicking() {
            eprintln!("{:.2000}\n{:.4000}", self.out(), self.err());
        }
        self.signal_group(libc::SIGKILL);
        let _ = self.child.wait();
    }
}
