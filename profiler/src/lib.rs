//! What a communication library embeds.
//!
//! This crate is internal and may change in any release. Depend on `collscope` instead.
