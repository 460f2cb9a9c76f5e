//! The one table from roots to verdicts.
//!
//! The roots of the lowest tier that the graph has are the job's causes, so weak evidence counts
//! only where nothing stronger does. No row changes what another row found.

use super::graph::Graph;
use super::roots::{Root, RootKind, Subject};
use crate::finding::Verdict::{
    AllStuck, DeadRank, Deadlock, Inconclusive, Mismatch, MissingRank, StalledRank,
};
use crate::finding::{Assumption, Verdict};
use crate::{Sorted, sorted};

use Blame::{Direct, Elimination, Majority, Nobody};
use RootKind as Kind;

/// How a root comes to point at its ranks.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Blame {
    /// By what their own records show, or their peers' errors.
    Direct,
    /// By their being the smaller side.
    Majority,
    /// By there being no other cause. A lost record could hide one, and makes them mere suspects.
    Elimination,
    /// It does not.
    Nobody,
}

struct Row {
    kind: RootKind,
    tier: u8,
    verdict: Verdict,
    blame: Blame,
}

/// The tier of what the records prove.
const PROVEN: u8 = 1;
/// The tier of what is never more than a remark.
const REMARK: u8 = u8::MAX;

const fn row(tier: u8, kind: RootKind, verdict: Verdict, blame: Blame) -> Row {
    Row { kind, tier, verdict, blame }
}

/// Within a tier, findings come in this order.
#[rustfmt::skip]
const TABLE: &[Row] = &[
    row(0,      Kind::Froze,                 DeadRank,     Direct),
    row(0,      Kind::CrossedOrder,          Deadlock,     Majority),
    row(PROVEN, Kind::CallsDiffer,           Mismatch,     Majority),
    row(PROVEN, Kind::Died,                  DeadRank,     Direct),
    row(PROVEN, Kind::Stalled,               StalledRank,  Direct),
    row(PROVEN, Kind::Absent,                MissingRank,  Direct),
    row(PROVEN, Kind::ExtraCall,             Mismatch,     Majority),
    row(PROVEN, Kind::AbsentOrExtra,         MissingRank,  Nobody),
    row(PROVEN, Kind::Cycle,                 Deadlock,     Majority),
    row(PROVEN, Kind::CallsDifferSilently,   Mismatch,     Majority),
    row(2,      Kind::CameLate,              MissingRank,  Direct),
    row(3,      Kind::DiedNamed,             DeadRank,     Direct),
    row(3,      Kind::DiedSuddenly,          DeadRank,     Elimination),
    row(4,      Kind::LostPeer,              DeadRank,     Direct),
    row(5,      Kind::StalledUntimed,        StalledRank,  Direct),
    row(5,      Kind::StalledOrLost,         StalledRank,  Nobody),
    row(6,      Kind::EndedInOp,             DeadRank,     Elimination),
    row(6,      Kind::Dropped,               MissingRank,  Elimination),
    row(7,      Kind::LeftEarly,             MissingRank,  Direct),
    row(8,      Kind::NoProgress,            MissingRank,  Elimination),
    row(9,      Kind::AbsentAmongOthers,     MissingRank,  Elimination),
    row(10,     Kind::CrossedOrderTimedOut,  Deadlock,     Majority),
    row(11,     Kind::AllEntered,            AllStuck,     Nobody),
    row(12,     Kind::AbsentIfCurrent,       MissingRank,  Direct),
    row(12,     Kind::StalledIfCurrent,      StalledRank,  Direct),
    row(13,     Kind::NoRecord,              DeadRank,     Direct),
    row(14,     Kind::FailedAlone,           StalledRank,  Elimination),
    row(15,     Kind::LooseCycle,            Deadlock,     Nobody),
    row(16,     Kind::Unseen,                Inconclusive, Nobody),
    row(17,     Kind::AllEnteredAmongOthers, AllStuck,     Nobody),
    row(REMARK, Kind::RiskyOrder,            Deadlock,     Nobody),
];

/// What a root means for the job.
pub struct Conclusion<'a> {
    pub root: Root<'a>,
    pub verdict: Verdict,
    /// It is a cause of the verdict. If not, it may only follow from one, and blames nobody.
    pub is_cause: bool,
    pub culprits: Vec<u32>,
    pub suspects: Vec<u32>,
    pub assumptions: Vec<Assumption>,
    /// It is a tie by itself, and the other roots settled it.
    pub tie_broken: bool,
}

fn place_of(kind: RootKind) -> usize {
    TABLE.iter().position(|row| row.kind == kind).expect("every kind of root has a row")
}

/// The causes, the one that gives the verdict first, and then what is worth a remark.
pub fn conclude<'a>(graph: &Graph, mut roots: Vec<Root<'a>>) -> Vec<Conclusion<'a>> {
    let row = |root: &Root| &TABLE[place_of(root.kind)];
    let most = if graph.is_recorded() { REMARK - 1 } else { PROVEN };
    let tier = roots.iter().map(|root| row(root).tier).min().unwrap_or(most).min(most);
    // A dump that is a moment too early looks like a stall, so beside a proof that is a remark.
    let mismatched = roots.iter().any(|root| matches!(root.subject, Subject::Calls(_)));
    let remarked = |root: &Root| {
        row(root).tier == REMARK
            || (root.kind == Kind::StalledUntimed && tier == PROVEN && !mismatched)
    };
    roots.retain(|root| row(root).tier == tier || remarked(root));

    let (lost, aftermath) = (graph.lost_evidence(), Aftermath::of(graph, &roots));
    let nameless_loss = graph.has_nameless_loss();
    roots.retain(|root| !aftermath.is_mirage(root));
    let conclusions = roots.into_iter().map(|root| {
        let Row { verdict, blame, .. } = *row(&root);
        let others = lost.iter().filter(|&&rank| blame == Elimination && !root.ranks.has(rank));
        let others: Vec<u32> = others.copied().collect();
        let convicts = root.decided
            && blame != Nobody
            && others.is_empty()
            && !(blame == Elimination && nameless_loss);
        let culprits = if convicts { root.ranks.clone() } else { Vec::new() };
        let suspects =
            root.ranks.iter().filter(|_| !convicts).chain(&root.bystanders).chain(&others);
        let assumed = [
            (convicts && blame == Majority, Assumption::MajorityIsRight),
            (root.kind == Kind::NoRecord, Assumption::MissingFileMeansDead),
            (
                matches!(root.kind, Kind::CrossedOrder | Kind::CrossedOrderTimedOut),
                Assumption::CallsRunInOrder,
            ),
        ];
        let assumed =
            assumed.into_iter().filter_map(|(holds, assumption)| holds.then_some(assumption));
        let assumptions = sorted(assumed.chain(root.assumptions.iter().copied()));
        let (is_cause, suspects) = (row(&root).tier == tier, sorted(suspects.copied()));
        Conclusion { root, verdict, is_cause, culprits, suspects, assumptions, tie_broken: false }
    });
    let mut conclusions: Vec<Conclusion> = conclusions.collect();

    let independent =
        |found: &&mut Conclusion| found.is_cause && !aftermath.shares_a_comm(graph, &found.root);
    break_ties(conclusions.iter_mut().filter(independent).collect());
    for found in &mut conclusions {
        found.is_cause &= !aftermath.includes(found);
    }
    conclusions.sort_by_key(|found| {
        // Calls that differ come before all that they may have caused.
        let after_calls = !(aftermath.is_real() && matches!(found.root.subject, Subject::Calls(_)));
        (!found.is_cause, after_calls, found.culprits.is_empty(), place_of(found.root.kind))
    });
    conclusions
}

/// What calls that differ do to the rest of the job: its ranks hang in ways that prove nothing.
struct Aftermath {
    comms: Vec<collscope_model::job::CommId>,
    /// The global ranks of the sequences in which calls differ.
    ranks: Vec<u32>,
    /// The global ranks whose last ops are not known to have finished.
    unconfirmed: Vec<u32>,
}

impl Aftermath {
    fn of(graph: &Graph, roots: &[Root]) -> Self {
        let matching = graph.matching;
        let harmful = roots.iter().any(|root| root.kind == Kind::CallsDiffer);
        let sequences = roots.iter().filter_map(|root| match &root.subject {
            Subject::Calls(calls) if harmful => Some(calls.sequence),
            _ => None,
        });
        let ranks = sequences.clone().flat_map(|sequence| matching.participants_of(sequence));
        let mut unconfirmed = if harmful { graph.ranks.unconfirmed() } else { Vec::new() };
        unconfirmed.retain(|&rank| !graph.ranks.states[rank].finalizing);
        Self {
            comms: sorted(sequences.map(|sequence| matching.sequences[sequence].comm)),
            ranks: matching.globals(ranks.map(|participant| participant.rank)),
            unconfirmed: matching.globals(unconfirmed),
        }
    }

    fn is_real(&self) -> bool {
        !self.comms.is_empty()
    }

    /// Without completions, a rank that the calls hold up looks as if it had stopped by itself.
    fn is_mirage(&self, root: &Root) -> bool {
        matches!(root.kind, Kind::Absent | Kind::ExtraCall | Kind::AbsentOrExtra)
            && root.ranks.iter().any(|rank| self.unconfirmed.has(*rank))
    }

    fn shares_a_comm(&self, graph: &Graph, root: &Root) -> bool {
        let id = match &root.subject {
            Subject::Op(id) if self.is_real() => *id,
            Subject::Cycle(links) if self.is_real() => links[0].inside,
            _ => return false,
        };
        self.comms.has(graph.ops[id].comm)
    }

    fn includes(&self, found: &Conclusion) -> bool {
        let involved = found.culprits.iter().any(|rank| self.ranks.has(*rank));
        match found.root.subject {
            Subject::Calls(_) | Subject::Freezes(_) => false,
            Subject::Cycle(_) => self.is_real(),
            Subject::Op(_) => self.is_real() && (involved || found.culprits.is_empty()),
        }
    }
}

/// Settles ties by the other roots: a rank that is blamed elsewhere, or that alone is in several
/// different ties, is the one at odds with the rest.
fn break_ties(mut all: Vec<&mut Conclusion>) {
    let is_tie = |found: &Conclusion| {
        let votes = TABLE[place_of(found.root.kind)].blame == Majority
            || found.root.kind == Kind::AbsentOrExtra;
        votes && found.culprits.is_empty() && !found.suspects.is_empty()
    };
    let mut blamed = sorted(all.iter().flat_map(|found| found.culprits.iter().copied()));
    // One rank that is lined up wrongly, having not yet waited for what it posted, differs from
    // all its peers.
    let is_certain = |found: &Conclusion| !found.assumptions.contains(&Assumption::TransfersLineUp);
    let ties = all.iter().filter(|found| is_tie(found) && is_certain(found));
    let ties = sorted(ties.map(|found| &found.suspects));
    if let ([], [first, others @ ..]) = (&blamed[..], &ties[..]) {
        let in_all = |rank: &u32| others.iter().all(|tie| tie.has(*rank));
        let common: Vec<u32> = first.iter().copied().filter(in_all).collect();
        if common.len() == 1 && !others.is_empty() {
            blamed = common;
        }
    }
    for found in all.iter_mut().filter(|found| is_tie(found)) {
        found.culprits = found.suspects.iter().copied().filter(|rank| blamed.has(*rank)).collect();
        if !found.culprits.is_empty() {
            found.suspects.clear();
            found.assumptions =
                sorted(found.assumptions.iter().copied().chain([Assumption::MajorityIsRight]));
            found.tie_broken = true;
        }
    }
}
