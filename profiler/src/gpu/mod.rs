//! Timing of ops that run on a CUDA stream.
//!
//! A library wraps each launch in [`GpuTimer::begin`] and [`GpuOp::end`]. One thread for the whole
//! process, started by the first timer, finishes the ops as the GPU does. It is not the watchdog's
//! thread, so a driver call that never returns cannot keep a hang from being reported.

mod clock;
mod collector;
mod device;
#[doc(hidden)]
pub mod driver;
mod error;
mod inbox;
mod log;
mod measure;
mod open;
mod pending;
mod saved;
mod timer;

pub use error::GpuError;
pub use timer::{GpuOp, GpuTimer};
#[doc(hidden)]
pub use {
    self::log::Report,
    inbox::Verdict,
    timer::{Launch, Progress},
};
