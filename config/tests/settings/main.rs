//! Settings, as people write them.

mod file;
mod launcher;
mod values;

use collscope_config::{Config, ConfigError, Origin};

/// Loads a TOML file with these bytes, under these variables.
fn load(file: impl AsRef<[u8]>, vars: &[(&str, &str)]) -> Result<Config, ConfigError> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("c.toml");
    std::fs::write(&path, file).unwrap();
    Config::from_vars(&[&[("COLLSCOPE_CONFIG", path.to_str().unwrap())], vars].concat())
}

const MCCL_WEIGHT: &str = "MCCL_CTRAN_ALGO_PROFILING_SAMPLING_WEIGHT";

#[test]
fn a_librarys_weight_is_the_first_that_is_set() {
    let (top, table) = ("sampling_weight = 2\n", "[library.mccl]\nsampling_weight = 4\n");
    let (general, own) = (("COLLSCOPE_SAMPLING_WEIGHT", "3"), (MCCL_WEIGHT, "5"));
    let weights = |file: &str, vars: &[_]| {
        let config = load(file, vars).unwrap();
        assert_eq!(config.registry().sampler("mccl").weight_at(0), config.weight_for("MCCL"));
        (config.weight_for("mccl"), config.weight_for("nccl"))
    };
    assert_eq!(weights("", &[]), (1, 1));
    assert_eq!(weights(top, &[]), (2, 2));
    assert_eq!(weights(top, &[general]), (3, 3));
    assert_eq!(weights(&[top, table].concat(), &[general]), (4, 3));
    assert_eq!(weights(&[top, table].concat(), &[general, own]), (5, 3));
    assert_eq!(weights("", &[("NCCL_CTRAN_ALGO_PROFILING_SAMPLING_WEIGHT", "0")]), (1, 0));
}

#[test]
fn mccls_variables_are_for_mccl_alone() {
    let config = Config::from_vars(&[
        ("MCCL_PROFILER_STEP_LOGGING_INTERVAL", "50"),
        ("MCCL_FILTER_PROFILER_LOGGING_BY_RANKS", "0,8"),
    ])
    .unwrap();
    assert_eq!((config.step_interval_for("mccl"), config.step_interval_for("nccl")), (50, 0));
    assert_eq!([0, 1, 8].map(|rank| config.reports_rank("mccl", rank)), [true, false, true]);
    assert!(config.reports_rank("nccl", 1));
}

#[test]
fn ctrans_algorithm_names_are_understood() {
    let gather = |name| Config::from_vars(&[("NCCL_ALLGATHER_ALGO", name)]).unwrap().allgather_algo;
    assert_eq!(gather("ctbrucks").as_deref(), Some("bruck"));
    assert_eq!(gather("CTRD").as_deref(), Some("recursive_doubling"));
    assert_eq!([gather("ctran"), gather("orig")], [None, None]);
    let error = Config::from_vars(&[("NCCL_ALLREDUCE_ALGO", "ctbrucks")]).unwrap_err().to_string();
    assert!(error.starts_with("NCCL_ALLREDUCE_ALGO=\"ctbrucks\": expected one of"), "{error}");
}

#[test]
fn a_bad_value_names_its_variable() {
    let error = Config::from_vars(&[(MCCL_WEIGHT, "1O0")]).unwrap_err().to_string();
    let expected = "=\"1O0\": expected a whole number (0 turns sampling off)";
    assert_eq!(error, [MCCL_WEIGHT, expected].concat());
}

#[test]
fn lenient_loading_warns_and_keeps_the_rest() {
    let config = Config::from_vars_lenient(&[
        ("COLLSCOPE_CONFIG", "/no/such/file"),
        ("COLLSCOPE_SAMPLING_WEIGHT", "7"),
        (MCCL_WEIGHT, "many"),
    ]);
    assert_eq!(config.weight_for("mccl"), 7);
    let [file, weight] = config.warnings() else { panic!("{:?}", config.warnings()) };
    assert!(file.contains("/no/such/file") && weight.contains(MCCL_WEIGHT));
}

#[test]
fn an_unknown_variable_warns_with_the_nearest() {
    for (typed, meant) in [("TIMOUT", "TIMEOUT"), ("WEIGHT", "SAMPLING_WEIGHT"), ("CONF", "CONFIG")]
    {
        let config = Config::from_vars(&[(&format!("COLLSCOPE_{typed}"), "1")]).unwrap();
        let [warning] = config.warnings() else { panic!("{:?}", config.warnings()) };
        assert!(warning.contains(typed) && warning.ends_with(&format!(" COLLSCOPE_{meant}")));
    }
    let ours = [("COLLSCOPE_RANK", "0"), ("COLLSCOPE_WORLD_SIZE", "2"), ("COLLSCOPE_JOB", "j")];
    assert_eq!(Config::from_vars(&ours).unwrap().warnings(), [""; 0]);
}

#[test]
fn an_empty_variable_is_unset() {
    for empty in ["", "  ", "\"\"", "\r"] {
        let config = load("sampling_weight = 9", &[("COLLSCOPE_SAMPLING_WEIGHT", empty)]).unwrap();
        assert_eq!(config.sampling_weight, 9);
        assert_eq!(Config::from_vars(&[("COLLSCOPE_CONFIG", empty)]), Ok(Config::default()));
    }
}

#[test]
fn a_refused_set_changes_nothing() {
    let mut config = Config::default();
    assert!(config.set("library.x.sampling_weight", "?").is_err());
    assert!(config.set("timout", "1s").unwrap_err().to_string().ends_with("timeout"));
    assert_eq!(config, Config::default());
    config.set("library.x.sampling_weight", "6").unwrap();
    assert_eq!(config.weight_for("x"), 6);
    assert_eq!(config.origin("library.x.sampling_weight"), Origin::Code);
}

#[test]
fn the_manual_lists_every_setting_with_its_default() {
    let page = include_str!("../../../docs/settings.md");
    let table = page.split("## Keys").nth(1).unwrap().split("\n## ").next().unwrap();
    let rows = table.lines().filter(|line| line.starts_with("| `")).map(|line| {
        let cells: Vec<_> = line.split('|').map(|cell| cell.trim().replace('`', "")).collect();
        (cells[1].clone(), cells[2].clone())
    });
    let defaults = Config::default().entries().into_iter().map(|e| (e.key, e.value.to_string()));
    assert_eq!(rows.collect::<Vec<_>>(), defaults.collect::<Vec<_>>());

    let example = page.split("```toml\n").nth(1).unwrap().split("```").next().unwrap();
    assert_eq!(load(example, &[]).unwrap().warnings(), [""; 0]);
}

#[test]
fn a_variable_that_is_nearly_a_librarys_points_to_it() {
    for typed in [
        "COLLSCOPE_LIBRARY_MCCL_SAMPLING_WEIGHT",
        "COLLSCOPE_MCCL_SAMPLING_WEIGHT",
        "MCCL_CTRAN_ALGO_PROFILING_SAMPLE_WEIGHT",
    ] {
        let config = Config::from_vars(&[(typed, "3")]).unwrap();
        assert!(config.warnings()[0].ends_with(MCCL_WEIGHT), "{:?}", config.warnings());
    }
    let theirs = Config::from_vars(&[("NCCL_CTRAN_ALGO_PROFILING_ENABLED", "1")]).unwrap();
    assert_eq!(theirs.warnings(), [""; 0]);
}

#[test]
fn an_algorithm_that_only_ctran_has_is_a_warning() {
    let config = Config::from_vars(&[("NCCL_ALLGATHER_ALGO", "ctpipeline")]).unwrap();
    assert!(config.allgather_algo.is_none() && config.warnings()[0].contains("ctpipeline"));
    assert!(Config::from_vars(&[("NCCL_ALLGATHER_ALGO", "rnig")]).is_err());
}

#[test]
fn a_dump_file_that_ranks_would_share_is_a_warning() {
    let warnings =
        |path| Config::from_vars(&[("COLLSCOPE_DUMP_FILE", path)]).unwrap().warnings().len();
    assert_eq!(["x.dump", "{host}.dump", "{rank}.dump"].map(warnings), [1, 1, 0]);
}

#[test]
fn a_bad_rank_is_named() {
    let error = |rank, size| {
        let vars = [("COLLSCOPE_RANK", rank), ("COLLSCOPE_WORLD_SIZE", size)];
        Config::from_vars(&vars).unwrap_err().to_string()
    };
    assert_eq!(error("2", "2"), "COLLSCOPE_RANK=\"2\": expected a number from 0 to 1");
    assert!(error("x", "2").starts_with("COLLSCOPE_RANK=\"x\""));
    assert!(error("0", "0").starts_with("COLLSCOPE_WORLD_SIZE=\"0\""));
}
