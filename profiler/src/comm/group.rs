//! What the ops of one batch share.

use std::sync::OnceLock;

#[derive(Debug)]
pub(crate) struct GroupState {
    pub number: u32,
    /// The count that decided whether its sends and receives are traced, and the decision.
    pub decision: OnceLock<(u64, bool)>,
}

impl GroupState {
    pub fn new(number: u32) -> Self {
        Self { number, decision: OnceLock::new() }
    }
}
