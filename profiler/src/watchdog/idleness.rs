//! Notices that a rank has stopped issuing ops.
//!
//! Without a shared folder nothing tells the rank that the others wait for that they do. So a rank
//! prints its position when it has begun no op for as long as one may take, and again when it goes on.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use collscope_record::layout::Wire;
use collscope_record::position::Occasion;

use crate::shared::Shared;

/// Lets a rank that is stuck in an op report its timeout first.
const MARGIN: Duration = Duration::from_millis(150);

/// The watchdog's count of how long no op has begun.
pub(super) struct Idleness {
    ops: u64,
    since: Instant,
    is_reported: bool,
}

impl Idleness {
    pub fn new() -> Self {
        Self { ops: 0, since: Instant::now(), is_reported: false }
    }

    pub fn look(&mut self, shared: &Arc<Shared>) {
        if !shared.files.positions.is_on {
            return;
        }
        let (mut ops, mut shortest_timeout_ms) = (0u64, u64::MAX);
        for state in shared.watches.lock().iter().map(|watch| &watch.state) {
            // The one tells a new communicator from none.
            ops = ops.wrapping_add(state.view.header.position.head.get() + 1);
            shortest_timeout_ms = shortest_timeout_ms.min(state.timeout_ms);
        }
        let limit = Duration::from_millis(shortest_timeout_ms).saturating_add(MARGIN);
        let occasion = if ops != self.ops {
            *self = Self { ops, ..Self::new() };
            // After a timeout a program may go on issuing ops, which is no recovery.
            let stands = &shared.files.positions.stands;
            let is_well = || shared.comms().iter().all(|state| state.has_recovered());
            (stands.load(Relaxed) && is_well() && stands.swap(false, Relaxed))
                .then_some(Occasion::Resumed)
        } else {
            let is_due = !self.is_reported && self.since.elapsed() > limit;
            self.is_reported |= is_due;
            is_due.then_some(Occasion::Idle)
        };
        if let Some(occasion) = occasion {
            let own = shared.clone();
            shared.incidents.spawn("position", move || own.files.print_position(occasion));
        }
    }
}
