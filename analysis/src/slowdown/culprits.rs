//! What fixing each suspect would save. Those that are worth it are the culprits.

use std::ops::Range;

use super::numbers::share;
use super::replay::{Outcome, Replay};
use super::suspects::{Baselines, Suspect};
use super::timeline::Segment;
use super::{Study, THRESHOLD, cores};
use crate::matching::OpRef;
use crate::sorted;

/// Suspects within this factor of each other are fixed together, as one alone would save little.
const ALIKE: f64 = 0.6;
const MOST_GROUPS: usize = 3;
/// Each check takes time in proportion to the ranks, so no more suspects than this get one.
const MOST_SLOW_CORES: usize = 64;

/// What the slow ranks have in common.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Nothing that is known.
    Ranks,
    /// They are all the ranks of these hosts.
    Hosts(Vec<String>),
    /// They are these stages of a pipeline, in every replica.
    Stages(Vec<u32>),
}

/// Ranks whose own work keeps the others waiting. Times are nanoseconds in one step.
#[derive(Clone, Debug, PartialEq)]
pub struct Culprit {
    /// As indices into the job's ranks, sorted.
    pub ranks: Vec<usize>,
    /// What they have in common.
    pub kind: Kind,
    /// The step at which they turned slow, if they were not from the start.
    pub onset_step: Option<u64>,
    /// The step time since then.
    pub step_ns: f64,
    /// How much longer they work than their peers.
    pub excess_ns: f64,
    /// What it would save if they did not, once the culprits before them are fixed.
    pub saving_ns: f64,
    /// The saving comes from a replay. If not, it is taken to be all of the excess.
    pub replayed: bool,
    /// The op before which most of the excess lies.
    pub before: Option<OpRef>,
    /// The ranks that wait for them in ops that they share.
    pub waiting: Vec<usize>,
    /// The ranks that wait for those in turn.
    pub waiting_in_turn: Vec<usize>,
}

/// The culprits, the costliest first. `replay` comes with its outcome for the recorded times.
pub(super) fn find(
    study: &Study,
    baselines: &Baselines,
    replay: Option<(&Replay, &Outcome)>,
) -> Vec<Culprit> {
    let (table, mut suspects) = (&study.table, baselines.suspects());
    if suspects.len() <= MOST_SLOW_CORES {
        suspects
            .retain(|one| one.is_role || !cores::explain(study, one.role, one.ranks[0], one.from));
    }
    let mut suspected = vec![false; study.lines.len()];
    suspects.iter().filter(|one| !one.is_role).for_each(|one| suspected[one.ranks[0]] = true);
    let mut fixes =
        Fixes { study, baselines, suspected, work: vec![Vec::new(); study.lines.len()] };
    let (mut culprits, mut proven, mut saved) = (Vec::<Culprit>::new(), 0, 0.0);
    let (mut rest, mut last) = (&suspects[..], None);
    while let Some(heaviest) = rest.first().filter(|_| culprits.len() < MOST_GROUPS) {
        let alike = rest.iter().take_while(|one| one.excess_ns >= ALIKE * heaviest.excess_ns);
        let group;
        (group, rest) = rest.split_at(alike.count().max(1));
        let ranks = sorted(group.iter().flat_map(|one| &one.ranks).copied());
        let columns = heaviest.from..table.columns.len();
        let step_ns = table.step_ns(columns.clone());
        let mut culprit = Culprit {
            kind: kind(study, group, &ranks),
            ranks,
            onset_step: group.iter().map(|one| one.onset).min().flatten(),
            step_ns,
            excess_ns: heaviest.excess_ns,
            saving_ns: heaviest.excess_ns - rest.first().map_or(0.0, |next| next.excess_ns),
            replayed: false,
            before: None,
            waiting: Vec::new(),
            waiting_in_turn: Vec::new(),
        };
        let steps = study.held_steps(columns);
        if !steps.is_empty() {
            group.iter().for_each(|suspect| fixes.add(suspect));
            culprit.before = fixes.most_removed(heaviest.ranks[0]);
        }
        if let Some((replay, recorded)) = replay.filter(|_| !steps.is_empty()) {
            let work = |rank: usize, at: usize, segment: &Segment| {
                fixes.work[rank].get(at).copied().unwrap_or(segment.work)
            };
            let fixed = replay.run(work, |_, _, segment| segment.transfer);
            let unfixed = last.as_ref().unwrap_or(recorded);
            culprit.saving_ns = (unfixed.time(&steps) - fixed.time(&steps)) / steps.len() as f64;
            culprit.replayed = true;
            follow_waits(study, &mut culprit, &steps, unfixed, &fixed);
            last = Some(fixed);
        }
        culprit.saving_ns = culprit.saving_ns.clamp(0.0, step_ns.max(0.0));
        let part = share(culprit.saving_ns, step_ns);
        saved += part;
        culprits.push(culprit);
        if part >= THRESHOLD || (proven == 0 && saved >= THRESHOLD) {
            proven = culprits.len();
        }
    }
    culprits.truncate(proven);
    // One that nobody waits for is not at fault, however long it works.
    culprits.retain(|one| !one.replayed || one.waiting.len() + one.waiting_in_turn.len() > 0);
    culprits
}

fn kind(study: &Study, group: &[Suspect], ranks: &[usize]) -> Kind {
    let stage =
        |one: &Suspect| Some(study.roles.places[one.ranks[0]].filter(|_| one.is_role)?.stage);
    if let Some(stages) = group.iter().map(stage).collect::<Option<Vec<u32>>>() {
        return Kind::Stages(sorted(stages));
    }
    let records = study.matching.job.ranks();
    let hosts = ranks.iter().map(|&rank| records[rank].host.as_deref()).collect::<Option<Vec<_>>>();
    let hosts = sorted(hosts.unwrap_or_default());
    let on_them = records.iter().filter_map(|rank| rank.host.as_deref());
    let on_them = on_them.filter(|host| hosts.binary_search(host).is_ok()).count();
    match on_them == ranks.len() && ranks.len() > hosts.len() {
        true => Kind::Hosts(hosts.into_iter().map(str::to_owned).collect()),
        false => Kind::Ranks,
    }
}

/// Finds the ranks whose waiting the fix would end, and which of them wait for the culprit itself.
fn follow_waits(
    study: &Study,
    culprit: &mut Culprit,
    steps: &Range<u32>,
    unfixed: &Outcome,
    fixed: &Outcome,
) {
    let notable = culprit.saving_ns.max(culprit.excess_ns / 4.0) * steps.len() as f64 / 4.0;
    let is_culprit = |rank: usize| culprit.ranks.binary_search(&rank).is_ok();
    for &rank in study.steps.ranks.iter().filter(|&&rank| !is_culprit(rank)) {
        let for_it = study.lines[rank].during(steps.clone()).iter().filter(|segment| {
            let arrival = study.arrivals.all.get(segment.needs as usize);
            arrival.is_some_and(|arrival| is_culprit(arrival.last as usize))
        });
        if for_it.map(|segment| f64::from(segment.wait)).sum::<f64>() >= notable {
            culprit.waiting.push(rank);
        } else if unfixed.waits[rank] - fixed.waits[rank] >= notable {
            culprit.waiting_in_turn.push(rank);
        }
    }
}

/// The work of the suspects as it would be if they were like their peers.
struct Fixes<'a> {
    study: &'a Study<'a>,
    baselines: &'a Baselines<'a>,
    /// By rank.
    suspected: Vec<bool>,
    /// By rank and segment. Empty for a rank that is as recorded.
    work: Vec<Vec<f32>>,
}

impl Fixes<'_> {
    fn add(&mut self, suspect: &Suspect) {
        let Study { lines, table, roles, .. } = self.study;
        let total = |rank: &usize| table.work[*rank][suspect.from..].iter().sum::<f32>();
        let peers = roles.members[suspect.role].iter().filter(|&&rank| !self.suspected[rank]);
        let mut peers: Vec<(f32, usize)> = peers.map(|rank| (total(rank), *rank)).collect();
        peers.sort_by(|a, b| a.0.total_cmp(&b.0));
        let peer =
            peers.get(peers.len() / 2).filter(|_| !suspect.is_role).map(|peer| &lines[peer.1]);
        let of_role = &self.baselines.of_role[suspect.role];
        for &rank in &suspect.ranks {
            let (line, work) = (&lines[rank], &mut self.work[rank]);
            if work.is_empty() {
                work.extend(line.segments.iter().map(|segment| segment.work));
            }
            for (column, held) in table.held.iter().enumerate().skip(suspect.from) {
                for step in held.clone() {
                    let range = line.range(step..step + 1);
                    let (own, work) = (&line.segments[range.clone()], &mut work[range]);
                    let like = peer.map(|peer| peer.during(step..step + 1));
                    if like.is_some_and(|like| copy_shorter(own, like, work)) {
                        continue;
                    }
                    let excess = match suspect.is_role {
                        true => of_role[column] - self.baselines.overall[column],
                        false => f64::from(work.iter().sum::<f32>()) - of_role[column],
                    };
                    shorten_longest(work, excess as f32);
                }
            }
        }
    }

    fn most_removed(&self, rank: usize) -> Option<OpRef> {
        let mut by_kind = vec![(0.0, 0); self.study.kinds.len()];
        for (segment, fixed) in self.study.lines[rank].segments.iter().zip(&self.work[rank]) {
            let (removed, op) = &mut by_kind[segment.kind as usize];
            (*removed, *op) = (*removed + f64::from(segment.work - fixed), segment.op);
        }
        let (removed, op) = by_kind.into_iter().max_by(|a, b| a.0.total_cmp(&b.0))?;
        (removed > 0.0).then_some(OpRef { rank: rank as _, op: op as _ })
    }
}

/// Cuts each piece of work down to that of a peer, if the peer made the same calls.
fn copy_shorter(own: &[Segment], peer: &[Segment], work: &mut [f32]) -> bool {
    let alike = |(a, b): (&Segment, &Segment)| a.begins == b.begins && a.ends == b.ends;
    let same = own.len() == peer.len() && own.iter().zip(peer).all(alike);
    if same {
        work.iter_mut().zip(peer).for_each(|(work, peer)| *work = work.min(peer.work));
    }
    same
}

/// Takes an amount from the longest pieces, levelling them: a delay is likeliest to be in those.
fn shorten_longest(work: &mut [f32], amount: f32) {
    let mut longest = work.to_vec();
    longest.sort_unstable_by(|a, b| b.total_cmp(a));
    let mut sum = -amount.max(0.0);
    let level = (0..longest.len()).find_map(|at| {
        sum += longest[at];
        let level = sum / (at + 1) as f32;
        (level >= longest.get(at + 1).copied().unwrap_or(0.0)).then_some(level)
    });
    work.iter_mut().for_each(|work| *work = work.min(level.unwrap_or(0.0)));
}
