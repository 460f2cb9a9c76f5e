//! Verdicts on jobs that are written out by hand, simulated, or random.

mod calls;
mod failures;
mod frozen;
mod jobs;
mod liveness;
mod lost_evidence;
mod matching;
mod mpi;
mod nonsense;
mod simulator;
mod sources;
mod text;
