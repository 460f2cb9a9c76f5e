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

/// A stack without the frames that started a worker, or that it inherited from its parent.
pub(super) fn relevant(stack: &Stack) -> Vec<&StackFrame> {
    let is_start = |frame: &StackFrame| {
        let starters = ["multiprocessing/process.py", "<string>"];
        stack.role == ThreadRole::Worker
            && starters.iter().any(|end| frame.frame.file.ends_with(end))
    };
    stack.frames.iter().take_while(|frame| !is_start(frame)).collect()
}
