//! Keeps the library in memory once it is loaded.

fn main() {
    // NCCL closes the plugin with its last communicator and opens it again with the next. The
    // profiler's thread, its exit handler and the process's one record must outlive that.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
    println!("cargo::rerun-if-changed=build.rs");
}
