//! The calls that processes made to NCCL or RCCL, whichever kind of log recorded them.
//!
//! A log names a communicator by a pointer, which means nothing outside its process. So the processes
//! are sorted into runs (`runs`), each process's pointers are followed through their lives (`handles`),
//! the processes' communicators and ranks are matched (`identity`), and the job is built
//! (`assemble`).

mod assemble;
mod binding;
mod handles;
mod identity;
mod runs;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

use collscope_model::job::{Call, JobBuilder, Source, Time};
use collscope_model::{DType, Job, OpKind, ReduceOp};
use rustc_hash::FxHashSet;

use super::files::File;
use super::limits::MAX_RANKS;

/// What one file holds of one process.
#[derive(Debug, Default)]
pub struct Process {
    pub path: PathBuf,
    pub modified: Option<SystemTime>,
    /// Its first and last line, where it shares the file with other processes.
    pub lines: Option<(u64, u64)>,
    pub host: Option<Arc<str>>,
    pub pid: Option<u32>,
    /// The number that the launcher put before its lines.
    pub label: Option<u32>,
    pub records: Vec<Record>,
    pub ending: Ending,
    /// The log shows where groups begin and end.
    pub shows_groups: bool,
}

impl Process {
    pub fn new(file: &File) -> Self {
        Self { path: file.path.clone(), modified: file.modified, ..Self::default() }
    }

    fn inits(&self) -> impl Iterator<Item = &Init> {
        self.records.iter().filter_map(|record| match &record.what {
            What::Init(init) => Some(&**init),
            _ => None,
        })
    }
}

/// How a process's record ends.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Ending {
    /// With its last call so far.
    #[default]
    Open,
    /// With the mark of a clean exit.
    Exited,
    /// Without that mark, in a format that has one.
    NotExited,
    /// Before its last call: the rest is lost.
    Cut,
}

/// One call.
#[derive(Clone, Debug, PartialEq)]
pub struct Record {
    pub time: Option<Time>,
    pub thread: Option<u64>,
    pub what: What,
}

/// What a call was. `comm`, `parent` and `child` are pointers.
#[derive(Clone, Debug, PartialEq)]
pub enum What {
    Op(Op),
    Init(Box<Init>),
    /// A request to split, which says nothing yet of the part's size.
    Split {
        parent: u64,
        color: Option<i64>,
        key: i64,
        child: Option<u64>,
    },
    /// `returned`: it was logged when it was over, not when it began.
    Destroy {
        comm: u64,
        returned: bool,
    },
    Abort {
        comm: u64,
    },
    Register {
        comm: u64,
        address: u64,
        bytes: u64,
        handle: u64,
    },
    Deregister {
        comm: u64,
        handle: u64,
    },
    GroupStart,
    GroupEnd,
    Other(Box<str>),
}

/// A call that moves data.
#[derive(Clone, Debug, PartialEq)]
pub struct Op {
    pub call: Arc<Call>,
    pub comm: u64,
    pub size: Option<u32>,
    /// The caller's place in the communicator.
    pub rank: Option<u32>,
    pub device: Option<u32>,
    pub op_count: Option<u64>,
    /// How many calls of its group came before it, where the log says.
    pub task: Option<u32>,
}

/// The start or the end of a communicator's creation.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Init {
    pub comm: Option<u64>,
    /// The same on all its ranks.
    pub id: Option<u64>,
    pub size: u32,
    pub rank: u32,
    pub device: Option<u32>,
    /// Names the device on its host, whichever devices the process may see.
    pub bus: Option<u64>,
    /// The log shows that it began, and will show if it ends.
    pub unfinished: bool,
    pub split: Option<SplitFrom>,
}

/// How a communicator came from another.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SplitFrom {
    pub parent: u64,
    /// Which of the parent's splits it was.
    pub count: Option<u64>,
    pub color: i64,
    pub key: i64,
}

/// A communicator's size, if the number can be one.
pub fn size(number: i64) -> Option<u32> {
    u32::try_from(number).ok().filter(|size| (1..=MAX_RANKS).contains(size))
}

/// A rank or a device, if the number can be one.
pub fn index(number: i64) -> Option<u32> {
    u32::try_from(number).ok().filter(|&index| index < MAX_RANKS)
}

/// A call from NCCL's arguments. It logs them all, whether or not the op uses them.
pub fn call(kind: OpKind, count: Option<u64>, [datatype, op, root]: [Option<i64>; 3]) -> Call {
    let code = |number: Option<i64>| u8::try_from(number?).ok();
    let mut call = Call::new(kind);
    call.count = count;
    call.dtype = code(datatype).filter(|&code| code <= 11).and_then(DType::from_code);
    call.reduction = code(op).and_then(ReduceOp::from_code).filter(|_| kind.reduces());
    call.peer = root.and_then(index).filter(|_| kind.has_root() || kind.is_p2p());
    call
}

/// Keeps one copy of each call.
#[derive(Default)]
pub struct Calls(FxHashSet<Arc<Call>>);

impl Calls {
    pub fn share(&mut self, call: Call) -> Arc<Call> {
        if let Some(known) = self.0.get(&call) {
            return known.clone();
        }
        let call = Arc::new(call);
        self.0.insert(call.clone());
        call
    }
}

/// A job for each run among the processes, newest first.
pub fn jobs(processes: Vec<Process>, source: Source) -> Vec<Job> {
    let is_unreadable =
        |process: &&Process| process.ending == Ending::Cut && process.records.is_empty();
    let unreadable = processes.iter().filter(is_unreadable).count();
    let job = |processes: Vec<Process>| {
        let mut job = JobBuilder::default();
        (0..unreadable).for_each(|_| job.add_unattributed_file());
        let mut locals: Vec<_> = processes.into_iter().map(handles::follow).collect();
        binding::bind(&mut locals);
        let plan = identity::plan(&locals);
        assemble::add(locals, &plan, source, &mut job);
        job.finish()
    };
    runs::split(processes).into_iter().map(job).collect()
}
