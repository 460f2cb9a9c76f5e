//! `Comm` on the `host` backend, used as an application would use it.

mod arguments;
mod collectives;
mod failures;
mod processes;
mod records;
mod reference;
mod support;
mod transfers;
mod work;
