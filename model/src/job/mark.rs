//! A rank's running totals at one moment of its run.

use super::Time;

/// A rank's totals as one of its ops ended. Marks reach back to its first op, however few ops its
/// record still holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mark {
    /// When that was.
    pub time: Time,
    /// The step that began then, if the job gives steps and one did.
    pub step: Option<u64>,
    /// How many ops had ended.
    pub ops: u64,
    /// For how long the rank had been in at least one op.
    pub in_ops_ns: u64,
    /// Some ops went by unseen, so `in_ops_ns` is an estimate.
    pub estimated: bool,
}
