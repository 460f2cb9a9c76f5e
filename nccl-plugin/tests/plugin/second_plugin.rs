//! Another plugin beside ours.

use std::fs;
use std::path::Path;

use crate::host::{Run, SUCCESS, compile, event_log, library, total};

/// What a logging plugin hears of a scenario, when it is alone and when it is the second.
fn heard(plugin: &Path, mask: &str, scenario: &str) -> [String; 2] {
    [plugin, &library()].map(|loaded| {
        let run = Run::new().with("EVENT_LOG", "events").with("EVENT_LOG_MASK", mask);
        let run = run.with("COLLSCOPE_NCCL_SECOND_PLUGIN", plugin.to_str().unwrap());
        let line = format!("NCCL_ALLGATHERV_ENABLE=0 {scenario} 0");
        assert!(run.start_job(loaded, &line).finish().0, "{}", run.log());
        if loaded != plugin {
            let rank = run.only_rank();
            assert!(!rank.ops.is_empty() && rank.ops.iter().all(|op| op.state == SUCCESS));
        }
        // The GPU's times differ from run to run.
        let log = fs::read_to_string(run.path().join("events")).unwrap();
        let timeless = |line: &'_ str| line.split(" us=").next().unwrap().to_owned() + "\n";
        log.lines().filter(|line| !line.contains(" 31 ")).map(timeless).collect()
    })
}

#[test]
fn it_gets_exactly_the_events_and_handles_that_it_would_get_alone() {
    for (mask, scenario) in [
        ("0x46", "batch_ring_healthy"),
        ("0x46", "graph_healthy"),
        ("0x2", "broadcast_healthy"),
        ("0x900", "self_send_2_31_healthy"),
        ("0xffff", "symmetric_tagged_healthy"),
    ] {
        let [alone, second] = heard(event_log(), mask, scenario);
        assert!(alone.lines().count() > 20 && alone.ends_with("finalize\n"), "{alone}");
        assert_eq!(alone, second, "{scenario}");
    }
}

#[test]
fn one_with_an_older_abi_gets_that_abis_events() {
    let old = compile("event_log_v4.so", &["-shared", "-fPIC", "-DABI=4", "event_log.c"]);
    let [alone, second] = heard(&old, "0x46", "self_send_2_31_healthy");
    assert_eq!(alone, second);
}

#[test]
fn it_shares_network_events_and_those_of_another_process() {
    let run = Run::new().with("COLLSCOPE_NCCL_SECOND_PLUGIN", event_log().to_str().unwrap());
    let run = run.with("COLLSCOPE_NETWORK_EVENTS", "true").with("EVENT_LOG_MASK", "0x18");
    for rank in [1, 0] {
        run.host(&format!("EVENT_LOG=events{rank} -S network -F pxn -k 2 -n 4 -r {rank}"));
    }
    let log = fs::read_to_string(run.path().join("events0")).unwrap();
    assert_eq!(log.matches("ProxyOp Send rank=1 peer=2").count(), 4);
    assert!(!log.contains("another context") && !log.contains("KernelCh"), "{log}");
    let job = run.job();
    let relayed = job.links().iter().filter(|link| link.relay == Some(0));
    assert_eq!(relayed.map(|link| link.traffic.bytes).sum::<u64>(), 48 << 20);
}

#[test]
fn it_runs_while_collscope_is_off() {
    let run = Run::new().with("COLLSCOPE_NCCL_SECOND_PLUGIN", event_log().to_str().unwrap());
    run.host("COLLSCOPE_ENABLE=false EVENT_LOG=events -k 3");
    let log = fs::read_to_string(run.path().join("events")).unwrap();
    assert_eq!(log.matches("KernelChStop").count(), 6);
}

#[test]
fn ops_are_timed_however_many_events_pass_between_their_enqueue_and_their_kernel() {
    let run = Run::new().with("COLLSCOPE_NCCL_SECOND_PLUGIN", event_log().to_str().unwrap());
    run.host("EVENT_LOG=/dev/null -k 6000 -q 1024");
    assert_eq!(total(&run.only_rank(), |row| row.latency.count), 6000);
}

#[test]
fn one_that_cannot_be_used_is_a_warning() {
    let own = library();
    for (name, why) in [
        ("nowhere", "nowhere: cannot open"),
        ("libm.so.6", "none of the profiler ABIs v4 to v7"),
        (own.to_str().unwrap(), "collscope itself"),
        (event_log().to_str().unwrap(), "its init failed"),
    ] {
        let run = Run::new().with("COLLSCOPE_NCCL_SECOND_PLUGIN", name);
        let log = run.host("-k 5").stderr;
        assert!(log.contains(why), "{log}");
        assert_eq!(total(&run.only_rank(), |row| row.latency.count), 5);
    }
}
