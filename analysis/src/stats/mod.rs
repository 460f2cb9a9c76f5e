//! Where a job's collective time went: exact counts beside sampled times.

mod fold;
mod latency;
mod position;
mod profile;
mod row;
mod sites;
#[cfg(test)]
mod tests;

pub use fold::{CommGroup, fold};
pub use latency::{histogram, merge, quantile_ns, quantiles_ns};
pub use position::{Position, is_unfinished, state_name};
pub use profile::{Profile, op_bytes, profile};
pub use row::{Kind, ProfileRow, Sampling, Totals};
pub use sites::{SiteCost, call_sites};
