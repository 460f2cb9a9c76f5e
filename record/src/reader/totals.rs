//! Reads the totals of all a live record's communicators as of one moment.
//!
//! A destroyed communicator's totals move to an older one when its room is needed. A reader that
//! took one of the two before the move and the other after would count them twice, or not at all.

use std::sync::atomic::Ordering::Acquire;
use std::sync::atomic::fence;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use crate::layout::{CommView, Image, Section, Wire};

/// A process that was killed during a move never finishes it.
const PATIENCE: Duration = Duration::from_millis(200);

/// What changes when totals move to or from a communicator: its serial, and its `inheriting`.
fn stamp(view: &CommView<'_>) -> (u64, u64) {
    (view.header.serial.observe(), view.header.inheriting.observe())
}

/// What `read` gives for each communicator, by serial. Only those that a move touches meanwhile are
/// read again.
pub(super) fn of_all<T>(image: Image<'_>, read: impl Fn(&CommView<'_>) -> T) -> FxHashMap<u64, T> {
    let views: Vec<CommView<'_>> =
        image.sections(Section::Comm).filter_map(|(_, body)| CommView::new(body)).collect();
    let mut known: Vec<_> = views.iter().map(|view| (stamp(view), read(view))).collect();
    let start = Instant::now();
    let mut has_settled = false;
    while !has_settled && start.elapsed() < PATIENCE {
        has_settled = true;
        for (view, (then, totals)) in views.iter().zip(&mut known) {
            fence(Acquire);
            let now = stamp(view);
            if now != *then || now.1 % 2 == 1 {
                (*then, *totals, has_settled) = (now, read(view), false);
            }
        }
    }
    let filled = known.into_iter().filter(|((serial, _), _)| *serial != 0);
    filled.map(|((serial, _), totals)| (serial, totals)).collect()
}
