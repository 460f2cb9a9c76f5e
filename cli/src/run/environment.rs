//! The variables that load collscope into a job. Each can be set by hand instead.

use std::collections::BTreeSet;
use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::process::Command;

use collscope_config::SUPERVISOR_VARIABLE;

use super::folder::Folder;
use crate::paths::{MPI_PRELOAD, Parts};

pub fn set(command: &mut Command, parts: &Parts, folder: &Folder, timeout: Option<&str>) {
    command.env("COLLSCOPE_DIR", &folder.path).env(SUPERVISOR_VARIABLE, &folder.supervisor);
    command.envs(timeout.map(|timeout| ("COLLSCOPE_TIMEOUT", timeout)));
    preload_mpi(command, parts);
    load_nccl_plugin(command, parts);
    attach_to_python(command, parts);
    forward_through_open_mpi(command);
}

fn preload_mpi(command: &mut Command, parts: &Parts) {
    let folder = parts.folder().display();
    let Some(preload) = &parts.mpi_preload else {
        return log::warn!("MPI calls are not recorded: {folder} has no {MPI_PRELOAD}");
    };
    // The loader splits LD_PRELOAD at spaces and colons, and LD_LIBRARY_PATH at colons and
    // semicolons. Neither can be quoted.
    let has = |bytes: &[u8]| preload.as_os_str().as_bytes().iter().any(|byte| bytes.contains(byte));
    if !has(b" :") {
        append(command, "LD_PRELOAD", ":", preload);
    } else if !has(b":;") {
        append(command, "LD_LIBRARY_PATH", ":", parts.folder());
        append(command, "LD_PRELOAD", ":", MPI_PRELOAD);
    } else {
        return log::warn!(
            "MPI calls are not recorded: the loader cannot preload from {folder}, because of the \
             colon or semicolon in that path"
        );
    }
    // AddressSanitizer otherwise ends a program in which it is not the first library.
    append(command, "ASAN_OPTIONS", ":", "verify_asan_link_order=0");
}

/// NCCL loads one profiler plugin, so ours loads the user's.
fn load_nccl_plugin(command: &mut Command, parts: &Parts) {
    const PLUGIN: &str = "NCCL_PROFILER_PLUGIN";
    let is_another = |plugin: &OsString| {
        let name = plugin.to_string_lossy();
        let name = name.rsplit('/').next().unwrap_or_default();
        !name.contains("collscope") && !name.eq_ignore_ascii_case("none")
    };
    let theirs = value_of(PLUGIN).filter(is_another);
    command.envs(theirs.map(|plugin| ("COLLSCOPE_NCCL_SECOND_PLUGIN", plugin)));
    command.env(PLUGIN, &parts.nccl_plugin);
}

/// Ours must be the first `sitecustomize` on the path. It runs the user's.
fn attach_to_python(command: &mut Command, parts: &Parts) {
    const PATH: &str = "PYTHONPATH";
    let Some(startup) = &parts.python_startup else {
        let folder = parts.folder().display();
        return log::warn!("PyTorch's calls are not recorded: {folder} has no python/collscope");
    };
    if startup.as_os_str().as_bytes().contains(&b':') {
        let startup = startup.display();
        return log::warn!("PyTorch's calls are not recorded: {PATH} cannot hold {startup}");
    }
    let folders = Vec::from_iter([startup.into()].into_iter().chain(value_of(PATH)));
    command.env(PATH, folders.join(OsStr::new(":")));
}

/// Open MPI's mpirun gives ranks on other hosts only the variables that it is told to. The other
/// launchers give them all.
fn forward_through_open_mpi(command: &mut Command) {
    const LIST: &str = "OMPI_MCA_mca_base_env_list";
    let ours = command.get_envs().map(|(name, _)| name.to_owned());
    let settings = env::vars_os().map(|(name, _)| name).filter(|name| {
        let name = name.to_string_lossy();
        name.starts_with("COLLSCOPE_") || name.ends_with("_PROFILING_SAMPLING_WEIGHT")
    });
    let names = Vec::from_iter(ours.chain(settings).collect::<BTreeSet<_>>());

    // Open MPI 5 takes the variables that match this list, which replaces a default.
    const PATTERNS: &str = "PMIX_MCA_pmdl_ompi_include_envars";
    let patterns = [value_of(PATTERNS).unwrap_or_else(|| "OMPI_*,OPAL_*".into())];
    command.env(PATTERNS, [&patterns, &names[..]].concat().join(OsStr::new(",")));

    // Open MPI 4 refuses this list beside -x, and beside the internal list that a --tune file fills.
    // That one goes with -x, so it is used unless the user has either.
    let has_a_list = command.get_args().any(|argument| {
        let argument = argument.to_string_lossy();
        argument.contains("mca_base_env_list") || ["-tune", "--tune"].contains(&&*argument)
    });
    if value_of(LIST).is_some() {
        let delimiter = env::var(format!("{LIST}_delimiter")).unwrap_or_else(|_| ";".into());
        append(command, LIST, &delimiter, names.join(OsStr::new(&delimiter)));
    } else if !has_a_list {
        command.env(format!("{LIST}_internal"), names.join(OsStr::new(";")));
    }
}

/// Adds to a list after what the user has in it.
fn append(command: &mut Command, name: &str, delimiter: &str, item: impl AsRef<OsStr>) {
    let items = Vec::from_iter(value_of(name).into_iter().chain([item.as_ref().to_owned()]));
    command.env(name, items.join(OsStr::new(delimiter)));
}

fn value_of(name: &str) -> Option<OsString> {
    env::var_os(name).filter(|value| !value.is_empty())
}
