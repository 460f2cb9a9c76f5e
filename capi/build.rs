//! Names the library, keeps it in memory once it is loaded, and lays out the files that go beside it.

use std::path::{Path, PathBuf};
use std::{env, fs, io, os};

const LIBRARY: &str = "libcollscope.so";
const NCCL_PLUGIN: &str = "libnccl_profiler_collscope.so";

/// Each source, and its folder beside the library. They find each other by relative paths.
const BESIDE: [(&str, &str); 5] = [
    ("include/collscope.h", "include"),
    ("include/collscope.hpp", "include"),
    ("install/collscope.pc", "pkgconfig"),
    ("install/collscope-config.cmake", "cmake/collscope"),
    ("install/collscope-config-version.cmake", "cmake/collscope"),
];

fn main() {
    // NCCL closes the plugin with its last communicator and opens it again with the next. The
    // profiler's thread, its exit handler and the process's one record must outlive that.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,{LIBRARY}");
    println!("cargo::rerun-if-changed=build.rs");

    // A copy would be a second profiler in a process that loads both, so it is a link. Cargo runs
    // nothing after the linker, and tells a script only <profile>/build/<package>/out.
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("Cargo sets it"));
    let beside = out.ancestors().nth(3).expect("it is that deep");
    link(&beside.join(NCCL_PLUGIN), Path::new(LIBRARY));
    // `collscope run` finds the Python package there. Only a checkout has it.
    if let Ok(python) = Path::new("../python").canonicalize() {
        link(&beside.join("python"), &python);
    }
    for (source, folder) in BESIDE {
        println!("cargo::rerun-if-changed={source}");
        if let Err(error) = install(Path::new(source), &beside.join(folder)) {
            println!("cargo::warning=cannot put {source} beside {LIBRARY}: {error}");
        }
    }
}

fn link(link: &Path, to: &Path) {
    let _ = fs::remove_file(link);
    if let Err(error) = os::unix::fs::symlink(to, link) {
        println!("cargo::warning=cannot link {} to {}: {error}", link.display(), to.display());
    }
}

fn install(source: &Path, folder: &Path) -> io::Result<()> {
    let text = fs::read_to_string(source)?.replace("@VERSION@", env!("CARGO_PKG_VERSION"));
    fs::create_dir_all(folder)?;
    fs::write(folder.join(source.file_name().expect("it is a file")), text)
}
