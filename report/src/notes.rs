//! What a reader must know to trust a profile's figures.

use collscope_analysis::stats::{CommGroup, Profile, ProfileRow, Sampling};
use collscope_model::Job;

use super::words::{self, count, counted, percent};

/// How many missed kinds are named.
const MOST_NAMED: usize = 3;

/// One sentence or two for each gap in the profile.
pub fn notes(profile: &Profile, groups: &[CommGroup]) -> Vec<String> {
    let rows: Vec<&ProfileRow> = groups.iter().flat_map(|group| &group.rows).collect();
    let totals = &profile.totals;
    let mut notes = Vec::new();

    if let Some(missed) = missed(profile, &rows, |rule| matches!(rule, Sampling::Modulo(_))) {
        notes.push(format!(
            "Modulo sampling {missed} That mode can lock on to a step that repeats; \
             COLLSCOPE_SAMPLING_MODE=stratified reaches every op of the step."
        ));
    }
    if let Some(missed) = missed(profile, &rows, |rule| matches!(rule, Sampling::Stratified(_))) {
        notes.push(format!("Sampling {missed} Run for longer, or lower the weight."));
    }
    let untimed =
        |sampling| rows.iter().any(|row| row.sampling == sampling && row.totals.latency.count == 0);
    if untimed(Sampling::Off) {
        notes.push(
            "Sampling is off where rows have no times. Set COLLSCOPE_SAMPLING_WEIGHT to 1 or more."
                .into(),
        );
    }
    if untimed(Sampling::Imported) && totals.latency.count == 0 {
        notes.push(
            "This source does not measure how long ops ran, so there are only counts.".into(),
        );
    }
    if profile.partial {
        notes.push("This source keeps only some of a job's ops; the counts are of those.".into());
    }
    if totals.dropped > 0 {
        notes.push(format!(
            "{} of {} could not be stored; the op counts are still exact. Raise the weight, or \
             the setting that ran out: sample_capacity, max_record_size or gpu_event_pool.",
            count(totals.dropped),
            counted(totals.samples, "sample"),
        ));
    }
    notes
}

/// Why the NCCL plugin could not time some ops.
pub fn unwatched(job: &Job) -> Option<String> {
    let members = job.ranks().iter().flat_map(|rank| &rank.members);
    let reason = members.filter_map(|member| member.unwatched).max()?;
    Some(format!("Some ops have no times: {reason}."))
}

/// Words the kinds of op of which a rule has chosen none.
fn missed(profile: &Profile, rows: &[&ProfileRow], rule: fn(Sampling) -> bool) -> Option<String> {
    let mut missed: Vec<_> =
        rows.iter().filter(|row| row.is_missed() && rule(row.sampling)).collect();
    if missed.is_empty() {
        return None;
    }
    missed.sort_by_key(|row| std::cmp::Reverse(row.totals.bytes));
    let ops: f64 = missed.iter().map(|row| row.totals.ops as f64).sum();
    let named: Vec<_> = missed.iter().take(MOST_NAMED).map(|row| words::kind(&row.kind)).collect();
    Some(format!(
        "missed {} of {} of op ({}{}). They are {} of all ops, and their time is in no total.",
        missed.len(),
        counted(rows.len(), "kind"),
        named.join(", "),
        if missed.len() > MOST_NAMED { ", ..." } else { "" },
        percent(Some(ops / profile.totals.ops as f64)),
    ))
}
