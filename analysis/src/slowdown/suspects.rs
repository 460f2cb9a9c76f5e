//! Tells ranks that work longer than their peers, step after step, from noise and wandering pauses.

use std::ops::Range;

use super::numbers::{median, share, weighted_quantile};
use super::onset;
use super::stages::Roles;
use super::table::Table;
use super::{SIGNIFICANT_NS, THRESHOLD};

/// How many times the noise, or the usual rank's excess, sets a rank apart.
const STANDS_OUT: f64 = 4.0;
/// The run is cut into this many parts, so that one long pause does not pass for a habit.
const PARTS: usize = 8;
/// How many other ranks a suspect is compared with.
const WITNESSES: usize = 16;

/// A rank that works longer than the others of its role, or a role that does so than the others.
pub(super) struct Suspect {
    pub ranks: Vec<usize>,
    pub role: usize,
    pub is_role: bool,
    /// The first column in which it does.
    pub from: usize,
    /// The step at which it began to, if not from the start.
    pub onset: Option<u64>,
    /// By how much in a step, from then on.
    pub excess_ns: f64,
}

/// What a rank's work is measured against.
pub(super) struct Baselines<'a> {
    table: &'a Table,
    roles: &'a Roles,
    /// By role and column: the work of its median rank.
    pub of_role: Vec<Vec<f64>>,
    /// By column: that of the median role.
    pub overall: Vec<f64>,
    /// How many ops each timed one stands for.
    weight: f64,
    /// How much a rank's work usually changes from one step to the next.
    noise: f64,
    /// The excess of some ranks, spread over the job.
    witnesses: Vec<(usize, Vec<f64>)>,
}

impl<'a> Baselines<'a> {
    pub fn new(table: &'a Table, roles: &'a Roles, weight: f64) -> Self {
        let columns = 0..table.columns.len();
        let of =
            |ranks: &Vec<usize>, at: usize| median(ranks.iter().map(|&r| table.work[r][at].into()));
        let of_role =
            roles.members.iter().map(|ranks| columns.clone().map(|at| of(ranks, at)).collect());
        let of_role: Vec<Vec<f64>> = of_role.collect();
        let overall = columns.map(|at| {
            let sized = of_role.iter().zip(&roles.members);
            weighted_quantile(
                sized.map(|(work, ranks)| (work[at], ranks.len() as f64)).collect(),
                0.5,
            )
        });
        let overall = overall.collect();
        let mut baselines =
            Self { table, roles, of_role, overall, weight, noise: 0.0, witnesses: Vec::new() };
        let all: Vec<(usize, usize)> = baselines.ranks().collect();
        let some = || all.iter().step_by(all.len().div_ceil(WITNESSES).max(1));
        let changes = some().flat_map(|&(_, rank)| table.work[rank].windows(2));
        baselines.noise = weight * median(changes.map(|pair| f64::from(pair[1] - pair[0]).abs()));
        baselines.witnesses =
            some().map(|&(role, rank)| (rank, baselines.total_excess(role, rank))).collect();
        baselines
    }

    /// Each rank, after its role.
    pub fn ranks(&self) -> impl Iterator<Item = (usize, usize)> + use<'a> {
        let roles = self.roles.members.iter().enumerate();
        roles.flat_map(|(role, ranks)| ranks.iter().map(move |&rank| (role, rank)))
    }

    fn over(&self, work: impl Iterator<Item = f64>, baseline: &[f64]) -> Vec<f64> {
        work.zip(baseline).map(|(own, usual)| self.weight * (own - usual)).collect()
    }

    fn work(&self, rank: usize) -> impl Iterator<Item = f64> + use<'a> {
        self.table.work[rank].iter().map(|&work| f64::from(work))
    }

    /// By column: how much longer a rank worked than its role's median rank, or than the job's if
    /// its role has no other.
    pub fn total_excess(&self, role: usize, rank: usize) -> Vec<f64> {
        let alone = self.roles.members[role].len() == 1;
        self.over(self.work(rank), if alone { &self.overall } else { &self.of_role[role] })
    }

    /// The suspects, the heaviest first.
    pub fn suspects(&self) -> Vec<Suspect> {
        let ranks = self.ranks().filter_map(|(role, rank)| {
            self.judge(&[rank], role, false, &self.over(self.work(rank), &self.of_role[role]))
        });
        let roles = self.roles.members.iter().enumerate().filter_map(|(role, ranks)| {
            let excess = self.over(self.of_role[role].iter().copied(), &self.overall);
            // The median is heavy if most ranks are, and then the others have no part in it.
            let own = |rank| self.over(self.work(rank), &self.overall).iter().sum::<f64>();
            let least = excess.iter().sum::<f64>() / 4.0;
            let heavy: Vec<usize> =
                ranks.iter().copied().filter(|&rank| own(rank) >= least).collect();
            self.judge(if heavy.is_empty() { ranks } else { &heavy }, role, true, &excess)
        });
        let mut suspects: Vec<Suspect> = ranks.chain(roles).collect();
        suspects.sort_by(|a, b| b.excess_ns.total_cmp(&a.excess_ns));
        suspects
    }

    fn judge(
        &self,
        ranks: &[usize],
        role: usize,
        is_role: bool,
        excess: &[f64],
    ) -> Option<Suspect> {
        let (table, end) = (self.table, excess.len());
        let notable = |at: &usize| excess[*at] >= THRESHOLD / 2.0 * table.columns[*at].step_ns;
        if (0..end).filter(notable).count() < 2 {
            return None;
        }
        let witnesses = self.witnesses.iter().filter(|(rank, _)| !ranks.contains(rank));
        let others: Vec<&[f64]> = witnesses.map(|(_, excess)| &excess[..]).collect();
        let persists =
            |from| self.is_steady(excess, from) || self.is_regular(excess, &others, from);
        let split = onset::rise(table, excess)
            .filter(|&split| self.is_new(excess, &others, split) && persists(split));
        let from = split.or(persists(0).then_some(0))?;
        Some(Suspect {
            ranks: ranks.to_vec(),
            role,
            is_role,
            from,
            onset: split.filter(|_| table.has_steps).map(|at| onset::step_of(table, excess, at)),
            excess_ns: table.mean(from..end, |at| excess[at]),
        })
    }

    /// Whether it is there in nearly every step from a column on.
    fn is_steady(&self, excess: &[f64], from: usize) -> bool {
        let (columns, values) = (from..excess.len(), &excess[from..]);
        let level = median(values.iter().copied());
        let step_ns = median(self.table.columns[from..].iter().map(|column| column.step_ns));
        let all = values.len() as f64;
        let late = values.iter().filter(|&&excess| excess >= level / 3.0).count() as f64;
        let lost = level * self.table.total(columns, |_| 1.0);
        // Standard deviations beyond the half that chance would give. A start that was picked to
        // fit needs more.
        let sigmas = if from == 0 { 3.0 } else { 4.0 };
        let by_count = late >= (all + sigmas * all.sqrt()) / 2.0 && level >= self.noise;
        let by_size = late >= 0.8 * all && level >= STANDS_OUT * self.noise;
        let enough = match values.len() {
            _ if from > 0 => lost >= 2.0 * SIGNIFICANT_NS,
            ..8 => lost >= 2.0 * SIGNIFICANT_NS && late == all && by_size,
            16.. if late == all => true,
            _ => lost >= SIGNIFICANT_NS || (late == all && level >= step_ns / 2.0),
        };
        level >= THRESHOLD / 2.0 * step_ns && (by_count || by_size) && enough
    }

    /// Whether it comes back every few steps, on this rank and not on others.
    fn is_regular(&self, excess: &[f64], others: &[&[f64]], from: usize) -> bool {
        let (table, end) = (self.table, excess.len());
        let cost = |excess: &[f64], columns: Range<usize>| {
            let time = table.total(columns.clone(), |at| table.columns[at].step_ns);
            share(table.total(columns, |at| excess[at].max(0.0)), time)
        };
        if end - from < 4 * PARTS || table.total(from..end, |at| excess[at]) < SIGNIFICANT_NS {
            return false;
        }
        let usual = -median(others.iter().map(|other| -cost(other, from..end)));
        let edge = |part: usize| from + part * (end - from) / PARTS;
        let parts = (0..PARTS).map(|part| cost(excess, edge(part)..edge(part + 1)));
        parts.filter(|&cost| cost >= THRESHOLD.max(STANDS_OUT * usual)).count() >= PARTS - 1
    }

    /// Whether nothing like it was seen before a column, on this rank or as a habit of others.
    fn is_new(&self, excess: &[f64], others: &[&[f64]], split: usize) -> bool {
        let level = self.table.mean(split..excess.len(), |at| excess[at]);
        let level =
            level.min(median(excess[split..].iter().copied().filter(|&e| e >= level / 2.0)));
        let longest_run = |values: &[f64], high: bool| {
            let runs = values.split(|&value| (value >= level / 2.0) != high);
            runs.map(<[f64]>::len).max().unwrap_or(0)
        };
        let (before, after) = excess.split_at(split);
        let had_their_turn =
            others.iter().filter(|other| 2 * longest_run(&other[..split], true) >= after.len());
        3.0 * self.table.mean(0..split, |at| excess[at].min(level)) <= level
            && longest_run(before, false) >= 2 * longest_run(after, false)
            && 2 * had_their_turn.count() < others.len().max(1)
    }
}
