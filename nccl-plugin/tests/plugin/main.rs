//! The plugin as NCCL would use it: loaded into real processes by the stand-in in `tests/host`.

mod host;
mod records;
mod robustness;
mod settings;
mod verdicts;
