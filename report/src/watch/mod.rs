//! The frames of the live view.

mod frame;
mod recent;

pub use self::frame::{Size, frame};
pub use self::recent::{Baseline, Recent};
