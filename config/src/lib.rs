//! Settings from the environment and TOML, as one typed `Config`.
//!
//! This crate is internal and may change in any release. Depend on `collscope` instead.

#![forbid(unsafe_code)]
