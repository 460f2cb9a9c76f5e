//! Makes and carries out the requests in the control file.

use std::path::Path;
use std::time::{Duration, Instant};

use collscope_record::control::Control;
use collscope_record::layout::Wire;

use super::Files;
use crate::recorder::Recorder;
use crate::stacks::Reason;
use collscope_record::control::WeightChange;

/// Failures this soon after a request for dumps are part of the same trouble.
const SAME_TROUBLE: Duration = Duration::from_secs(60);

pub(super) struct Requests {
    /// What the file held when it was last read. What stood at the start was meant for another run.
    known: Control,
    /// The last request that a rank in trouble made, and when this process learnt of it.
    trouble: Option<(u64, Instant)>,
}

impl Requests {
    pub fn new(dir: Option<&Path>, recorder: &Recorder) -> Self {
        let known = dir.and_then(|dir| Control::read(dir).ok()).unwrap_or_default();
        recorder.store.header().control_done.set(known.serial());
        Self { known, trouble: None }
    }
}

impl Files {
    pub(super) fn carry_out_requests(&self, change_weight: impl Fn(&WeightChange)) {
        let Some(dir) = self.dir() else { return };
        let mut requests = self.requests.lock();
        let Some(control) = Control::read(dir).ok().filter(|control| *control != requests.known)
        else {
            return;
        };
        // Compared, not counted: a file that was deleted starts its numbers again.
        let changes =
            control.weights.iter().filter(|change| !requests.known.weights.contains(change));
        changes.for_each(change_weight);
        let header = self.recorder.store.header();
        if control.dump != requests.known.dump && control.dump != 0 {
            if control.dump_for_trouble {
                requests.trouble = Some((control.dump, Instant::now()));
            }
            let reason = if control.dump_for_trouble { Reason::Trouble } else { Reason::Request };
            if self.try_dump(None, reason) {
                header.dump_done.set(control.dump);
            }
        }
        header.control_done.publish(control.serial());
        requests.known = control;
        self.publish_snapshot();
    }

    /// Dumps, and asks all other ranks to unless one has already. Gives the request's number.
    pub fn dump_for_trouble(&self, rank: u32) -> Option<u64> {
        let mut requests = self.requests.lock();
        let recent = requests.trouble.filter(|(_, since)| since.elapsed() < SAME_TROUBLE);
        let request = recent.map(|(request, _)| request).or_else(|| {
            let dir = self.dir()?;
            let _ = std::fs::create_dir_all(dir);
            let has_it = |it: &Control| it.dump != requests.known.dump && it.dump_for_trouble;
            let ask = |control: &mut Control| {
                if !has_it(control) {
                    control.request_dump(true);
                }
            };
            // All ranks time out together, and need not all queue for the file's lock.
            let standing = Control::read(dir).ok().filter(has_it);
            let asked = standing.map_or_else(|| Control::update(dir, ask), Ok).map_err(|error| {
                self.warn_once.warn(format_args!(
                    "cannot ask other ranks to dump through {}: {error}",
                    dir.display()
                ));
            });
            let request = asked.ok()?.dump;
            (requests.known.dump, requests.known.dump_for_trouble) = (request, true);
            requests.trouble = Some((request, Instant::now()));
            Some(request)
        });
        if self.try_dump(Some(rank), Reason::Trouble) {
            self.recorder.store.header().dump_done.set(requests.known.dump);
        }
        request
    }
}
