//! Figures and names as the text, the live view and the page all word them.

use collscope_analysis::stats::{CommGroup, Kind, Position};
use collscope_model::job::{Frame, Liveness, OpRecord, OpState, Rank, Time};
use collscope_model::text::{self, printable};
use collscope_model::{Job, Phase, WorkResult};

/// What stands for a figure that is not known.
pub const ABSENT: &str = "-";
/// The most columns of a name from the job, which may be of any length.
const NAME_WIDTH: usize = 40;

/// User text, harmless on a terminal and at most `width` columns wide.
pub fn clip(text: &str, width: usize) -> String {
    // Combining marks take no room, so the width alone would not bound the length.
    let text: String = text.chars().take(2 * width + 1).collect();
    console::truncate_str(&printable(&text), width, "…").into_owned()
}

/// A name from the job.
pub fn name(text: &str) -> String {
    clip(text, NAME_WIDTH)
}

/// A count with its thousands apart.
pub fn count(n: u64) -> String {
    let digits = n.to_string();
    let groups: Vec<_> = digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy).collect();
    groups.join(",")
}

/// A count and its noun, such as `1 rank` or `1,024 ranks`.
pub fn counted(n: impl TryInto<u64>, noun: &str) -> String {
    let n = n.try_into().unwrap_or(u64::MAX);
    format!("{} {noun}{}", count(n), if n == 1 { "" } else { "s" })
}

/// Such as `rank 3` or `ranks 0-2,5`, with at most `most` ranges.
pub fn ranks(ranks: &[u32], most: usize) -> String {
    format!("rank{} {}", if ranks.len() == 1 { "" } else { "s" }, text::rank_ranges(ranks, most))
}

pub fn duration(ns: Option<u64>) -> String {
    ns.map_or(ABSENT.into(), text::duration)
}

/// A moment such as `2026-03-01 09:30:00 UTC`.
pub fn utc(time: Time) -> String {
    let seconds = time.unix_ns() / 1_000_000_000;
    let leap = |year: u64| {
        year.is_multiple_of(4) && (!year.is_multiple_of(100) || year.is_multiple_of(400))
    };
    let (mut year, mut month, mut day) = (1970, 0, seconds / 86_400);
    loop {
        let days = [31, 28 + u64::from(leap(year)), 31, 30, 31, 30, 31, 31, 30, 31, 30, 31][month];
        if day < days {
            let (hour, minute, second) = (seconds / 3_600 % 24, seconds / 60 % 60, seconds % 60);
            return format!(
                "{year}-{:02}-{:02} {hour:02}:{minute:02}:{second:02} UTC",
                month + 1,
                day + 1
            );
        }
        (year, month, day) = (year + u64::from(month == 11), (month + 1) % 12, day - days);
    }
}

/// A fraction as a whole percentage, never rounded down to nothing.
pub fn percent(fraction: Option<f64>) -> String {
    match fraction {
        None => ABSENT.into(),
        Some(fraction) if fraction > 0.0 && fraction < 0.005 => "<1%".into(),
        Some(fraction) => format!("{:.0}%", fraction * 100.0),
    }
}

/// A bandwidth in GB/s, to about three digits.
pub fn bandwidth(gbs: Option<f64>) -> String {
    match gbs {
        None => ABSENT.into(),
        Some(gbs) if gbs > 0.0 && gbs < 0.005 => "<0.01".into(),
        Some(gbs) => format!("{gbs:.*}", usize::from(gbs < 99.95) + usize::from(gbs < 9.995)),
    }
}

/// The top of a kind's size class.
pub fn size(kind: &Kind) -> String {
    kind.size.map_or(ABSENT.into(), |class| text::bytes(class.max_bytes()))
}

pub fn algo(kind: &Kind) -> String {
    kind.algo.as_deref().map_or(ABSENT.into(), name)
}

/// Such as `allreduce ring 1 MiB`.
pub fn kind(kind: &Kind) -> String {
    let known = [kind.op.to_string(), algo(kind), size(kind)].into_iter().filter(|s| s != ABSENT);
    known.collect::<Vec<_>>().join(" ")
}

pub fn phase(phase: Phase) -> &'static str {
    if phase == Phase::BufReg { "reg" } else { phase.name() }
}

/// A group of communicators in a word or two, such as `dp` or `tp x128`.
pub fn group_label(job: &Job, group: &CommGroup) -> String {
    let comm = job.comm(group.comms[0]);
    match group.comms.len() {
        1 => name(comm.label()),
        folded => format!("{} x{folded}", name(comm.name.as_deref().unwrap_or("unnamed"))),
    }
}

/// Such as `nccl "dp", 4 ranks` or `nccl "tp", 128 communicators of 8 ranks`.
pub fn group_title(job: &Job, group: &CommGroup) -> String {
    let comm = job.comm(group.comms[0]);
    let library = name(&comm.library);
    let ranks = comm.size.map_or("unknown size".into(), |size| counted(size, "rank"));
    match (group.comms.len(), &comm.name) {
        (1, _) => format!("{library} \"{}\", {ranks}", name(comm.label())),
        (n, Some(label)) => format!("{library} \"{}\", {n} communicators of {ranks}", name(label)),
        (n, None) => format!("{library}, {n} unnamed communicators of {ranks}"),
    }
}

/// Such as `allreduce #1207`.
pub fn op(rank: &Rank, op: &OpRecord) -> String {
    let number = rank.number_of(op);
    match op.call.own_name() {
        Some(own) => format!("{} #{number}", clip(own, 24)),
        None => format!("{} #{number}", op.call.kind),
    }
}

/// Such as `allreduce #1207 on "dp"`.
pub fn op_on_comm(job: &Job, rank: &Rank, record: &OpRecord) -> String {
    format!("{} on \"{}\"", op(rank, record), name(job.comm(rank.member_of(record).comm).label()))
}

/// Where a rank is, such as `in allreduce #7 on "dp"` or `last finished allgather #6 on "dp"`.
pub fn position(job: &Job, position: &Position<'_>) -> String {
    let Some(op) = position.op() else { return "no unfinished op in its record".into() };
    let verb = match op.state {
        OpState::Pending | OpState::Started => "in",
        OpState::Ended(WorkResult::Timeout) => "timed out in",
        OpState::Ended(WorkResult::CommError) => "failed in",
        state if state.is_complete() => "last finished",
        _ => "last issued",
    };
    format!("{verb} {}", op_on_comm(job, position.rank, op))
}

/// The global rank that an op was last waiting for.
pub fn awaited(job: &Job, rank: &Rank, op: &OpRecord) -> Option<u32> {
    job.comm(rank.member_of(op).comm).global_rank(op.waiting_on?)
}

/// A frame's file, without its folder, and its line.
pub fn place(frame: &Frame) -> String {
    let file = name(frame.file.rsplit('/').next().unwrap_or_default());
    Frame { function: None, file: file.into(), line: frame.line }.place()
}

/// A function's name, without the parameters that C++ adds to it.
pub fn function(name: &str) -> String {
    let name = name.replace("(anonymous namespace)::", "");
    clip(name.split('(').find(|short| !short.is_empty()).unwrap_or_default(), 60)
}

/// Where an op was called, and the library's tag for it.
pub fn call_site(op: &OpRecord) -> Option<String> {
    let site = op.call.frames().first().map(place);
    let tag = op.call.tag.as_deref().map(|tag| format!("[{}]", name(tag)));
    site.into_iter().chain(tag).reduce(|site, tag| format!("{site} {tag}"))
}

pub fn liveness(liveness: Liveness) -> &'static str {
    match liveness {
        Liveness::Unknown => ABSENT,
        Liveness::Alive => "alive",
        Liveness::Exited => "exited",
        Liveness::Silent => "silent",
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_are_short_and_never_round_to_nothing() {
        assert_eq!([0, 999, 1_000, 12_345_678].map(count), ["0", "999", "1,000", "12,345,678"]);
        assert_eq!([0.0, 0.001, 0.996].map(|f| percent(Some(f))), ["0%", "<1%", "100%"]);
        let shown = [0.001, 1.234, 12.34, 412.3].map(|gbs| bandwidth(Some(gbs)));
        assert_eq!(shown, ["<0.01", "1.23", "12.3", "412"]);
    }

    #[test]
    fn dates_know_leap_years() {
        let date = |seconds: u64| utc(Time::from_unix_ns(seconds * 1_000_000_000).unwrap());
        assert_eq!(date(1_709_251_199), "2024-02-29 23:59:59 UTC");
        assert_eq!(date(4_107_542_400), "2100-03-01 00:00:00 UTC");
    }

    #[test]
    fn names_are_clipped_by_their_width_on_screen() {
        assert_eq!(clip("勾配勾配勾配", 7), "勾配勾…");
        assert_eq!(clip("ring", 4), "ring");
        assert!(clip(&"\u{301}".repeat(9_999), 10).len() < 50);
    }
}
