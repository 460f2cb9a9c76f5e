//! A job's profile as text, as JSON, as a page and as a live view.
//!
//! This crate is internal and may change in any release. Depend on `collscope` instead.

#![forbid(unsafe_code)]
#![allow(missing_docs, reason = "the command is the only user")]

pub mod compare;
pub mod html;
pub mod json;
mod links;
mod notes;
pub mod sites;
pub mod summary;
pub mod table;
#[cfg(test)]
mod tests;
pub mod text;
mod view;
pub mod watch;
mod whereabouts;
pub mod words;

pub use view::View;

pub use words::utc;
