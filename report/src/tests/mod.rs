mod scenario;

use std::time::{Duration, Instant};

use collscope_model::Job;
use serde_json::Value;

pub use self::scenario::{Fault, Scenario};
use super::view::View;
use super::watch::{Baseline, Size, frame};
use super::{html, json, text};

const HOSTILE: &str = "\"'><script>x</script>\x1b[2J\r\n\u{202e}勾配";

fn text_of(job: &Job) -> String {
    text::render(&View::new(job))
}

fn json_of(job: &Job) -> Value {
    serde_json::to_value(json::report(&View::new(job))).unwrap()
}

/// The page, which is also left in `REPORT_PAGES` for the check that opens it in a browser.
fn page_of(name: &str, job: &Job) -> String {
    let page = html::render(&View::new(job));
    if let Some(folder) = std::env::var_os("REPORT_PAGES") {
        std::fs::write(std::path::Path::new(&folder).join(format!("{name}.html")), &page).unwrap();
    }
    page
}

fn widest(text: &str) -> usize {
    text.lines().map(console::measure_text_width).max().unwrap()
}

fn words_of(text: &str) -> String {
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}

#[test]
fn the_text_and_the_json_give_the_same_figures() {
    let job = Scenario::default().job();
    let (text, json) = (text_of(&job), json_of(&job));
    assert!(text.contains("\n4 ranks, 192 ops, 192 samples, 0 dropped; about "), "{text}");
    let figure = |value: &Value, scale: f64| value.as_f64().unwrap() * scale;
    let lead = format!(
        "A step takes {:.0} us (p99 {:.0} us; 8 steps, found from the period of the ops). Ranks spend \
         {:.0}% of the time in communication, and {:.0}% of that waiting for a late peer.",
        figure(&json["steps"]["p50_ms"], 1e3),
        figure(&json["steps"]["p99_ms"], 1e3),
        figure(&json["communication_share"], 100.0),
        figure(&json["wait_share"], 100.0),
    );
    assert!(words_of(&text).starts_with(&lead), "{lead}\n{text}");
    assert_eq!(
        [&json["ranks"], &json["ops"], &json["samples"], &json["dropped"]],
        [4, 192, 192, 0]
    );

    let rows = json["rows"].as_array().unwrap();
    let shares: f64 = rows.iter().map(|row| row["time_share"].as_f64().unwrap()).sum();
    assert!(rows.len() == 6 && (shares - 1.0).abs() < 1e-9);
    let large = rows.iter().find(|row| row["max_bytes"] == 16 << 20).unwrap();
    let [p50, p99, max, gbs] =
        ["p50_us", "p99_us", "max_us", "busbw_gbs"].map(|key| large[key].as_f64().unwrap());
    // It takes 554 us, and up to 5 more on a rank that came early.
    assert!(551.0 < p50 && p50 <= p99 && p99 <= max && max < 560.0, "{large}");
    let line = format!(
        "allreduce ring 16 MiB 32 32 {p50:.0} us {p99:.0} us {max:.0} us {gbs:.1} 76% <1% 3% 97%"
    );
    assert!(words_of(&text).contains(&line), "{line}\n{text}");
    assert!(!text.contains("note:"), "{text}");
}

#[test]
fn only_modulo_sampling_that_misses_a_kind_points_to_stratified_mode() {
    let modulo = Scenario { weight: 6, ..Scenario::default() };
    let text = words_of(&text_of(&modulo.job()));
    assert!(
        text.contains("Modulo sampling missed 5 of 6 kinds of op (allreduce ring 16 MiB,"),
        "{text}"
    );
    assert!(text.contains("83% of all ops") && text.contains("SAMPLING_MODE=stratified"), "{text}");
    assert!(text.contains("0 dropped; at least "), "{text}");
    let json = json_of(&modulo.job());
    let missed = &json["rows"][0];
    assert!(
        missed["missed"] == true && missed["ops"] == 32 && missed["p50_us"].is_null(),
        "{missed}"
    );

    for other in [Scenario { stratified: true, ..modulo }, Scenario { weight: 0, ..modulo }] {
        let text = text_of(&other.job());
        assert!(text.contains("note:") && !text.contains("stratified"), "{text}");
    }
}

#[test]
fn drops_and_unfinished_ops_are_pointed_out() {
    let mut job = Scenario { fault: Fault::Skip(3), ..Scenario::default() }.job().into_builder();
    job.ranks_mut()[0].members[0].rows[0].dropped = 5;
    let text = words_of(&text_of(&job.finish()));
    assert!(
        text.contains("5 dropped") && text.contains("5 of 188 samples could not be stored"),
        "{text}"
    );
    assert!(text.contains("3 ops had not finished"), "{text}");
}

#[test]
fn a_large_job_fits_a_screen_as_text_and_five_megabytes_as_a_page() {
    let large = Scenario { ranks: 1024, skew_ns: 70_000_000, ..Scenario::default() };
    let hung = Scenario { fault: Fault::Skip(617), ..large }.job();
    let text = text_of(&hung);
    assert!(text.lines().count() < 32 && widest(&text) <= 100, "{text}");
    assert!(text.contains("nccl \"tp\", 128 communicators of 8 ranks"), "{text}");

    let page = page_of("large-hang", &hung);
    assert!(page.len() < 3_000_000, "{} bytes", page.len());
    assert!(
        page.contains("<td>0-616,618-1023<td>in allreduce #23 on &#34;dp&#34;<td>10.0 min<td>617")
    );
    let (in_view, folded) = page.split_once("<details>").unwrap();
    assert!(in_view.contains("class=\"blamed\" title=\"node77\">rank 617<"));
    assert_eq!(folded.matches("open stuck").count(), 1023);

    let slow = Scenario { fault: Fault::Slow(617), steps: 14, ..large }.job();
    let page = page_of("large-straggler", &slow);
    assert!(text_of(&slow).contains("\nstraggler: rank 617 is slow, which costs"));
    assert!(page.contains("<h1><b>straggler</b>") && !page.contains("open stuck"));
    assert!(page.contains("<i class=\"blamed hot\" style=\"--v:100\" title=\"rank 617"));
}

#[test]
fn user_text_stays_text() {
    let scenario =
        Scenario { suffix: HOSTILE, fault: Fault::Skip(1), weight: 6, ..Scenario::default() };
    let mut job = scenario.job().into_builder();
    job.warn(HOSTILE);
    let job = job.finish();

    let live = frame(&View::new(&job), None, Size { width: 100, height: 40 });
    for shown in [text_of(&job), live.join("\n")] {
        assert!(!shown.contains(['\x1b', '\r', '\u{202e}']) && widest(&shown) <= 100, "{shown}");
        assert!(shown.contains("dp\"'><script>"), "{shown}");
    }
    let page = page_of("hostile-names", &job);
    assert!(!page.contains("<script") && !page.contains("\"'>") && !page.contains('\x1b'));
    assert!(page.contains("dp&#34;&#39;&gt;&lt;script&gt;"));
    let comparison = collscope_analysis::compare::compare(&job, &job, 0.05);
    let page = html::compare::render(&comparison, 0.05);
    assert!(page.contains("script&gt;") && !page.contains("script>"));
    assert!(!super::compare::text(&comparison, 0.05).contains(['\x1b', '\r', '\u{202e}']));
    assert_eq!(json_of(&job)["rows"][0]["comm_name"], format!("dp{HOSTILE}"));
}

#[test]
fn a_job_without_ops_is_still_reported() {
    let job = Scenario { steps: 0, ..Scenario::default() }.job();
    assert_eq!(text_of(&job), "4 ranks, 0 ops, 0 samples, 0 dropped\n");
    assert!(page_of("empty", &job).contains("The input holds no ops."));
}

#[test]
fn the_live_view_has_rates_and_says_what_is_stuck() {
    let start = Instant::now();
    let before = Scenario { steps: 3, ..Scenario::default() }.job();
    let after = Scenario { fault: Fault::Skip(2), ..Scenario::default() }.job();
    let view = View::new(&after);
    let recent =
        Baseline::new(&View::new(&before), start).until(&view, start + Duration::from_secs(2));
    let shown =
        words_of(&frame(&view, recent.as_ref(), Size { width: 100, height: 40 }).join("\n"));
    for expected in [
        "60 ops/s; 4 ranks, 191 ops",
        "STUCK 10.0 min: ranks 0-1,3 in allreduce #23 on \"dp\", waiting on 2",
        "2 node0 alive - 47 15 last finished allreduce #22 on \"dp\"",
        "dp allreduce ring 16 MiB 10 55",
        "over the last 2.00 s",
    ] {
        assert!(shown.contains(expected), "{expected}\n{shown}");
    }
    // A restart makes the counts fall, which is no rate.
    assert!(Baseline::new(&view, start).until(&View::new(&before), Instant::now()).is_none());
}

#[test]
fn the_live_view_fits_any_terminal_and_keeps_the_culprit_in_sight() {
    let job = Scenario { ranks: 64, steps: 2, fault: Fault::Skip(41), ..Scenario::default() }.job();
    let view = View::new(&job);
    for (width, height) in [(1, 0), (20, 5), (60, 10), (79, 23), (200, 90)] {
        let lines = frame(&view, None, Size { width, height });
        assert!(lines.len() <= height.max(1) && widest(&lines.join("\n")) <= width, "{lines:#?}");
        assert!(height < 23 || lines.iter().any(|line| line.starts_with("  41 ")), "{lines:#?}");
    }
}
