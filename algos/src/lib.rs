//! Real collectives with the profiler embedded.
//!
//! This crate is internal and may change in any release. Depend on `collscope` instead.
