//! Who hung or slowed a job.
