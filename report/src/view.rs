//! A job with its profile, ready to be shown.

use std::sync::OnceLock;

use collscope_analysis::diagnosis::Finding;
use collscope_analysis::links::{self, LinkTraffic};
use collscope_analysis::matching::Matching;
use collscope_analysis::slowdown::Timing;
use collscope_analysis::stats::{self, CommGroup, Profile, ProfileRow, SiteCost};
use collscope_model::{Job, Phase, text};

use super::words::{self, count, counted};

pub struct View<'a> {
    pub job: &'a Job,
    pub profile: Profile,
    /// The costliest first.
    pub groups: Vec<CommGroup>,
    /// The costliest first.
    pub sites: Vec<SiteCost>,
    /// By sender and receiver.
    pub links: Vec<LinkTraffic>,
    pub notes: Vec<String>,
    /// The live view has no use for it.
    timing: OnceLock<(Timing, Vec<Finding>)>,
}

impl<'a> View<'a> {
    pub fn new(job: &'a Job) -> Self {
        let profile = stats::profile(job);
        let groups = stats::fold(job, &profile);
        let mut notes = super::notes::notes(&profile, &groups);
        notes.extend(super::notes::unwatched(job));
        let (sites, links) = (stats::call_sites(job), links::traffic(job));
        Self { job, profile, groups, sites, links, notes, timing: OnceLock::new() }
    }

    fn examined(&self) -> &(Timing, Vec<Finding>) {
        self.timing.get_or_init(|| {
            let matching = Matching::new(self.job);
            let timing = Timing::of(&matching);
            let findings = timing.findings(&matching);
            (timing, findings)
        })
    }

    /// The job's steps, and where their time goes.
    pub fn timing(&self) -> &Timing {
        &self.examined().0
    }

    /// What slows the job, in words.
    pub fn findings(&self) -> &[Finding] {
        &self.examined().1
    }

    /// Every row with the index of its group: the costliest first, then the most frequent.
    pub fn by_cost(&self) -> Vec<(usize, &ProfileRow)> {
        let groups = self.groups.iter().enumerate();
        let mut rows: Vec<_> =
            groups.flat_map(|(at, group)| group.rows.iter().map(move |row| (at, row))).collect();
        let cost = |row: &ProfileRow| row.totals.estimated_ns().unwrap_or(0.0);
        rows.sort_by(|(_, a), (_, b)| {
            cost(b).total_cmp(&cost(a)).then(b.totals.ops.cmp(&a.totals.ops))
        });
        rows
    }

    /// The `most` costliest rows in the order of a table, and how many are left out.
    pub fn table_rows(&self, most: usize) -> (Vec<(usize, &ProfileRow)>, usize) {
        let mut rows = self.by_cost();
        let left_out = rows.len().saturating_sub(most);
        rows.truncate(most);
        rows.sort_by_key(|&(group, row)| (group, &row.kind));
        (rows, left_out)
    }

    /// The phases that any op entered.
    pub fn phases(&self) -> Vec<Phase> {
        let entered =
            |phase: &Phase| self.profile.totals.latency.phase_ns[*phase as usize].is_some();
        Phase::ALL.iter().copied().filter(entered).collect()
    }

    /// The estimated time that one rank spent in ops, on average, such as `about 2.00 s`.
    pub fn time_per_rank(&self) -> Option<String> {
        let Profile { estimated_ns, ranks, .. } = self.profile;
        let untimed = |row: &ProfileRow| row.totals.latency.count == 0;
        let hedge = if self.profile.rows.iter().any(untimed) { "at least" } else { "about" };
        let time = text::duration((estimated_ns / ranks as f64) as u64);
        (estimated_ns > 0.0).then(|| format!("{hedge} {time}"))
    }

    /// Such as `4 ranks`, or `3 of 4 ranks` when records are missing.
    pub fn ranks(&self) -> String {
        match self.job.world_size().filter(|&size| size as usize > self.profile.ranks) {
            Some(size) => format!("{} of {}", self.profile.ranks, counted(size, "rank")),
            None => counted(self.profile.ranks, "rank"),
        }
    }

    /// Such as `4 ranks, 16,000 ops, 160 samples, 0 dropped`.
    pub fn counts(&self) -> String {
        let totals = &self.profile.totals;
        let mut parts =
            vec![self.ranks(), counted(totals.ops, "op"), counted(totals.samples, "sample")];
        if totals.forced > 0 {
            parts.push(format!("{} forced", count(totals.forced)));
        }
        parts.push(format!("{} dropped", count(totals.dropped)));
        parts.join(", ")
    }

    /// A group's title, with its part of the time when there are others.
    pub fn heading(&self, group: usize) -> String {
        let title = words::group_title(self.job, &self.groups[group]);
        let estimated_ns = self.groups[group].estimated_ns();
        if self.groups.len() == 1 || estimated_ns == 0.0 {
            return title;
        }
        let share = words::percent(Some(estimated_ns / self.profile.estimated_ns));
        format!("{title}: {share} of the time")
    }

    /// A row's op, algorithm, size, ops and samples, then p50, p99, max, bandwidth, share of time
    /// and `phases` if the job has any times.
    pub fn cells(&self, row: &ProfileRow, phases: &[Phase]) -> Vec<String> {
        let totals = &row.totals;
        let mut cells = vec![
            row.kind.op.to_string(),
            words::algo(&row.kind),
            words::size(&row.kind),
            count(totals.ops),
            count(totals.samples),
        ];
        if self.is_timed() {
            let times = stats::quantiles_ns(&totals.latency, [0.5, 0.99, 1.0]);
            cells.extend((0..3).map(|at| words::duration(times.map(|times| times[at]))));
            cells.extend([
                words::bandwidth(row.busbw_gbs()),
                words::percent(self.profile.share(row)),
            ]);
            cells.extend(phases.iter().map(|&phase| words::percent(totals.phase_share(phase))));
        }
        cells
    }

    /// Whether any op has a time.
    pub fn is_timed(&self) -> bool {
        self.profile.totals.latency.count > 0
    }
}
