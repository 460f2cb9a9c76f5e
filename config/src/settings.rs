//! The table of settings: how each is read and shown.

use std::path::PathBuf;

use serde::Serialize;

use crate::config::{Config, Library};
use crate::{choice, parse};

/// A setting's value, as `collscope config` shows it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(untagged)]
pub enum Value {
    /// There is none.
    Unset,
    /// A switch.
    Bool(bool),
    /// A whole number.
    Integer(i64),
    /// Anything else, in a form that the setting accepts.
    Text(String),
}

impl std::fmt::Display for Value {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Unset => f.pad("none"),
            Self::Bool(value) => value.fmt(f),
            Self::Integer(value) => value.fmt(f),
            Self::Text(value) => f.pad(value),
        }
    }
}

/// One key of `T`, which is the whole [`Config`] or one [`Library`].
pub(crate) struct Setting<T> {
    pub key: &'static str,
    pub set: fn(&mut T, &str) -> Result<(), String>,
    pub get: fn(&T) -> Value,
}

macro_rules! settings {
    ($($key:ident: $parse:expr => $show:expr,)+) => {
        &[$(Setting {
            key: stringify!($key),
            set: |target, text| $parse(text).map(|value| target.$key = value.into()),
            get: |target| $show(&target.$key),
        },)+]
    };
}

pub(crate) const SETTINGS: &[Setting<Config>] = settings! {
    enable: parse::boolean => flag,
    dir: any_path => path,
    sampling_weight: parse::weight => integer,
    sampling_mode: choice::sampling_mode => text,
    step_interval: parse::step_interval => integer,
    report_ranks: rank_set => text,
    buffer_size: entries => count,
    sample_capacity: entries => count,
    timeout: parse::positive_duration => duration,
    on_timeout: choice::policy => text,
    dump_file: dump_template => optional,
    dump_pipe: any_path => path,
    max_dumps: few => count,
    stacks: parse::boolean => flag,
    record_mode: choice::record_mode => text,
    snapshot_interval: parse::positive_duration => duration,
    max_record_size: record_size => size,
    max_run_age: parse::positive_duration => optional_duration,
    max_dir_size: parse::parse_size => optional_size,
    position_lines: parse::boolean => flag,
    run_id: any_text => optional,
    call_log: parse::boolean => flag,
    connect_timeout: parse::positive_duration => duration,
    rendezvous_dir: any_path => path,
    allreduce_algo: choice::parse_allreduce_algo => algo,
    allgather_algo: choice::parse_allgather_algo => algo,
    gpu_event_pool: few => count,
    kernel_events: parse::boolean => flag,
    network_events: parse::boolean => flag,
    nccl_second_plugin: any_text => optional,
};

/// The keys of a `[library.<name>]` table.
pub(crate) const LIBRARY_SETTINGS: &[Setting<Library>] = settings! {
    sampling_weight: parse::weight => optional_integer,
    step_interval: parse::step_interval => optional_integer,
    report_ranks: rank_set => optional,
};

/// What follows a library's name in CTRAN's and MCCL's variables, and the library's key it sets.
pub(crate) const LIBRARY_VARIABLES: [(&str, &str); 3] = [
    ("_CTRAN_ALGO_PROFILING_SAMPLING_WEIGHT", "sampling_weight"),
    ("_PROFILER_STEP_LOGGING_INTERVAL", "step_interval"),
    ("_FILTER_PROFILER_LOGGING_BY_RANKS", "report_ranks"),
];

/// CTRAN's variables that stand for one of our keys.
pub(crate) const ALIASES: [(&str, &str); 2] =
    [("NCCL_ALLREDUCE_ALGO", "allreduce_algo"), ("NCCL_ALLGATHER_ALGO", "allgather_algo")];

fn any_text(text: &str) -> Result<String, String> {
    Ok(text.to_owned())
}

fn any_path(text: &str) -> Result<PathBuf, String> {
    Ok(parse::path(text))
}

fn rank_set(text: &str) -> Result<crate::RankSet, String> {
    text.parse().map_err(|error: crate::ConfigError| error.0)
}

fn entries(text: &str) -> Result<usize, String> {
    parse::count(text, 1 << 24)
}

fn few(text: &str) -> Result<usize, String> {
    parse::count(text, 1 << 16)
}

fn dump_template(text: &str) -> Result<String, String> {
    parse::check_dump_template(text)?;
    Ok(parse::path(text).to_string_lossy().into_owned())
}

fn record_size(text: &str) -> Result<u64, String> {
    let size = Some(parse::parse_size(text)?).filter(|size| (4 << 20..=16 << 30).contains(size));
    size.ok_or_else(|| "expected a size from 4M to 16G".to_owned())
}

fn flag(value: &bool) -> Value {
    Value::Bool(*value)
}

fn integer(value: &i64) -> Value {
    Value::Integer(*value)
}

fn optional_integer(value: &Option<i64>) -> Value {
    value.map_or(Value::Unset, Value::Integer)
}

fn count(value: &usize) -> Value {
    Value::Integer(*value as i64)
}

fn text(value: &impl ToString) -> Value {
    Value::Text(value.to_string())
}

fn optional(value: &Option<impl ToString>) -> Value {
    value.as_ref().map_or(Value::Unset, text)
}

fn path(value: &Option<PathBuf>) -> Value {
    optional(&value.as_ref().map(|path| path.display()))
}

fn duration(value: &std::time::Duration) -> Value {
    Value::Text(parse::show_duration(*value))
}

fn size(value: &u64) -> Value {
    Value::Text(parse::show_size(*value))
}

fn optional_duration(value: &Option<std::time::Duration>) -> Value {
    value.as_ref().map_or(Value::Unset, duration)
}

fn optional_size(value: &Option<u64>) -> Value {
    value.as_ref().map_or(Value::Unset, size)
}

fn algo(value: &Option<String>) -> Value {
    text(&value.as_deref().unwrap_or("auto"))
}
