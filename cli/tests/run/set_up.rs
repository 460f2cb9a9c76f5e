//! Finding the parts, starting the command, and what the job finds in its environment.

use std::fs;

use crate::support::{Sandbox, install, prefix};

#[test]
fn paths_names_the_installed_parts() {
    let (out, _) = Sandbox::new().run("collscope paths --json", 0);
    let json: serde_json::Value = serde_json::from_str(&out).unwrap();
    let in_lib = |name: &str| prefix().join("lib").join(name).display().to_string();
    assert_eq!(json["library"], in_lib("libcollscope.so"));
    assert_eq!(json["mpi_preload"], in_lib("libcollscope_mpi.so"));
    assert_eq!(json["nccl_plugin"], json["library"]);
    assert!(json["include"].is_null() && json["pkg_config"].is_null());
}

#[test]
fn without_its_libraries_it_says_how_to_get_them() {
    let sandbox = Sandbox::new();
    install(&sandbox.path("bare"), &[]);
    let (out, err) = sandbox.run("bare/bin/collscope run -- echo ran", 2);
    assert!(out.is_empty() && err.contains("cargo build --release"), "{err}");
}

#[test]
fn the_preload_loads_from_a_path_with_spaces() {
    let sandbox = Sandbox::new();
    install(&sandbox.path("my tools"), &["libcollscope.so", "libcollscope_mpi.so"]);
    let (out, err) = sandbox.run("'my tools/bin/collscope' run -- cat /proc/self/maps", 0);
    assert!(out.contains("my tools/lib/libcollscope_mpi.so") && !err.contains("ld.so"), "{err}");
}

#[test]
fn the_users_preload_plugin_and_list_of_variables_are_kept() {
    let user = "LD_PRELOAD=libm.so.6 NCCL_PROFILER_PLUGIN=inspector OMPI_MCA_mca_base_env_list=A";
    let (out, _) = Sandbox::new().run(&format!("{user} collscope run --timeout 90s -- env"), 0);
    let value = |name| out.lines().find_map(|line| line.strip_prefix(&format!("{name}=")));
    let lib = prefix().join("lib").display().to_string();
    assert_eq!(value("LD_PRELOAD").unwrap(), format!("libm.so.6:{lib}/libcollscope_mpi.so"));
    assert_eq!(value("NCCL_PROFILER_PLUGIN").unwrap(), format!("{lib}/libcollscope.so"));
    assert_eq!(value("COLLSCOPE_NCCL_SECOND_PLUGIN"), Some("inspector"));
    assert_eq!(value("COLLSCOPE_TIMEOUT"), Some("90s"));
    let forwarded: Vec<_> = value("OMPI_MCA_mca_base_env_list").unwrap().split(';').collect();
    assert!(["A", "LD_PRELOAD", "COLLSCOPE_STACKS"].iter().all(|name| forwarded.contains(name)));
    assert_eq!(value("OMPI_MCA_mca_base_env_list_internal"), None);
}

#[test]
fn a_command_that_cannot_start_gives_a_shells_code_and_leaves_nothing() {
    let sandbox = Sandbox::new();
    fs::write(sandbox.path("app"), "").unwrap();
    assert!(sandbox.run("collscope run -- app", 127).1.contains("write ./app"));
    assert!(sandbox.run("collscope run -- ./app", 126).1.contains("Permission denied"));
    assert!(!sandbox.list("").iter().any(|name| name.starts_with("collscope")));
}

#[test]
fn a_bad_setting_or_folder_stops_it_before_the_job_starts() {
    let sandbox = Sandbox::new();
    fs::write(sandbox.path("file"), "").unwrap();
    for (line, why) in [
        ("COLLSCOPE_TIMEOUT=soon collscope run", "COLLSCOPE_TIMEOUT"),
        ("collscope run --timeout 0", "above 0"),
        ("collscope run --out file/below", "cannot create the folder file/below"),
    ] {
        let (out, err) = sandbox.run(&format!("{line} -- echo ran"), 2);
        assert!(out.is_empty() && err.contains(why), "{err}");
    }
}
