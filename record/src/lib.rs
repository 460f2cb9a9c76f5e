//! collscope's own files: their layout, their reader, and the control file.
//!
//! This crate is internal and may change in any release. Depend on `collscope` instead.

pub mod control;
pub mod layout;
pub mod position;
pub mod reader;
