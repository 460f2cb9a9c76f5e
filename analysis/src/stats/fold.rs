//! Folds communicators that play the same part, so that a large job's profile fits a page.

use std::collections::BTreeMap;

use collscope_model::Job;
use collscope_model::job::CommId;
use rustc_hash::FxHashMap;

use super::{Kind, Profile, ProfileRow};

/// Up to this many communicators are each shown alone.
const MOST_UNFOLDED: usize = 8;

/// Communicators of one library with the same name and size, such as all tensor-parallel groups.
#[derive(Clone, Debug, PartialEq)]
pub struct CommGroup {
    /// The communicators; never empty.
    pub comms: Vec<CommId>,
    /// Their rows, merged, in the order of [`Kind`].
    pub rows: Vec<ProfileRow>,
}

impl CommGroup {
    /// The running time of all its ops on all ranks.
    pub fn estimated_ns(&self) -> f64 {
        self.rows.iter().filter_map(|row| row.totals.estimated_ns()).sum()
    }

    /// How many ops its ranks issued.
    pub fn ops(&self) -> u64 {
        self.rows.iter().map(|row| row.totals.ops).fold(0, u64::saturating_add)
    }
}

/// The profile's rows by communicator, the costliest first. A few are left apart; many are folded.
pub fn fold(job: &Job, profile: &Profile) -> Vec<CommGroup> {
    let by_comm: Vec<&[ProfileRow]> = profile.rows.chunk_by(|a, b| a.comm == b.comm).collect();
    let apart = by_comm.len() <= MOST_UNFOLDED;
    let mut places = FxHashMap::default();
    let mut groups: Vec<(Vec<CommId>, BTreeMap<&Kind, ProfileRow>)> = Vec::new();
    for rows in by_comm {
        let id = rows[0].comm;
        let comm = job.comm(id);
        let key = (&comm.library, &comm.name, comm.size, apart.then_some(id));
        let place = *places.entry(key).or_insert_with(|| {
            groups.push(Default::default());
            groups.len() - 1
        });
        let (comms, merged) = &mut groups[place];
        comms.push(id);
        for row in rows {
            merged
                .entry(&row.kind)
                .and_modify(|sum| sum.add(row.sampling, &row.totals))
                .or_insert_with(|| row.clone());
        }
    }
    let mut groups: Vec<CommGroup> = groups
        .into_iter()
        .map(|(comms, rows)| CommGroup { comms, rows: rows.into_values().collect() })
        .collect();
    groups
        .sort_by(|a, b| b.estimated_ns().total_cmp(&a.estimated_ns()).then(b.ops().cmp(&a.ops())));
    groups
}
