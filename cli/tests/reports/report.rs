use std::fs::{self, File};
use std::process::Stdio;

use super::*;

#[test]
fn counts_are_exact_at_any_weight_and_aliasing_is_pointed_out() {
    let folder = TempDir::new().unwrap();
    let mut demo = collscope(&folder, "demo --ranks 2 --steps 5 --out records");
    stdout(demo.env("COLLSCOPE_SAMPLING_WEIGHT", "40"));

    let report = json(&stdout(&mut collscope(&folder, "report records --json")));
    let counts = ["schema", "ranks", "ops", "samples", "forced", "dropped"].map(|key| &report[key]);
    assert_eq!(counts, [1, 2, 400, 10, 0, 0]);
    let rows = report["rows"].as_array().unwrap();
    assert_eq!(rows.iter().filter(|row| !row["p50_us"].is_null()).count(), 1);

    let text = stdout(&mut collscope(&folder, "report records"));
    assert!(text.contains("COLLSCOPE_SAMPLING_MODE=stratified"), "{text}");
    assert!(text.lines().all(|line| line.len() <= 100), "{text}");
}

#[test]
fn another_tools_dumps_give_counts_and_a_page() {
    let folder = folder_with("skip");
    let report = json(&stdout(&mut collscope(&folder, "report dumps --json --html new/page.html")));
    let [analysis, _] = ended(&mut collscope(&folder, "analyze dumps --json"), 1);
    assert_eq!(report["ops"], json(&analysis)["records"]);
    let page = fs::read_to_string(folder.path().join("new/page.html")).unwrap();
    assert!(page.contains("<h1><b>missing_rank</b>") && page.contains("open stuck"));
}

#[test]
fn stuck_ops_are_marked_although_the_log_records_no_completions() {
    let mut report =
        collscope(&TempDir::new().unwrap(), "report logs-synthetic/nccl_short_rank --html -");
    let page =
        stdout(report.current_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("../testdata")));
    assert_eq!(page.matches("open stuck").count(), 3);
}

#[test]
fn unusable_arguments_are_refused_by_name() {
    let folder = folder_with("healthy");
    for (arguments, named) in [
        ("report absent", "absent"),
        ("report dumps --html dumps", "cannot write dumps"),
        ("report dumps --html dumps/comm_lib_trace_rank_0", "one of the inputs"),
        ("report dumps --html - --json", "--json"),
        ("report dumps --watch --json", "--json"),
        ("report dumps --watch --interval 1ms", "at least 50ms"),
    ] {
        let error = refusal(&mut collscope(&folder, arguments));
        assert!(error.contains(named), "{arguments}: {error}");
    }
}

#[test]
fn watching_without_a_terminal_follows_a_job_from_before_it_starts_until_it_ends() {
    let folder = TempDir::new().unwrap();
    fs::create_dir(folder.path().join("records")).unwrap();
    let mut watch = collscope(&folder, "report records --watch --interval 100ms");
    let log = folder.path().join("frames");
    let mut watch =
        Running(watch.stdout(File::create(&log).unwrap()).stderr(Stdio::null()).spawn().unwrap());
    let mut demo = collscope(
        &folder,
        "demo --ranks 2 --steps 2 --fault skip --fault-rank 1 --timeout 100s --out records",
    );
    let demo = Running(demo.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap());

    let frames = || String::from_utf8(fs::read(&log).unwrap()).unwrap();
    let shows_the_hang = |line: &str| {
        line.starts_with("STUCK") && line.contains("rank 0 in ") && line.ends_with("waiting on 1")
    };
    wait_until("the hang is shown", || frames().lines().any(shows_the_hang));
    drop(demo);
    wait_until("the view ends with the job", || watch.0.try_wait().unwrap().is_some());
    assert!(watch.0.wait().unwrap().success());
    assert!(
        frames().ends_with("over the whole run\n") && !frames().contains('\x1b'),
        "{}",
        frames()
    );
}
