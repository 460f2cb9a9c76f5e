//! Settings that take one of a few names.

use std::fmt;

use collscope_sampling::SamplingMode;

/// What the watchdog does about an op that timed out, once it has logged and dumped.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Policy {
    /// Nothing more.
    Report,
    /// Calls the library's abort callback, if it gave one.
    #[default]
    AbortComm,
    /// Aborts the process.
    AbortProcess,
}

/// How the record gets into its file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum RecordMode {
    /// `Snapshot` on a network file system, else `Mapped`.
    #[default]
    Auto,
    /// The record lives in a memory-mapped file.
    Mapped,
    /// The record lives in memory, and copies are published by rename.
    Snapshot,
}

impl fmt::Display for Policy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Report => "report",
            Self::AbortComm => "abort_comm",
            Self::AbortProcess => "abort_process",
        })
    }
}

impl fmt::Display for RecordMode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Auto => "auto",
            Self::Mapped => "mapped",
            Self::Snapshot => "snapshot",
        })
    }
}

pub(crate) fn policy(text: &str) -> Result<Policy, String> {
    one_of(text, &[Policy::Report, Policy::AbortComm, Policy::AbortProcess])
}

pub(crate) fn record_mode(text: &str) -> Result<RecordMode, String> {
    one_of(text, &[RecordMode::Auto, RecordMode::Mapped, RecordMode::Snapshot])
}

pub(crate) fn sampling_mode(text: &str) -> Result<SamplingMode, String> {
    one_of(text, &[SamplingMode::Modulo, SamplingMode::Stratified])
}

/// An allreduce algorithm's own name, from that or CTRAN's. `None` is the choice by size.
pub fn parse_allreduce_algo(text: &str) -> Result<Option<String>, String> {
    algo(text, &["auto", "direct", "ring"])
}

/// An allgather algorithm's own name, from that or CTRAN's. `None` is the choice by size.
pub fn parse_allgather_algo(text: &str) -> Result<Option<String>, String> {
    algo(text, &["auto", "direct", "ring", "recursive_doubling", "bruck"])
}

fn algo(text: &str, names: &[&str]) -> Result<Option<String>, String> {
    let text = letters(text);
    let ours = match text.as_str() {
        "ctran" | "orig" => "auto",
        "ctdirect" => "direct",
        "ctring" => "ring",
        "ctrd" | "rd" => "recursive_doubling",
        "ctbrucks" | "ctbruck" | "brucks" => "bruck",
        other => other,
    };
    match one_of(ours, names) {
        Ok("auto") => Ok(None),
        Ok(name) => Ok(Some(name.to_owned())),
        Err(reason) => Err(reason + ", or CTRAN's name for one, such as ctring"),
    }
}

fn one_of<T: Copy + fmt::Display>(text: &str, choices: &[T]) -> Result<T, String> {
    let names: Vec<String> = choices.iter().map(T::to_string).collect();
    let found = names.iter().position(|name| letters(name) == letters(text));
    found.map(|i| choices[i]).ok_or_else(|| format!("expected one of {}", names.join(", ")))
}

fn letters(text: &str) -> String {
    text.replace(|c: char| c.is_whitespace() || c == '_' || c == '-', "").to_ascii_lowercase()
}
