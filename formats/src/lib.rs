//! Other tools' files, into and out of a `Job`.
//!
//! This crate is internal and may change in any release. Depend on `collscope` instead.

#![forbid(unsafe_code)]

pub mod export;
pub mod import;
