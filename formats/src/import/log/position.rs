//! The lines in which ranks that share no folder give their positions.

use collscope_model::Job;
use collscope_model::job::{JobBuilder, Time};
use collscope_model::runs::{self, Clues, Key};
use collscope_record::position::{Occasion, Position};
use rustc_hash::FxHashMap;

/// A job for each run in which something went wrong, newest first.
pub fn jobs(mut positions: Vec<Position>) -> Vec<Job> {
    // A rank's last word holds. A frozen rank's record keeps one time, so there the order decides.
    positions.sort_by_key(|position| position.rank.as_of);
    let mut latest = FxHashMap::default();
    for position in positions {
        latest.insert(process(&position), position);
    }
    let mut latest: Vec<Position> = latest.into_values().collect();
    latest.retain(|position| position.occasion != Occasion::Resumed);
    latest.sort_by_key(|position| (position.rank.since, position.rank.rank));

    let indexes = runs::split(&Vec::from_iter(latest.iter().map(clues)));
    let mut runs = runs::distribute(latest, &indexes);
    // Ranks are idle in healthy jobs too.
    runs.retain(|run| run.iter().any(|position| position.occasion != Occasion::Idle));
    let job = |run: Vec<Position>| {
        let mut job = JobBuilder::default();
        run.into_iter().for_each(|position| position.add_to(&mut job));
        job.finish()
    };
    runs.into_iter().map(job).collect()
}

fn process(Position { rank, .. }: &Position) -> Key {
    Key::of((rank.rank, &rank.host, rank.pid, rank.since))
}

fn clues(position: &Position) -> Clues<'static> {
    let rank = &position.rank;
    let span = rank.since.zip(rank.as_of).map(|times| <[Time; 2]>::from(times).map(Time::unix_ns));
    Clues {
        job: position.run_id.as_ref().map(Key::of),
        ids: position.comms.iter().map(|comm| Key::of((&comm.library, &comm.id))).collect(),
        all_ids: rank.all_comms_listed,
        places: vec![(Key::of(rank.rank), process(position))],
        world_size: position.world_size,
        highest_rank: Some(rank.rank),
        span: span.map(|[since, at]| (since, at.max(since))),
        ..Clues::default()
    }
}
