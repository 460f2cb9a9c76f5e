//! Groups the ranks' stacks, so that the rank that is somewhere else stands out.

mod library;
#[cfg(test)]
mod tests;
mod text;

use collscope_model::Job;
use collscope_model::job::{Stack, StackFrame, ThreadRole};
use rustc_hash::FxHashMap;
use serde::Serialize;

/// Groups of like stacks, the odd ones first. It displays as `analyze` prints it.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct StackGroups(pub Vec<StackGroup>);

/// The ranks that have a thread in the same place.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct StackGroup {
    /// In order.
    pub ranks: Vec<u32>,
    /// Which of their threads it is.
    #[serde(serialize_with = "role_name")]
    pub role: ThreadRole,
    /// The thread's name on the first of them.
    pub thread: Option<String>,
    /// They have issued ops since the stack was taken.
    pub outdated: bool,
    /// The first rank's frames: the user's, then the libraries', each innermost first.
    pub frames: Vec<GroupFrame>,
}

/// One frame of a [`StackGroup`].
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct GroupFrame {
    /// `None` where the binary names none.
    pub function: Option<String>,
    /// The source file; without a line, the binary and the offset in it.
    pub file: String,
    /// `None` where the binary has no line table.
    pub line: Option<u32>,
    /// It is not the user's code.
    pub library: bool,
    /// It is machine code, not Python.
    pub native: bool,
    /// Its place on the stack, from 0 for the innermost.
    pub depth: usize,
}

fn role_name<S: serde::Serializer>(role: &ThreadRole, to: S) -> Result<S::Ok, S::Error> {
    to.serialize_str(match role {
        ThreadRole::Main => "main",
        ThreadRole::Worker => "worker",
        ThreadRole::Other => "other",
    })
}

/// The stacks of a job. Those of `culprits` come first, then those that the fewest ranks share.
pub fn group(job: &Job, culprits: &[u32]) -> StackGroups {
    let mut groups: Vec<StackGroup> = Vec::new();
    let mut places = FxHashMap::default();
    for (rank, stacks) in job.ranks().iter().filter_map(|r| Some((r.rank, r.stacks.as_ref()?))) {
        for stack in &stacks.threads {
            let frames = library::relevant(stack);
            if frames.is_empty() {
                continue;
            }
            let key = (stack.role, stacks.outdated, likeness(&frames));
            let at = *places.entry(key).or_insert_with(|| {
                groups.push(StackGroup::new(stack, stacks.outdated, &frames));
                groups.len() - 1
            });
            groups[at].ranks.push(rank);
        }
    }
    groups.iter_mut().for_each(|group| group.ranks = crate::sorted(group.ranks.drain(..)));
    let culprits = crate::sorted(culprits);
    groups.sort_by_cached_key(|group| {
        let innocent = |rank: &u32| culprits.binary_search(&rank).is_err();
        let is_idle = group.role != ThreadRole::Main && !group.has_user_frames();
        let has_innocents = group.ranks.iter().any(innocent);
        (group.outdated, is_idle, has_innocents, group.ranks.len(), group.ranks[0], group.role)
    });
    StackGroups(groups)
}

/// The line of the user's that all of these ranks are on, and no other rank. A worker's says more
/// than that of the thread which waits for it.
pub fn shared_line(job: &Job, ranks: &[u32]) -> Option<GroupFrame> {
    let groups = group(job, ranks).0.into_iter();
    let own =
        groups.filter(|group| group.ranks == ranks && !group.outdated && group.has_user_frames());
    let own: Vec<StackGroup> = own.collect();
    let of = |role| own.iter().find(|group| group.role == role);
    let main = of(ThreadRole::Main)?;
    let is_loading = main.frames.iter().any(|frame| frame.file.ends_with("/dataloader.py"));
    of(ThreadRole::Worker).filter(|_| is_loading).unwrap_or(main).frames.first().cloned()
}

/// What two stacks must share to be in the same place.
///
/// A rank that waits in a library spins through many of its functions, so only the way in counts.
/// In a loop of the user's own, the line does not.
fn likeness<'a>(frames: &[&'a StackFrame]) -> Vec<(Option<&'a str>, &'a str, u32)> {
    let whole = |frame: &&'a StackFrame| {
        (frame.frame.function.as_deref(), &*frame.frame.file, frame.frame.line)
    };
    if frames.iter().any(|frame| frame.address.is_none()) {
        return frames.iter().filter(|frame| frame.address.is_none()).map(whole).collect();
    }
    match frames.iter().position(|frame| !library::is_library(frame)) {
        Some(0) => {
            let function = (frames[0].frame.function.as_deref(), "", 0);
            frames[1..].iter().map(whole).chain([function]).collect()
        }
        first => frames[first.unwrap_or(0)..].iter().map(whole).collect(),
    }
}

impl StackGroup {
    fn new(stack: &Stack, outdated: bool, frames: &[&StackFrame]) -> Self {
        let frames = frames.iter().enumerate().map(|(depth, whole)| GroupFrame {
            function: whole.frame.function.as_deref().map(Into::into),
            file: whole.frame.file.to_string(),
            line: Some(whole.frame.line).filter(|&line| line != 0),
            library: library::is_library(whole),
            native: whole.address.is_some(),
            depth,
        });
        let mut frames: Vec<GroupFrame> = frames.collect();
        frames.sort_by_key(|frame| frame.library);
        Self {
            ranks: Vec::new(),
            role: stack.role,
            thread: stack.thread.as_deref().map(Into::into),
            outdated,
            frames,
        }
    }

    fn has_user_frames(&self) -> bool {
        self.frames.first().is_some_and(|frame| !frame.library)
    }
}
