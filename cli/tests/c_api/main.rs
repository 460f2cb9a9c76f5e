//! Runs the C++ programs in `capi/tests` against the shared library, each case in a process of its own.

use std::path::Path;
use std::process::Command;

fn run_cases(program: &str) {
    let scratch = tempfile::tempdir().unwrap();
    let built = scratch.path().join(program);
    let library = std::env::current_exe().unwrap().with_file_name("libcollscope.so");
    let mut compiler = Command::new(std::env::var_os("CXX").unwrap_or_else(|| "c++".into()));
    compiler.current_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("../capi"));
    compiler.args(["-std=c++17", "-Iinclude", "-pthread", &format!("tests/{program}.cc"), "-o"]);
    let status = compiler.arg(&built).arg(&library).arg("-ldl").status().expect("a C++ compiler");
    assert!(status.success());

    let run = |case: Option<&str>| {
        let mut command = Command::new(&built);
        command.args(case).current_dir(&scratch).env_clear().env("COLLSCOPE_DIR", "records");
        let output = command.env("LD_LIBRARY_PATH", library.parent().unwrap()).output().unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success() && !said.contains("a bug"), "{case:?}: {said}");
        String::from_utf8(output.stdout).unwrap()
    };
    let cases = run(None);
    assert!(!cases.is_empty());
    for case in cases.lines() {
        run(Some(case));
    }
}

#[test]
fn the_api_does_what_its_header_says() {
    run_cases("api");
}

#[test]
fn it_serves_every_call_site_of_ctran() {
    run_cases("ctran_sites");
}

#[test]
fn the_headers_numbers_are_the_models() {
    use collscope_model::{DType, OpKind, Phase, ReduceOp, Timer, WorkResult};
    let header = include_str!("../../../capi/include/collscope.h");
    macro_rules! check {
        ($($kind:ident $prefix:literal),+) => {$(
            for value in $kind::ALL {
                let name = value.name().to_uppercase();
                let line = format!("#define COLLSCOPE_{}{name} {}\n", $prefix, value.code());
                assert!(header.contains(&line), "{line}");
            }
        )+};
    }
    check!(OpKind "", DType "", ReduceOp "", WorkResult "", Phase "PHASE_", Timer "TIMER_");
}
