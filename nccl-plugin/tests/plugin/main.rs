//! The plugin as NCCL would use it: loaded into real processes by the stand-in in `tests/host`.

mod events;
mod host;
mod links;
mod records;
mod releases;
mod robustness;
mod second_plugin;
mod settings;
mod verdicts;
