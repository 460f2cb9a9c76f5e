//! `collscope run` and `collscope paths`, as a user runs them.

mod console;
mod no_shared_folder;
mod old_runs;
mod set_up;
mod signals;
mod support;
mod verdicts;
