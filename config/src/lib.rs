//! Settings from the environment and TOML, as one typed `Config`.
//!
//! This crate is internal and may change in any release. Depend on `collscope` instead.

#![forbid(unsafe_code)]

mod choice;
mod config;
mod environment;
mod error;
mod file;
mod keys;
mod launcher;
mod load;
mod parse;
mod ranks;
mod settings;

pub use choice::{Policy, RecordMode, parse_allgather_algo, parse_allreduce_algo};
pub use collscope_sampling::{SamplingMode, SamplingRegistry};
pub use config::Config;
pub use error::{ConfigError, Origin};
pub use keys::Entry;
pub use launcher::{Launcher, LauncherKind, SUPERVISOR_VARIABLE, supervisor};
pub use parse::{check_dump_template, parse_duration, parse_size};
pub use ranks::RankSet;
pub use settings::Value;
