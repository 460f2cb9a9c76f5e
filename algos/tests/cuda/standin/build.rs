//! Compiles the stand-ins for the CUDA driver and for NCCL.
//!
//! They are not cargo targets, since cargo puts those on the library path, where they would
//! shadow a real driver. They go in a folder that is named for the hash of their sources.

use std::ffi::OsString;
use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;

const SOURCES: [&str; 4] = [
    "algos/tests/cuda/standin",
    "algos/tests/cuda",
    "algos/src/cuda/kernels",
    "profiler/src/gpu/kernels",
];

/// The folder that holds `libcuda.so`, and `nccl/libnccl.so.2` below it.
pub fn folder() -> PathBuf {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("a crate of the workspace");
    let sources = SOURCES.map(|folder| root.join(folder));
    let cache = Path::new(env!("CARGO_TARGET_TMPDIR")).join("cuda-standin");
    let folder = cache.join(format!("{:016x}", hash(&sources)));
    fs::create_dir_all(folder.join("nccl")).unwrap();
    let lock = File::create(cache.join("lock")).unwrap();
    lock.lock().unwrap();
    if !folder.join("built").exists() {
        let includes = sources.iter().map(|folder| format!("-I{}", folder.display()));
        compile(&sources[0].join("libcuda.cc"), &folder.join("libcuda.so"), includes);
        let messages = format!("-DSTANDIN_MESSAGES={:?}", message_folder());
        let flags = [messages, folder.join("libcuda.so").display().to_string()];
        compile(&sources[0].join("libnccl.cc"), &folder.join("nccl/libnccl.so.2"), flags);
    }
    // Its time tells scripts which folder is current.
    fs::write(folder.join("built"), "\n").unwrap();
    folder
}

/// Short enough to fit in a unique id, wherever the repository is.
fn message_folder() -> String {
    use std::os::unix::fs::MetadataExt;
    format!("/tmp/standin-nccl-{}", fs::metadata("/proc/self").unwrap().uid())
}

fn hash(folders: &[PathBuf]) -> u64 {
    let entries = folders.iter().flat_map(|folder| fs::read_dir(folder).unwrap());
    let mut files: Vec<_> = entries.map(|entry| entry.unwrap().path()).collect();
    files.retain(|file| {
        ["cc", "h", "cu", "cuh"].iter().any(|end| file.extension() == Some(end.as_ref()))
    });
    files.sort();
    let mut hasher = DefaultHasher::new();
    files.iter().for_each(|file| fs::read(file).unwrap().hash(&mut hasher));
    hasher.finish()
}

fn compile(source: &Path, library: &Path, flags: impl IntoIterator<Item = String>) {
    let compiler = std::env::var_os("CXX").unwrap_or_else(|| OsString::from("c++"));
    let name = library.file_name().unwrap().display();
    let output = Command::new(&compiler)
        .args(["-std=c++17", "-O1", "-shared", "-fPIC", "-pthread", "-fvisibility=hidden"])
        .args(["-fno-strict-aliasing", "-ffp-contract=off", "-w"])
        // The name lets a later `dlopen` by name find a copy that was loaded by its path.
        .arg(format!("-Wl,-soname,{name},-z,nodelete"))
        .arg(source)
        .args(flags)
        .arg("-o")
        .arg(library)
        .output()
        .unwrap_or_else(|error| panic!("the GPU tests need a C++ compiler, {compiler:?}: {error}"));
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}
