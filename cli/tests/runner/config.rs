use serde_json::json;

use crate::Sandbox;

#[test]
fn each_value_comes_with_its_source() {
    let sandbox = Sandbox::new();
    std::fs::write(sandbox.0.path().join("c.toml"), "\ntimeout = \"90s\"\nbuffer_size = 8\n")
        .unwrap();
    let line = "COLLSCOPE_CONFIG=c.toml COLLSCOPE_BUFFER_SIZE=4K COLLSCOPE_TIMOUT=1 \
                MCCL_CTRAN_ALGO_PROFILING_SAMPLING_WEIGHT=20 config";
    let settings = &sandbox.json(line, 0)["settings"];
    assert_eq!(settings["timeout"], json!({"value": "90s", "source": "c.toml:2"}));
    assert_eq!(settings["buffer_size"], json!({"value": 4096, "source": "COLLSCOPE_BUFFER_SIZE"}));
    assert_eq!(settings["dir"], json!({"value": null, "source": "default"}));
    assert_eq!(settings["library.mccl.sampling_weight"]["value"], 20);

    let (out, err) = sandbox.run(line, 0);
    assert!(out.lines().any(|row| row.split_whitespace().eq(["timeout", "90s", "c.toml:2"])));
    assert!(err.contains("COLLSCOPE_TIMOUT") && err.contains("COLLSCOPE_TIMEOUT"), "{err}");
}

#[test]
fn a_bad_setting_stops_every_command_before_it_starts() {
    for command in ["config", "demo", "bench"] {
        let (out, err) = Sandbox::new().run(&format!("COLLSCOPE_TIMEOUT=soon {command}"), 2);
        assert!(out.is_empty() && err.starts_with("error: COLLSCOPE_TIMEOUT=\"soon\": "), "{err}");
    }
}
