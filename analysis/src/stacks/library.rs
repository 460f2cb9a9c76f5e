//! Tells the user's frames from the libraries'.

use collscope_model::job::{Stack, StackFrame, ThreadRole};

/// Where Python keeps what is installed.
pub(super) const PACKAGE_FOLDERS: [&str; 2] = ["/site-packages/", "/dist-packages/"];
const PYTHON_OWN: [&str; 5] =
    ["/lib/python3", "/lib64/python3", "<frozen ", "/torchinductor_", "/collscope/_"];

/// How the names of the system's and the communication libraries' files begin. A program that a
/// distribution installs in `/usr/lib` is still the user's.
const LIBRARY_FILES: &[&str] = &[
    "ld-linux",
    "linux-vdso",
    "libc.so",
    "libc-2",
    "libm.so",
    "libdl",
    "libpthread",
    "librt",
    "libstdc++",
    "libgcc",
    "libgfortran",
    "libgomp",
    "libomp",
    "libiomp",
    "libevent",
    "libmpi",
    "libopen-pal",
    "libopen-rte",
    "libpmi",
    "mca_",
    "libmca_",
    "libucp",
    "libucs",
    "libuct",
    "libucc",
    "libhcoll",
    "libfabric",
    "libpsm",
    "libibverbs",
    "libmlx",
    "libnccl",
    "librccl",
    "libcuda",
    "libamdhip",
    "libtorch",
    "libc10",
    "libgloo",
    "libpython",
    "libffi",
    "libcollscope",
];

/// What is linked into the user's own file: the languages' libraries, the start-up code, and ours.
const LIBRARY_FUNCTIONS: [&str; 8] =
    ["std::", "core::", "alloc::", "__gnu_cxx::", "collscope::", "collscope_", "_start", "__libc_"];

fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or_default()
}

pub(super) fn is_library(frame: &StackFrame) -> bool {
    let is_python_library =
        |path: &str| PACKAGE_FOLDERS.iter().chain(&PYTHON_OWN).any(|folder| path.contains(folder));
    let Some(address) = &frame.address else { return is_python_library(&frame.frame.file) };
    let function = frame.frame.function.as_deref().unwrap_or_default().trim_start_matches('<');
    is_python_library(&address.module)
        || LIBRARY_FILES.iter().any(|start| file_name(&address.module).starts_with(start))
        || LIBRARY_FUNCTIONS.iter().any(|start| function.starts_with(start))
        || ["/rustc/", "/usr/include/"].iter().any(|start| frame.frame.file.starts_with(start))
}

/// A stack without the interpreter's own machine code, and without the frames that a forked worker
/// inherited from its parent.
pub(super) fn relevant(stack: &Stack) -> Vec<&StackFrame> {
    let (native, python): (Vec<_>, Vec<_>) =
        stack.frames.iter().partition(|frame| frame.address.is_some());
    let is_interpreter = |frame: &StackFrame| {
        let name = frame.address.as_ref().map_or("", |address| file_name(&address.module));
        !python.is_empty() && name.trim_start_matches("lib").starts_with("python")
    };
    let is_inherited = |frame: &StackFrame| {
        stack.role == ThreadRole::Worker && frame.frame.file.ends_with("multiprocessing/process.py")
    };
    let native = native.into_iter().take_while(|frame| !is_interpreter(frame));
    native.chain(python.iter().copied().take_while(|frame| !is_inherited(frame))).collect()
}
