//! Every line that says something about a failure, and every prefix that says who is speaking.
//!
//! To teach collscope a launcher or an error, add a row. [`template`](super::template) explains the
//! notation. The first row that matches a line holds, so the specific ones come first. The tests
//! run each row's example, and check that no form is hidden by an earlier row.

use collscope_model::job::ObservationKind::{self, *};

use Meaning::*;

/// What a line means.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Meaning {
    /// It shows this of the process that prints it.
    Says(ObservationKind),
    /// The same, and the process does not survive it.
    Dies(ObservationKind),
    /// The same, and the process goes on.
    Warns(ObservationKind),
    /// A launcher, a scheduler or the kernel reports this of the process that the line names.
    Reports(ObservationKind),
    /// The process that prints it is dying of `{signal}`.
    Crashes,
    /// The process that it names ended with `{code}` or `{signal}`.
    Ended,
    /// The same, from a launcher that has just stopped its other workers.
    EndedFirst,
    /// The lines that follow are about the process that it names, or else about the last speaker.
    Introduces,
    /// The speaker has `{place}` in a communicator of `{size}` ranks.
    Joins,
    /// `{peer}` is the address of the speaker's host.
    HasAddress,
    /// A launcher is starting the job, perhaps not for the first time.
    Launches,
    /// The traceback that follows did not end its process.
    Ignores,
    /// The exception that follows was raised while the last one was handled.
    Chains,
    /// It looks like a failure, but is none or only repeats one.
    Harmless,
}

/// One kind of line.
#[derive(Debug)]
pub struct Pattern {
    pub meaning: Meaning,
    /// Its forms. A log is searched for the longest run of words in each. One that starts with `+`
    /// is too plain for that: it counts only in an exception, or just after another row's line.
    pub forms: &'static [&'static str],
    /// A line that it must match.
    #[cfg_attr(not(test), expect(dead_code))]
    pub example: &'static str,
    /// What to do if this is the cause. Without it, the advice is that of the cause's kind.
    pub advice: Option<&'static str>,
}

const fn row(meaning: Meaning, forms: &'static [&'static str], example: &'static str) -> Pattern {
    Pattern { meaning, forms, example, advice: None }
}

impl Pattern {
    const fn advice(self, advice: &'static str) -> Self {
        Self { advice: Some(advice), ..self }
    }
}

/// What launchers and loggers put before a line, in any order and number. A prefix that ends in a
/// space needs that space; after the others, one is dropped if it is there.
#[rustfmt::skip]
pub const PREFIXES: &[&str] = &[
    "^[rank{rank}]:", "^[rank{rank}[]:",                            // PyTorch
    "^[default{local}]:", "^[trainer{local}]:", "^[{host}:{local}]:", // torchrun --tee
    "^{task}: ",                                                    // srun --label
    "^[{n},{task}]<{word}>:", "^[{word}@{n},{task}]<{word}>:",      // Open MPI's --tag-output
    "^[{task}]<{word}>:", "^[{task}] ",                             // horovodrun; MPICH's -l
    "^[{host}:{pid}] ", "^[{host}:{pid}:{n}:{n}] ", "^[{host}:{pid} :{n}:{n}] ", // Open MPI; UCX
    "^{host}:{pid}:{n} [{n}] ",                                     // NCCL
    "^(VllmWorker rank={rank} pid={pid}) ", "^(VllmWorker TP{rank} pid={pid}) ", // vLLM
    "^(Worker_TP{rank} pid={pid}) ", "^(Worker_TP{rank}_EP{n} pid={pid}) ",
    "^({text} pid={pid}) ", "^({text} pid={pid}, ip={host}) ",      // Ray
    "^(pid={pid}) ", "^(pid={pid}, ip={host}) ",
    "^[pod/{host}/{word}] ", "^{date}T{clock}Z ",                   // kubectl --prefix, --timestamps
    "^{host} | ", "^{host}: ",                                      // docker compose; pdsh
    "^[{level}{date} {clock} {word}:{n}]", "^[{level} {word}:{n}]", // c10's log
    "^{level}{date} {clock} {id} {text}:{n}]",                      // PyTorch's Python log
    "^{level} {date} {clock} [{word}:{n}]", "^[{date} {clock} TP{task}]", // vLLM's and SGLang's
    "^[{date} {clock}]", "^{date} {clock} ", "^[{date}T{clock}]",   // anyone's
    "^{word} {n} {clock} {host} kernel:", "^[{n}.{n}] ",            // the kernel's
    "^[{level}]", "^{level}:{word}:", "^{level} ",
];

const HARDWARE: &str = "this is a hardware fault: take the host out of the job, and have its GPU \
    checked (nvidia-smi -q, and Xid lines in dmesg)";
const INTERFACE: &str = "check that the hosts reach each other on the interface in use, and choose \
    it with NCCL_SOCKET_IFNAME, NCCL_IB_HCA or GLOO_SOCKET_IFNAME";

#[rustfmt::skip]
pub static PATTERNS: &[Pattern] = &[
    // Python
    row(Ignores, &["Exception ignored ", "--- Logging error ---", "Error in atexit._run_exitfuncs"],
        "Exception ignored in: <function Loader.__del__ at 0x7f52c81d6a70>"),
    row(Chains, &["+^During handling of the above exception", "+^The above exception was the direct"],
        "During handling of the above exception, another exception occurred:"),
    row(Reports(Cancelled), &["+^KeyboardInterrupt"], "KeyboardInterrupt"),
    row(Crashes, &["Fatal Python error: {signal}"], "Fatal Python error: Segmentation fault"),

    // collscope's watchdog
    row(Warns(Timeout), &["collscope: timeout on rank {rank}, "],
        "collscope: timeout on rank 3, mpi communicator \"world\": barrier #7 timed out after 600 s"),

    // collscope run
    row(Ended, &["collscope: rank {rank} (host {host}, pid {pid}) exited with code {code}",
        "collscope: rank {rank} (host {host}, pid {pid}) was killed by signal {signal}",
        "collscope: the command (*) exited with code {code}",
        "collscope: the command (*) was killed by signal {signal}"],
        "collscope: rank 3 (host node1, pid 4121) was killed by signal 11"),
    row(Reports(Stopped), &["collscope: rank {rank} (host {host}, pid {pid}) was told to stop",
        "collscope: the command (*) was told to stop, because the job hung"],
        "collscope: rank 3 (host node1, pid 4121) was told to stop"),
    row(Reports(Cancelled), &["collscope: the command (*) was told to stop"],
        "collscope: the command (host node1, pid 4100) was told to stop"),

    // torchrun
    row(Launches, &["Setting OMP_NUM_THREADS environment variable", "will restart worker group"],
        "[default] Worker group FAILED. 2/3 attempts left; will restart worker group"),
    row(Reports(Stopped), &["Sending process {pid} closing signal", "Unable to shutdown process {pid} via"],
        "Sending process 23052 closing signal SIGTERM"),
    row(EndedFirst, &["failed (exitcode: {code}) local_rank: {local} (pid: {pid})"],
        "failed (exitcode: -11) local_rank: 2 (pid: 854395) of binary: /usr/bin/python"),
    row(Harmless, &["ChildFailedError", "Root Cause (first observed failure)", "+^error_file:"],
        "torch.distributed.elastic.multiprocessing.errors.ChildFailedError: "),
    row(Introduces, &["+^host : {host}", "rank : {rank} (local_rank: {local})"],
        "  rank      : 6 (local_rank: 2)"),
    row(Ended, &["+^exitcode : {code} (pid: {pid})", "Signal {signal} (*) received by PID {pid}"],
        "  exitcode  : -11 (pid: 854395)"),
    row(Reports(Cancelled), &["Received {signal} death signal", "SignalException: Process "],
        "Received Signals.SIGHUP death signal, shutting down workers"),

    // torch.multiprocessing, and launchers that use subprocess
    row(Introduces, &["-- Process {local} terminated with the following error"],
        "-- Process 1 terminated with the following error:"),
    row(Ended, &["process {local} terminated with signal {signal}", "process {local} terminated with exit code {code}"],
        "torch.multiprocessing.spawn.ProcessExitedException: process 1 terminated with signal SIGKILL"),
    row(Reports(Stopped), &["Terminating process {pid} via signal"],
        "Terminating process 4122 via signal SIGTERM"),
    row(Harmless, &["+ProcessRaisedException"], "torch.multiprocessing.spawn.ProcessRaisedException: "),
    row(Ended, &["+CalledProcessError: * died with <{signal}:", "+CalledProcessError: * non-zero exit status {code}"],
        "subprocess.CalledProcessError: Command '['python', 'a.py']' died with <Signals.SIGKILL: 9>."),

    // DeepSpeed. Its last line shows the last rank's command, whichever rank failed.
    row(Launches, &["WORLD INFO DICT"], "[launch.py:139:main] WORLD INFO DICT: {'localhost': [0, 1]}"),
    row(Reports(Started), &["num_local_procs={size}, node_rank={node}",
        "process {pid} spawned with command: *--local_rank={local}"],
        "process 690705 spawned with command: ['python', '-u', 'train.py', '--local_rank=1']"),
    row(Reports(Exit(0)), &["Process {pid} exits successfully"], "Process 690705 exits successfully."),
    row(Ended, &["exits with return code = {code}"],
        "['python', 'train.py', '--local_rank=3'] exits with return code = -11"),

    // Lightning
    row(Says(Started), &["GLOBAL_RANK: {rank}, MEMBER: {n}/{size}"],
        "Initializing distributed: GLOBAL_RANK: 2, MEMBER: 3/4"),
    row(Ended, &["[rank: {rank}] Child process with PID {pid} terminated with code {code}"],
        "[rank: 2] Child process with PID 784072 terminated with code -9. Forcefully terminating"),

    // Ray. The causes that it lists for a dead worker are the same whatever happened.
    row(Reports(HostOutOfMemory), &["Memory on the node (IP: {host}, *pid={pid}",
        "killed due to the node running low on memory", "killed due to memory pressure (OOM)"],
        "ray.exceptions.OutOfMemoryError: Task was killed due to the node running low on memory."),
    row(Reports(Died), &["Worker IP address: {host} *Worker PID: {pid} Worker exit type: SYSTEM_ERROR",
        "The actor died unexpectedly"],
        "A worker died. Worker IP address: 10.0.1.75 Worker port: 1 Worker PID: 207258 Worker exit type: SYSTEM_ERROR"),
    row(Introduces, &["ray::*(pid={pid}, ip={host}, actor_id=", "+ray::*(pid={pid}, ip={host}"],
        "ray.exceptions.RayTaskError(KeyError): ray::Worker.step() (pid=20877, ip=172.26.255.4, actor_id=09f)"),

    // vLLM
    row(Says(Started), &["rank {rank} in world size {size} is assigned as"],
        "rank 2 in world size 4 is assigned as DP rank 0, PP rank 0, TP rank 2"),
    row(Reports(Died), &["Worker proc VllmWorker-{rank} died unexpectedly"],
        "Worker proc VllmWorker-2 died unexpectedly, shutting down executor."),
    row(Ended, &["VllmWorkerProcess pid {pid} died, exit code: {code}"],
        "Worker VllmWorkerProcess pid 812 died, exit code: -9"),
    row(Harmless, &["+EngineDeadError", "+See stack trace for root cause", "+Engine core initialization failed",
        "+Worker failed with error", "+Engine process failed to start", "+^RuntimeError: cancelled"],
        "RuntimeError: Engine core initialization failed. See root cause above."),

    // Slurm, Kubernetes, the kernel and the shell
    row(Reports(HostOutOfMemory), &["srun: error: {host}: task {tasks}: Out Of Memory",
        "srun: error: {host}: tasks {tasks}: Out Of Memory", " oom_kill event", " oom-kill event",
        "Exceeded job memory limit", "ut of memory: Killed process {pid}", "Out of memory: Kill process {pid}",
        "+OOMKilled"],
        "srun: error: gpu-22: task 4: Out Of Memory"),
    row(Reports(Stopped), &["srun: error: {host}: task {tasks}: Terminated", "srun: error: {host}: tasks {tasks}: Terminated"],
        "srun: error: n2: tasks 2-3: Terminated"),
    row(Ended, &["srun: error: {host}: task {tasks}: Exited with exit code {code}",
        "srun: error: {host}: tasks {tasks}: Exited with exit code {code}",
        "srun: error: {host}: task {tasks}: {signal}", "srun: error: {host}: tasks {tasks}: {signal}"],
        "srun: error: gpu-22: tasks 3,5: Aborted (core dumped)"),
    row(Reports(Scheduler), &["CANCELLED AT *DUE TO TIME LIMIT", "PBS: job killed: walltime", "TERM_RUNLIMIT"],
        "slurmstepd: error: *** JOB 441 ON cn101 CANCELLED AT 2025-03-30T23:58:00 DUE TO TIME LIMIT ***")
        .advice("ask for more time, or save a checkpoint and requeue before the limit"),
    row(Reports(Scheduler), &["CANCELLED AT *DUE TO NODE FAILURE", "srun: error: Node failure on {host}"],
        "srun: error: Node failure on cn7")
        .advice("find the node with `sacct -j JOB -o nodelist,state` and `sinfo -R`, and run again without it"),
    row(Reports(Cancelled), &["CANCELLED AT *DUE TO TASK FAILURE", "srun: Terminating "],
        "srun: Terminating StepId=6012.0"),
    row(Reports(Scheduler), &["CANCELLED AT *DUE TO PREEMPTION", "CANCELLED AT *DUE TO JOB REQUEUE", "JOB {n} ON {word} CANCELLED AT"],
        "slurmstepd: error: *** JOB 441 ON cn101 CANCELLED AT 2025-03-30T23:58:00 DUE TO PREEMPTION ***"),
    row(Reports(Cancelled), &[" CANCELLED AT "],
        "slurmstepd: error: *** STEP 6012.0 ON n1 CANCELLED AT 2025-01-17T09:10:01 ***"),
    row(Reports(GpuError), &["NVRM: Xid (PCI:{bus}): 79,", "NVRM: Xid (PCI:{bus}): 48,", "NVRM: Xid (PCI:{bus}): 74,",
        "NVRM: Xid (PCI:{bus}): 95,", "NVRM: Xid (PCI:{bus}): 119,", "GPU has fallen off the bus"],
        "NVRM: Xid (PCI:0000:a1:00): 79, pid=4121, GPU has fallen off the bus.")
        .advice(HARDWARE),
    row(Reports(GpuError), &["NVRM: Xid (*): 13, pid={pid}", "NVRM: Xid (*): 31, pid={pid}"],
        "NVRM: Xid (PCI:0000:18:00): 31, pid=33750, Ch 00000039, intr 00000000. MMU Fault"),
    row(Ended, &["+: line {n}: {pid} {signal}", "+^{signal} (core dumped)"],
        "./launch.sh: line 4: 784070 Killed                  python fit.py"),
    row(Reports(Signal(9)), &["+^Killed$"], "Killed"),

    // Open MPI, MPICH and Intel MPI. The process that MPICH shows with code 9 is one that it killed.
    row(Ended, &["noticed that process rank {task} with PID {n} on node {host} exited on signal {signal}",
        "+^Exit code: {code}", "+^= KILLED BY SIGNAL: {signal}"],
        "mpirun noticed that process rank 2 with PID 0 on node vm exited on signal 11 (Segmentation fault)."),
    row(Reports(Died), &["has exited due to process rank {task} with PID"],
        "mpirun has exited due to process rank 2 with PID 0 on")
        .advice("see why it left without calling MPI_Finalize"),
    row(Introduces, &["Process name: [*,{task}]$", "= RANK {task} PID {pid} RUNNING AT {host}"],
        "  Process name: [[11198,1],2]"),
    row(Ended, &["TERMINATED WITH THE EXIT STRING: *(signal {signal})"],
        "YOUR APPLICATION TERMINATED WITH THE EXIT STRING: Segmentation fault (signal 11)"),
    row(Reports(Died), &["BAD TERMINATION OF ONE OF YOUR"], "=   BAD TERMINATION OF ONE OF YOUR APPLICATION PROCESSES"),
    row(Harmless, &["Process received signal"], "[vm:17929] *** Process received signal ***"),
    row(Crashes, &["+^Signal: {signal}", "Caught signal {signal} (", "Program received signal {signal}:"],
        "[vm:18001:0:18001] Caught signal 11 (Segmentation fault: address not mapped to object)"),
    row(Says(Started), &["reported by process [{n},{task}]"], "[vm:18431] *** reported by process [722534401,2]"),
    row(Dies(PeerLost), &["Fatal error in *Other MPI error", "mca_btl_tcp_frag_recv: readv failed"],
        "Abort(1615247) on node 1 (rank 1 in comm 0): Fatal error in PMPI_Bcast: Other MPI error, error stack:"),
    row(Dies(Mismatch), &["MPI_ERR_TRUNCATE", "Fatal error in *Message truncated"],
        "[vm:18431] *** MPI_ERR_TRUNCATE: message truncated")
        .advice("compare the counts and datatypes that the sender and the receiver pass"),
    row(Reports(Exception), &["MPI_ABORT was invoked on rank {task} in communicator MPI_COMM_WORLD",
        "MPI_ABORT was invoked on rank ", "on node {task} (rank {n} in comm {n}): Fatal error in ",
        "application called MPI_Abort(*) - process {task}"],
        "Abort(7) on node 2 (rank 2 in comm 0): application called MPI_Abort(MPI_COMM_WORLD, 7) - process 2")
        .advice("read what it printed just before it aborted the job"),
    row(Dies(Exception), &["An error occurred in MPI_", "+ MPI_ERR_{word}: "], "[vm:18431] *** MPI_ERR_RANK: invalid rank"),

    // Memory. A size beyond any GPU is what an aborted collective left in a buffer.
    row(Says(PeerLost), &["Tried to allocate more than 1EB"],
        "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate more than 1EB memory."),
    row(Says(GpuOutOfMemory), &["CUDA out of memory", "HIP out of memory", "XPU out of memory", "NPU out of memory",
        "CUDA error: out of memory", "HIP error: out of memory", "Cuda failure *'out of memory'",
        "Failed to CUDA calloc", "CUBLAS_STATUS_ALLOC_FAILED", "CUDNN_STATUS_ALLOC_FAILED", "cudaErrorMemoryAllocation",
        "CUDA_ERROR_OUT_OF_MEMORY", "RESOURCE_EXHAUSTED: Out of memory", "+OutOfMemoryError", "+[CUDA]: out of memory"],
        "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.34 GiB."),
    row(Says(SharedMemory), &["DataLoader worker *killed by signal: Bus error", "Unexpected bus error encountered in worker",
        "unable to write to file </torch_", "unable to allocate shared memory", "failed to extend /dev/shm/",
        "Error while creating shared memory segment", "Call to posix_fallocate failed"],
        "NCCL WARN Error: failed to extend /dev/shm/nccl-Qm2x8L to 9637892 bytes"),
    row(Says(PeerLost), &["+DataLoader worker *killed by signal: Terminated"],
        "RuntimeError: DataLoader worker (pid 704114) is killed by signal: Terminated."),
    row(Says(HostOutOfMemory), &["+DataLoader worker *killed by signal: Killed"],
        "RuntimeError: DataLoader worker (pid 704114) is killed by signal: Killed.")
        .advice("a loader was killed, most likely for memory: confirm it with `dmesg`, then use fewer workers or ask for more"),
    row(Says(HostOutOfMemory), &["DefaultCPUAllocator: can't allocate memory", "DefaultCPUAllocator: not enough memory",
        "std::bad_alloc", "+MemoryError", "+[Errno 12] Cannot allocate memory"],
        "RuntimeError: [enforce fail at alloc_cpu.cpp:127] err == 0. DefaultCPUAllocator: can't allocate memory"),

    // GPUs
    row(Harmless, &["driver shutting down"], "CUDA error: driver shutting down"),
    row(Says(PeerLost), &["peer GPU memory over nvlink"],
        "CUDA error: Invalid access of peer GPU memory over nvlink or a hardware error"),
    row(Says(GpuError), &["uncorrectable ECC error", "uncorrectable NVLink error", "HW Exception by GPU node"],
        "RuntimeError: CUDA error: uncorrectable ECC error encountered")
        .advice(HARDWARE),
    row(Says(Exception), &["CUDA error: invalid device ordinal"], "RuntimeError: CUDA error: invalid device ordinal")
        .advice("start no more ranks on a host than it has visible GPUs, and pick the device by the local rank"),
    row(Says(GpuError), &["device-side assert triggered", "], thread: [*] Assertion "],
        "Loss.cu:250: nll_loss: block: [0,0,0], thread: [3,0,0] Assertion `t >= 0 && t < n_classes` failed.")
        .advice("look for an index or a label out of range in that rank's batch; CUDA_LAUNCH_BLOCKING=1 shows the line"),
    row(Says(GpuError), &["CUDA error: ", "HIP error: ", "an illegal memory access", "Cuda failure ",
        "Memory access fault by GPU", "+cuDNN error: ", "+Triton Error [CUDA]"],
        "Process group watchdog thread terminated with exception: CUDA error: unspecified launch failure"),

    // PyTorch's process groups
    row(Says(Timeout), &["[Rank {place}] Watchdog caught collective operation timeout: WorkNCCL(OpType={call},* ran for {id}",
        "[Rank {place}] Watchdog caught collective operation timeout:* ran for {id}",
        "Watchdog caught collective operation timeout", "Caught collective operation timeout", "timed out in blocking wait",
        "Timeout at NCCL work", "] Operation timed out after ", "Aborting process on rank {n} due to timeout"],
        "[Rank 2] Watchdog caught collective operation timeout: WorkNCCL(OpType=ALLREDUCE, Timeout(ms)=1800000) ran for 1800846"),
    row(Says(Blocked), &["Rank {place}] ProcessGroupNCCL's watchdog got stuck", "watchdog got stuck for", "Heartbeat monitor timed out"],
        "[PG ID 0 PG GUID 0(default_pg) Rank 2] ProcessGroupNCCL's watchdog got stuck for 480 seconds"),
    row(Says(Timeout), &["[Rank {place}]: Ranks {absent} failed to pass monitoredBarrier",
        "[Rank {place}]: Rank {absent} failed to pass monitoredBarrier",
        "Rank {absent} failed to pass monitoredBarrier", "Rank {place} successfully reached monitoredBarrier",
        "Timed out waiting {n}ms for ", "+Application timeout caused pair closure", "+RPC call to {word} timed out"],
        "RuntimeError: [Rank 0]: Ranks 4, 5 failed to pass monitoredBarrier in 120000 ms"),
    row(Says(Mismatch), &["Rank {place} is running collective: CollectiveFingerPrint({call}, but Rank",
        "Rank {place} is running inconsistent collective: CollectiveFingerPrint({call}",
        "Detected mismatch between collectives on ranks", "op.preamble.length <= op.nbytes",
        "Received data size doesn't match expected size", "Message truncated : received "],
        "Rank 2 is running collective: CollectiveFingerPrint(OpType=BARRIER), but Rank 0 is running collective"),
    row(Says(Mismatch), &["+DDP expects same model across all ranks", "+appears not to match sizes of the same param"],
        "RuntimeError: DDP expects same model across all ranks, but Rank 1 has 8 params, while rank 0 has inconsistent 9")
        .advice("build the same model on every rank before wrapping it"),

    // The start of the job
    row(Says(PeerLost), &["ncclUniqueId from [*got error: Connection ", "ncclUniqueId from [*got error: Broken pipe",
        "ncclUniqueId from [*got error: failed to recv", "ncclUniqueId from [*got error: Failed to recv"],
        "DistBackendError: [3] is setting up NCCL communicator and retrieving ncclUniqueId from [0] via c10d got error: Connection reset by peer"),
    row(Says(Rendezvous), &["[{place}] is setting up NCCL communicator and {word} ncclUniqueId from [{absent}]"],
        "DistBackendError: [3] is setting up NCCL communicator and retrieving ncclUniqueId from [0] via c10d got error: wait timeout")
        .advice("see what the group's first rank does before its first collective; if that is meant to take long, raise the timeout"),
    row(Says(Rendezvous), &["The server socket has failed to listen", "+RuntimeError: Address already in use"],
        "torch.distributed.DistNetworkError: The server socket has failed to listen on any local network address.")
        .advice("choose a free port with --master-port or MASTER_PORT, or end the earlier job that still holds it"),
    row(Says(Rendezvous), &["Gloo connectFullMesh failed"], "RuntimeError: Gloo connectFullMesh failed with Connection refused")
        .advice(INTERFACE),
    row(Says(Rendezvous), &["seconds waiting for clients", "The client socket has timed out", "Timed out initializing process group",
        "+The client socket has failed to connect", "+RendezvousTimeoutError", "+RendezvousConnectionError", "+DistStoreError",
        "+wait timeout after ", "+Socket Timeout", "+connect() timed out"],
        "torch.distributed.DistStoreError: Timed out after 601 seconds waiting for clients. 3/4 clients joined."),

    // NCCL and gloo
    row(Joins, &[" rank {place} nranks {size} cudaDev *busId {bus} *Init COMPLETE",
        " rank {place} nranks {size} cudaDev *busId {bus} *- Init START", " rank {place} nranks {size} cudaDev *Init COMPLETE"],
        "n1:762094:762234 [0] NCCL INFO comm 0x55 rank 0 nranks 4 cudaDev 0 busId 18000 - Init COMPLETE"),
    row(HasAddress, &["NCCL INFO Bootstrap*Using *:{peer}<", "NET/IB : Using *OOB *:{peer}<"],
        "n1:33753:33893 [0] NCCL INFO Bootstrap : Using eth0:10.40.0.11<0>"),
    row(Harmless, &["+^ncclRemoteError:", "+^ncclSystemError:", "+^ncclInternalError:", "+^ncclUnhandledCudaError:",
        "+^ncclInvalidUsage:", "+^ncclInvalidArgument:"],
        "ncclRemoteError: A call failed possibly due to a network error or a remote process exiting prematurely."),
    row(Introduces, &["+^Last error:"], "Last error:"),
    row(Says(LinkError), &["Got completion from peer {peer}", "Got completion with error", "Request completed with error",
        "Got async event : port error", "Got async error event: port error", "async fatal event", "Transport retry count exceeded"],
        "NCCL WARN NET/IB : Got completion from peer 10.40.0.12<40444> with status=12 opcode=0 len=0 vendor err 129"),
    row(Says(LinkError), &["Call to ibv_modify_qp failed", "socketStartConnect: *No route to host", "socketStartConnect: *timed out",
        "socketStartConnect: *Network is unreachable", "socketStartConnect: *Software caused connection abort",
        "socketPollConnect: *No route to host", "socketPollConnect: *timed out", "no socket interface found",
        "NCCL WARN Connect to *No route to host", "NCCL WARN Connect to *timed out"],
        "NCCL WARN socketStartConnect: Connect to 10.0.0.2<45763> failed : No route to host")
        .advice(INTERFACE),
    row(Says(LinkError), &["Call to ibv_reg_mr", "Call to ibv_create_cq failed", "Call to ibv_create_qp failed"],
        "NCCL WARN Call to ibv_reg_mr_iova2 failed with error Cannot allocate memory")
        .advice("raise the limit on locked memory (ulimit -l unlimited; in Docker, --ulimit memlock=-1)"),
    row(Says(PeerLost), &["\"should dump\" flag on TCPStore"], "Failed to check the \"should dump\" flag on TCPStore")
        .advice("the store is gone: read the log of rank 0's host, where it ran"),
    row(Says(PeerLost), &["Connection closed by remote peer {peer}", "Call to recv from {peer}", "Connection closed by peer [{peer}]",
        "Connection closed by peer", "Read error [*Connection reset by peer", "+gloo/transport/", "remote process exited or there was a network error",
        "NCCL communicator was aborted", "Socket recv failed while polling", "socketStartConnect: *Connection refused",
        "+DistNetworkError", "+RendezvousClosedError", "+RuntimeError: Connection reset by peer",
        "+RuntimeError: Broken pipe"],
        "NCCL WARN socketProgress: Connection closed by remote peer spot-c.internal<40674>"),
    row(Says(LibraryError), &["Duplicate GPU detected"],
        "NCCL WARN Duplicate GPU detected : rank 0 and rank 1 both on CUDA device 18000")
        .advice("give each rank a GPU of its own: call torch.cuda.set_device(LOCAL_RANK) before the first collective"),
    row(Says(LibraryError), &["NCCL error in: ", "raised the following async exception", "nccl hit async error", "+NCCL error", "+NCCL Error", "+DistBackendError"],
        "torch.distributed.DistBackendError: NCCL error in: ProcessGroupNCCL.cpp:1333, unhandled system error"),

    // C, C++ and Rust
    row(Harmless, &["terminate called after throwing"], "terminate called after throwing an instance of 'std::runtime_error'"),
    row(Says(Exception), &["+^what(): ", "' panicked at ", ") panicked at ", "Fortran runtime error: "],
        "  what():  vector::_M_range_check"),
    row(Dies(Signal(6)), &[": Assertion `*' failed", "double free or corruption", "free(): invalid ", "stack smashing detected"],
        "solver: solver.c:13: main: Assertion `x < 0' failed."),
];

/// Words that are looked for beside those of the rows: what starts a traceback, or ends one that
/// has lost its start, and what a shell says of a process that a signal ended.
pub const LANDMARKS: &[&str] =
    &[TRACEBACK, "Error: ", "Killed", "(core dumped)", "Segmentation fault"];

pub const TRACEBACK: &str = "Traceback (most recent call last)";
