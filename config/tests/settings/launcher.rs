//! The launchers' variables.

use collscope_config::{Config, Launcher, LauncherKind};

const SRUN: &str = "SLURM_JOB_ID=77 SLURM_STEP_ID=2 SLURM_PROCID=9 SLURM_NTASKS=11 \
    SLURM_LOCALID=1 SLURM_NODEID=2 SLURM_STEP_TASKS_PER_NODE=4(x2),3";
const TORCHRUN: &str = "RANK=3 WORLD_SIZE=16 LOCAL_RANK=3 LOCAL_WORLD_SIZE=8 MASTER_PORT=29500";
const OPEN_MPI: &str = "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2 PMIX_NAMESPACE=n@1";
const MPICH: &str = "PMI_RANK=1 PMI_SIZE=2 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2";

fn vars<'a>(lines: &[&'a str]) -> Vec<(&'a str, &'a str)> {
    lines.iter().flat_map(|line| line.split(' ')).map(|var| var.split_once('=').unwrap()).collect()
}

fn detect(lines: &[&str]) -> Option<Launcher> {
    Launcher::from_vars(&vars(lines))
}

#[test]
fn srun_gives_the_place_and_the_run() {
    let found = detect(&[SRUN, "SLURM_RESTART_COUNT=1"]).unwrap();
    assert_eq!((found.rank, found.size), (9, Some(11)));
    assert_eq!((found.local_rank, found.local_size), (Some(1), Some(3)));
    assert_eq!(found.run_id().as_deref(), Some("77.2-r1"));
}

#[test]
fn the_innermost_launcher_wins() {
    let kind = |lines: &[&str]| detect(lines).unwrap().kind;
    assert_eq!(kind(&[SRUN, TORCHRUN]), LauncherKind::Torchrun);
    assert_eq!(kind(&[SRUN, OPEN_MPI]), LauncherKind::OpenMpi);
    assert_eq!(kind(&[SRUN, MPICH]), LauncherKind::Mpich);
    assert_eq!(kind(&[SRUN, "PMI_RANK=9 PMI_SIZE=11"]), LauncherKind::Srun);
    assert_eq!(kind(&["RANK=0 WORLD_SIZE=4", OPEN_MPI]), LauncherKind::OpenMpi);
    assert_eq!(kind(&[TORCHRUN, "COLLSCOPE_RANK=0"]), LauncherKind::Collscope);
}

#[test]
fn a_batch_script_or_a_stray_variable_is_no_rank() {
    assert_eq!(detect(&["SLURM_JOB_ID=77 SLURM_PROCID=0 SLURM_NTASKS=8"]), None);
    assert_eq!(detect(&[SRUN, "SLURM_STEP_ID=4294967290"]), None);
    assert_eq!(detect(&["RANK=1"]), None);
    assert_eq!(detect(&["RANK=4 WORLD_SIZE=4"]), None);
}

#[test]
fn a_torchrun_without_a_name_is_not_taken_for_the_last_one() {
    let unnamed = "TORCHELASTIC_RUN_ID=none";
    assert_eq!(detect(&[TORCHRUN, unnamed]).unwrap().run_id(), None);
    assert_eq!(detect(&[TORCHRUN, unnamed, SRUN]).unwrap().run_id().as_deref(), Some("77.2"));
    let named = "TORCHELASTIC_RUN_ID=x TORCHELASTIC_RESTART_COUNT=2";
    let run_id = |sizes| detect(&[TORCHRUN, named, sizes]).unwrap().run_id();
    assert_eq!(run_id("WORLD_SIZE=16 LOCAL_WORLD_SIZE=16").as_deref(), Some("x-r2"));
    assert_eq!(run_id("WORLD_SIZE=16 LOCAL_WORLD_SIZE=8").as_deref(), Some("x"), "counts differ");
}

#[test]
fn jobs_of_one_name_on_one_machine_have_different_keys() {
    let key = |more| detect(&[TORCHRUN, "TORCHELASTIC_RUN_ID=x", more]).unwrap().local_key();
    assert_eq!(key("RANK=0"), key("RANK=1"));
    assert_ne!(key("RANK=0"), key("MASTER_PORT=29501"));
}

#[test]
fn the_run_id_setting_wins_over_the_launcher() {
    let run_id = |lines: &[&str]| Config::from_vars(&vars(lines)).unwrap().run_id.unwrap();
    assert_eq!(run_id(&[SRUN]), "77.2");
    assert_eq!(run_id(&[SRUN, "COLLSCOPE_RUN_ID=mine"]), "mine");
}
