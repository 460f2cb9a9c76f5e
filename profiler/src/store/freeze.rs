//! Notes in the header that the process was frozen, once it runs again.
//!
//! Launchers send SIGCONT before SIGTERM. A frozen rank then beats again, and without this note
//! its record would look like those of the ranks that waited for it.

use std::time::{Duration, Instant};

use collscope_record::layout::{Header, Wire};

/// A shorter gap between two heartbeats is a busy host.
const SHORTEST: Duration = Duration::from_millis(500);

/// The last heartbeat, on a clock that nobody sets.
#[derive(Default)]
pub(super) struct LastBeat(Option<Instant>);

impl LastBeat {
    /// Call it before the heartbeat is written, so that no reader sees that without the gap.
    pub fn advance(&mut self, header: &Header, unix_ns: u64) {
        let now = Instant::now();
        if let Some(gap) = self.0.replace(now).map(|last| now - last).filter(|&gap| gap > SHORTEST)
        {
            // A reader takes an end before its start for no freeze at all.
            header.frozen_from.publish(unix_ns.saturating_sub(gap.as_nanos() as u64));
            header.frozen_until.publish(unix_ns);
        }
    }
}
