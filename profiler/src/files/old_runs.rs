//! Has one process for each folder remove the old runs in it.

use collscope_record::reader::{Retention, remove_old_runs};

use super::Files;
use crate::Config;
use crate::say::info;
use crate::threads::ThreadGroup;

impl Files {
    /// Does it in the background, on one of these threads.
    pub fn remove_old_runs(&self, config: &Config, threads: &ThreadGroup) {
        let retention = Retention { max_age: config.max_run_age, max_bytes: config.max_dir_size };
        let is_first = self.recorder.launcher.as_ref().is_none_or(|launcher| {
            let is_local = self.recorder.store.is_mapped();
            launcher.rank == 0 || (is_local && launcher.local_rank == Some(0))
        });
        // `collscope run` does it before it starts the job.
        let is_wanted = retention.is_set() && is_first && collscope_config::supervisor().is_none();
        let Some(dir) = self.dir().filter(|_| is_wanted).map(ToOwned::to_owned) else { return };
        threads.spawn("tidy", move || {
            if let runs @ 1.. = remove_old_runs(std::slice::from_ref(&dir), retention) {
                info!("removed {runs} of the old runs in {}", dir.display());
            }
        });
    }
}
