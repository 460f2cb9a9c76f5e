//! The TOML file.

use std::time::Duration;

use collscope_config::{Config, Origin};

use crate::load;

const FILE: &str =
    "# r\u{e9}glages\ntimeout = \"30s\"\n\n[library.mccl]\nreport_ranks = [0, \"8-9\"]\n";

#[test]
fn every_editors_encoding_reads_the_same() {
    let windows = format!("\u{feff}{}", FILE.replace('\n', "\r\n"));
    let utf16 = |bytes: fn(u16) -> [u8; 2]| windows.encode_utf16().flat_map(bytes).collect();
    let latin1 = FILE.chars().map(|c| c as u8).collect();
    let (little, big) = (utf16(u16::to_le_bytes), utf16(u16::to_be_bytes));
    for bytes in [Vec::from(FILE), windows.clone().into_bytes(), little, big, latin1] {
        let config = load(bytes, &[]).unwrap();
        assert_eq!(config.timeout, Duration::from_secs(30));
        assert!(config.reports_rank("mccl", 9) && !config.reports_rank("mccl", 1));
        assert!(matches!(config.origin("library.mccl.report_ranks"), Origin::File(_, 5)));
    }
}

#[test]
fn simple_values_need_no_quotes() {
    let file =
        "timeout = 30s # half a minute\nenable\u{a0}= False\nmax_record_size=64M\ndir = /a/b\n";
    let config = load(file, &[]).unwrap();
    assert_eq!((config.timeout.as_secs(), config.enable), (30, false));
    assert_eq!((config.max_record_size, config.dir), (64 << 20, Some("/a/b".into())));
}

#[test]
fn errors_name_the_file_and_line() {
    let mistakes = [
        "sampling_weight = \"many\"",
        "sampling_weight = 1O0",
        "sampling_weight = 2.5",
        "sampling_weight = 99999999999999999999",
        "sampling_weight = [1, 2]",
        "library.mccl.sampling_weight = true",
        "timeout = { seconds = 3 }",
        "timeout = \"30s",
        "timeout =",
        "timeout: 30s",
        "enable = false",
        "[library.mccl",
    ];
    for mistake in mistakes {
        let error = load(format!("enable = true\r\n\r\n{mistake}\r\n"), &[]).unwrap_err();
        assert!(error.to_string().contains("c.toml:3: "), "{mistake}: {error}");
    }
}

#[test]
fn a_path_in_another_encoding_is_refused_rather_than_changed() {
    assert!(load(b"dir = \"caf\xe9\"", &[]).unwrap_err().to_string().contains("UTF-8"));
}

#[test]
fn unknown_keys_warn_with_the_nearest() {
    let file = "timout = \"1s\"\n[library.mccl]\nweight = 3\n[libary.x]\nsampling_weight = 2\n";
    let config = load(file, &[]).unwrap();
    let expected =
        [(1, "timeout"), (3, "library.mccl.sampling_weight"), (5, "library.x.sampling_weight")];
    assert_eq!(config.warnings().len(), expected.len());
    for (warning, (line, nearest)) in config.warnings().iter().zip(expected) {
        assert!(warning.contains(&format!(":{line}: ")) && warning.ends_with(nearest), "{warning}");
    }
}

#[test]
fn what_is_not_a_settings_file_is_refused() {
    for path in ["/no/such/file.toml", "/", "/dev/zero"] {
        let error = Config::from_vars(&[("COLLSCOPE_CONFIG", path)]).unwrap_err().to_string();
        assert!(error.starts_with(&format!("COLLSCOPE_CONFIG={path:?}: ")), "{error}");
    }
}

#[test]
fn advice_on_a_librarys_table_never_changes_every_library() {
    for (file, advice) in [
        ("[mccl]\nsampling_weight = 2", "library.mccl.sampling_weight"),
        ("[library]\nstep_interval = 2", "library.<name>.step_interval"),
        ("[[library]]\nname = 'mccl'", "library.<name>.sampling_weight"),
        ("[library.mccl]\ntimeout = 2", "timeout, above the first table"),
    ] {
        let config = load(file, &[]).unwrap();
        assert!(config.warnings()[0].ends_with(advice), "{:?}", config.warnings());
    }
}
