//! Names the library, keeps it in memory once it is loaded, and gives it the NCCL plugin's name too.

use std::path::PathBuf;
use std::{env, fs, os};

const LIBRARY: &str = "libcollscope.so";
const NCCL_PLUGIN: &str = "libnccl_profiler_collscope.so";

fn main() {
    // NCCL closes the plugin with its last communicator and opens it again with the next. The
    // profiler's thread, its exit handler and the process's one record must outlive that.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,{LIBRARY}");
    println!("cargo::rerun-if-changed=build.rs");

    // A copy would be a second profiler in a process that loads both, so it is a link. Cargo runs
    // nothing after the linker, and tells a script only <profile>/build/<package>/out.
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("Cargo sets it"));
    let link = out.ancestors().nth(3).expect("it is that deep").join(NCCL_PLUGIN);
    let _ = fs::remove_file(&link);
    if let Err(error) = os::unix::fs::symlink(LIBRARY, &link) {
        println!("cargo::warning=cannot link {} to {LIBRARY}: {error}", link.display());
    }
}
