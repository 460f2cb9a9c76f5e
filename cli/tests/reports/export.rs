use std::fs;
use std::os::unix::fs::MetadataExt;

use super::*;

#[test]
fn a_call_log_gives_every_call_although_the_ring_has_wrapped() {
    let folder = TempDir::new().unwrap();
    let mut demo = collscope(&folder, "demo --ranks 2 --steps 2 --out records");
    stdout(demo.env("COLLSCOPE_CALL_LOG", "true").env("COLLSCOPE_BUFFER_SIZE", "16"));

    let [lines, warnings] =
        ended(&mut collscope(&folder, "export records --format jsonl --out -"), 0);
    let calls: Vec<Value> = lines.lines().map(json).filter(|call| call["rank"] == 1).collect();
    let numbers: Vec<u64> = calls.iter().filter_map(|call| call["seq"].as_u64()).collect();
    assert_eq!(numbers, Vec::from_iter(0..80));
    assert_eq!((&calls[0]["op"], &*warnings), (&Value::from("comm_create"), ""));

    let trace = json(&stdout(&mut collscope(&folder, "export records --format perfetto --out -")));
    let events = trace["traceEvents"].as_array().unwrap();
    assert_eq!(events.iter().filter(|event| event["cat"] == "op").count(), 160);
    assert!(events.iter().any(|event| event["name"] == "data"));
}

#[test]
fn a_window_of_calls_comes_with_a_warning() {
    let folder = folder_with("wrapped");
    let [_, warnings] =
        ended(&mut collscope(&folder, "export dumps --format jsonl --out calls"), 0);
    assert!(warnings.contains("COLLSCOPE_CALL_LOG"), "{warnings}");
}

#[test]
fn a_torch_export_replaces_an_earlier_one_but_never_real_dumps() {
    let folder = folder_with("skip");
    let contents =
        || files_in(&folder.path().join("dumps")).into_iter().map(|file| fs::read(file).unwrap());
    let before: Vec<_> = contents().collect();
    let error = refusal(&mut collscope(&folder, "export dumps --format torch --out dumps"));
    assert!(error.contains("was not written by collscope") && contents().eq(before), "{error}");

    let out = folder.path().join("out");
    stdout(&mut collscope(&folder, "export dumps --format torch --out out"));
    fs::copy(out.join("comm_lib_trace_rank_0"), out.join("comm_lib_trace_rank_9")).unwrap();
    stdout(&mut collscope(&folder, "export dumps --format torch --out out"));
    let expected: Vec<_> =
        (0..4).map(|rank| out.join(format!("comm_lib_trace_rank_{rank}"))).collect();
    assert_eq!(files_in(&out), expected);
}

#[test]
fn an_output_that_cannot_be_written_is_named() {
    let folder = folder_with("healthy");
    fs::write(folder.path().join("file"), "kept").unwrap();
    for (format, out) in [("perfetto", "file/trace.json"), ("jsonl", "dumps"), ("torch", "file")] {
        let error = refusal(&mut collscope(
            &folder,
            &format!("export dumps --format {format} --out {out}"),
        ));
        assert!(error.contains("cannot write") && error.contains(out), "{error}");
    }
    assert_eq!(fs::read(folder.path().join("file")).unwrap(), b"kept");
}

#[test]
fn refreshed_metrics_are_replaced_whole_and_follow_the_folder() {
    let (folder, next) = (folder_with("healthy"), folder_with("skip"));
    let mut export = collscope(
        &folder,
        "export dumps --format prometheus --out job.prom --watch --interval 50ms",
    );
    let _export = Running(export.stderr(std::process::Stdio::null()).spawn().unwrap());
    let path = folder.path().join("job.prom");
    let says = |verdict: &str| {
        let text = fs::read_to_string(&path).unwrap_or_default();
        text.contains(&format!("collscope_verdict{{verdict=\"{verdict}\"}} 1"))
    };
    wait_until("the first export", || says("healthy"));
    let first = fs::File::open(&path).unwrap();

    fs::remove_dir_all(folder.path().join("dumps")).unwrap();
    fs::rename(next.path().join("dumps"), folder.path().join("dumps")).unwrap();
    wait_until("the hang is exported", || says("missing_rank"));
    assert_ne!(first.metadata().unwrap().ino(), path.metadata().unwrap().ino());
}

#[test]
fn an_export_takes_ranks_and_a_stretch_of_time() {
    let folder = folder_with("straggler");
    let lines = |flags: &str| -> Vec<Value> {
        let command = format!("export dumps --format jsonl --out - --ranks {flags}");
        stdout(&mut collscope(&folder, &command)).lines().map(json).collect()
    };
    let (all, start, rest) = (lines("1"), lines("1 --to 200ms"), lines("1 --from 200ms"));
    assert!(all.iter().all(|line| line["rank"] == 1) && lines("all").len() == 4 * all.len());
    assert!(start.len() < all.len() && all.starts_with(&start), "{start:?}");
    assert!(rest.len() < all.len() && all.ends_with(&rest), "{rest:?}");
    assert!(start.len() + rest.len() >= all.len());
    let end = lines("1 --last 100ms");
    assert!(!end.is_empty() && end.len() < rest.len() && all.ends_with(&end));
    let absent = refusal(&mut collscope(&folder, "export dumps --format jsonl --out - --ranks 9"));
    assert!(absent.contains("no record of ranks 9"), "{absent}");
}
