//! Network events, from a ring with a scripted fault: see `tests/host/network.c`.

use collscope_analysis::diagnosis::{Diagnosis, FindingKind, Verdict, diagnose};
use collscope_analysis::links::{self, Side};
use collscope_model::job::Job;

use crate::host::Run;

/// What each rank sends to the next in one op.
const OP_BYTES: u64 = 24 << 20;

fn with_network_events() -> Run {
    Run::new().with("COLLSCOPE_NETWORK_EVENTS", "true")
}

fn hung(fault: &str) -> Diagnosis {
    let found = diagnose(
        &with_network_events().hung_ranks(&format!("-S network -k 3 -F {fault}"), (0, "")),
    );
    assert_eq!(found.verdict, Verdict::AllStuck, "{found}");
    found
}

fn finished(run: Run, fault: &str) -> Job {
    for rank in [1, 0, 2, 3] {
        run.host(&format!("-n 4 -r {rank} -S network -k 40 -F {fault}"));
    }
    run.job()
}

fn slow_links(found: &Diagnosis) -> Vec<(u32, u32, Option<u32>)> {
    found.slow_links.iter().map(|link| (link.from, link.to, link.slow_end)).collect()
}

#[test]
fn only_the_link_that_stopped_is_named_with_its_side() {
    for (fault, side, culprits, suspects) in [
        ("cut", Side::Network, &[][..], &[1, 2][..]),
        ("cut,sockets", Side::Network, &[], &[1, 2]),
        ("cut,pxn", Side::Network, &[], &[0, 2]),
        ("sender", Side::Sender, &[1], &[]),
        ("sender,pxn", Side::Sender, &[0], &[]),
        ("receiver,sockets", Side::Receiver, &[2], &[]),
    ] {
        let found = hung(fault);
        let [link] = &found.stuck_links[..] else { panic!("{fault}: {found}") };
        assert_eq!((link.from, link.to, link.side, &*link.channels), (1, 2, side, &[0, 1][..]));
        assert_eq!((link.steps_arrived, link.steps), (5, 12));
        assert_eq!((&*found.culprits, &*found.suspects), (culprits, suspects), "{fault}: {found}");
    }
}

#[test]
fn a_gpu_that_stopped_is_named_and_no_link() {
    for fault in ["gpu", "gpu,sockets,pxn"] {
        let found = hung(fault);
        assert_eq!((&*found.culprits, found.stuck_links.len()), (&[2][..], 0), "{found}");
        assert!(found.to_string().contains("stopped producing"), "{found}");
    }
}

#[test]
fn without_network_events_the_verdict_names_the_setting() {
    let found = diagnose(&Run::new().hung_ranks("-S network -k 3 -F cut", (0, "")));
    assert_eq!((found.verdict, &*found.culprits), (Verdict::AllStuck, &[][..]));
    assert!(found.to_string().contains("COLLSCOPE_NETWORK_EVENTS=true"), "{found}");
}

#[test]
fn a_throttled_link_is_told_from_a_slow_host() {
    let has = |found: &Diagnosis, kind| found.findings.iter().any(|finding| finding.kind == kind);
    let link = diagnose(&finished(with_network_events(), "slow-link,noise,pxn"));
    assert_eq!((slow_links(&link), link.slow_links[0].relay), (vec![(1, 2, None)], Some(0)));
    assert!(has(&link, FindingKind::SlowLink) && !has(&link, FindingKind::SlowHost), "{link}");
    let host = diagnose(&finished(with_network_events(), "slow-host,noise"));
    assert_eq!(slow_links(&host), [(1, 2, Some(2)), (2, 3, Some(2))]);
    assert!(has(&host, FindingKind::SlowHost) && !has(&host, FindingKind::SlowLink), "{host}");
}

#[test]
fn a_healthy_fabric_with_noise_has_no_slow_link() {
    let found = diagnose(&finished(with_network_events(), "noise"));
    assert_eq!((found.verdict, slow_links(&found)), (Verdict::Healthy, vec![]), "{found}");
}

#[test]
fn all_bytes_are_counted_and_only_those_of_sampled_ops_are_timed() {
    let job = finished(with_network_events().with("COLLSCOPE_SAMPLING_WEIGHT", "10"), "pxn");
    let traffic = links::traffic(&job);
    let counted: Vec<_> = traffic.iter().map(|link| (link.from, link.to, link.bytes)).collect();
    assert_eq!(counted, [0, 1, 2, 3].map(|from| (from, (from + 1) % 4, 40 * OP_BYTES)));
    // The stand-in keeps each MiB on the wire for 20 us at least.
    assert!(traffic.iter().all(|link| link.gbs.is_some_and(|gbs| gbs < 53.0)), "{traffic:?}");
    let whole = job.links().iter().filter(|link| link.channel.is_none());
    assert_eq!(whole.map(|link| link.traffic.timed_bytes).collect::<Vec<_>>(), [4 * OP_BYTES; 4]);
}
