//! One rank's run of its program.

mod control;
mod data;
mod fit;
mod player;

use std::time::Instant;

use anyhow::{Context, Result};
use collscope_algos::{Algo, Comm, OpKind};
use indicatif::{ProgressBar, ProgressStyle};
use serde::{Deserialize, Serialize};

use crate::deviations::Deviations;
use crate::memory::Buffers;
use crate::program::{Action, Program, Timed, by_name};
pub use control::Control;
use player::Player;

#[derive(Clone, Copy)]
pub struct Options {
    pub algo: Option<Algo>,
    pub buffers: Option<Buffers>,
    pub verify: bool,
    /// A rank that fails leaves the others to wait, as it did in the source.
    pub reproduce: bool,
}

impl Options {
    fn buffers(self, world: &Comm) -> Buffers {
        self.buffers.unwrap_or_else(|| Buffers::usual(world))
    }
}

/// One rank's calls of one shape.
#[derive(Serialize, Deserialize)]
pub struct Tally {
    #[serde(with = "by_name")]
    pub kind: OpKind,
    pub ranks: u32,
    pub grouped: bool,
    pub algo: String,
    pub bytes: u64,
    pub replayed: Timed,
    pub recorded: Timed,
    pub wrong: u64,
}

/// What became of one rank.
#[derive(Default, Serialize, Deserialize)]
pub struct Outcome {
    /// Every rank was ready, and the calls began.
    pub began: bool,
    pub tallies: Vec<Tally>,
    pub elapsed_ns: u64,
    pub deviations: Deviations,
    pub failure: Option<String>,
}

/// Runs this rank's program. Rank 0 gets every rank's outcome, and the others none.
pub fn run(
    control: &Control,
    world: Comm,
    mut program: Program,
    options: Options,
) -> Result<Vec<Outcome>> {
    let mut outcome = Outcome::default();
    let is_call = |action: u32| matches!(program.actions[action as usize], Action::Call(_));
    let calls = program.steps.iter().filter(|step| is_call(step.0)).count();

    let mut player = Player::new(&mut program, world, options, &mut outcome.deviations);
    let mut result = Ok(());
    if let (true, Ok(player)) = (control.all(player.is_ok())?, &mut player) {
        result = player.open().inspect_err(|_| player.abort());
        outcome.began = control.all(result.is_ok())?;
    }
    if let (true, Ok(player)) = (outcome.began, &mut player) {
        let bar = if control.leads() { progress_bar(calls) } else { ProgressBar::hidden() };
        let start = Instant::now();
        result = player.play(&bar);
        outcome.elapsed_ns = start.elapsed().as_nanos() as u64;
        bar.finish_and_clear();
        if result.is_err() && !options.reproduce {
            player.abort();
        }
        outcome.tallies = player.tallies().collect();
    }
    outcome.failure =
        player.as_ref().err().or(result.as_ref().err()).map(|error| format!("{error:#}"));
    // The communicators live until all have ended, or a rank that is merely absent would seem dead.
    control.all(true).and_then(|_| control.collect(outcome)).context("the replay has no results")
}

fn progress_bar(calls: usize) -> ProgressBar {
    let template = "replaying {wide_bar} {human_pos}/{human_len} calls, {eta} left";
    let style = ProgressStyle::with_template(template).expect("the template is valid");
    ProgressBar::new(calls as u64).with_style(style)
}
