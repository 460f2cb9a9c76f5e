//! Groups of stacks in words.

use std::fmt;

use collscope_model::job::ThreadRole;
use collscope_model::text::{printable, rank_ranges};

use super::library::PACKAGE_FOLDERS;
use super::{GroupFrame, StackGroup, StackGroups};

const GROUPS_SHOWN: usize = 6;
const USER_FRAMES_SHOWN: usize = 6;
const PYTHON_LIBRARY_FRAMES_SHOWN: usize = 3;
const RANGES_SHOWN: usize = 8;

impl fmt::Display for GroupFrame {
    /// `function, file:line`. An installed package's file is given from the package on.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let installed = PACKAGE_FOLDERS.iter().find_map(|folder| self.file.rsplit_once(folder));
        if let Some(function) = &self.function {
            write!(f, "{}, ", printable(function))?;
        }
        f.write_str(&printable(installed.map_or(&*self.file, |(_, within)| within)))?;
        self.line.map_or(Ok(()), |line| write!(f, ":{line}"))
    }
}

impl StackGroup {
    /// Who is where, such as `rank 3 is in read_shard, data.py:88`.
    pub fn headline(&self) -> String {
        let (many, ranks) = (self.ranks.len() > 1, rank_ranges(&self.ranks, RANGES_SHOWN));
        let ranks = format!("rank{} {ranks}", if many { "s" } else { "" });
        let (who, many) = match (self.role, &self.thread) {
            (ThreadRole::Main, _) => (ranks, many),
            (ThreadRole::Worker, _) => (format!("a worker process of {ranks}"), false),
            (ThreadRole::Other, None) => (format!("another thread of {ranks}"), false),
            (ThreadRole::Other, Some(name)) => (format!("the thread {name:?} of {ranks}"), false),
        };
        let verb = [["is", "are"], ["was", "were"]][usize::from(self.outdated)][usize::from(many)];
        let when = if self.outdated { ", but went on" } else { "" };
        let place = self.frames.first().map(ToString::to_string).unwrap_or_default();
        format!("{who} {verb} in {place}{when}")
    }

    /// Of the library code that the first frame has called: the innermost frames and, in a native
    /// program, the way in.
    fn inner_frames(&self) -> Vec<&GroupFrame> {
        let called_by = self.frames.first().filter(|first| !first.library).map(|first| first.depth);
        let inner = self.frames.iter().skip(1).filter(|f| called_by.is_none_or(|at| f.depth < at));
        let (mut native, mut python): (Vec<_>, Vec<_>) = inner.partition(|frame| frame.native);
        if self.frames.iter().any(|frame| !frame.native) {
            native.truncate(1);
        } else if native.len() > 2 {
            native.drain(1..native.len() - 1);
        }
        python.truncate(PYTHON_LIBRARY_FRAMES_SHOWN);
        native.into_iter().chain(python).collect()
    }
}

impl fmt::Display for StackGroups {
    /// Nothing if there are none. Threads and workers that run none of the user's code are left out.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let telling =
            |group: &&StackGroup| group.role == ThreadRole::Main || group.has_user_frames();
        let mut groups: Vec<&StackGroup> = self.0.iter().filter(telling).collect();
        if groups.is_empty() {
            return Ok(());
        }
        let left_out = groups.len().saturating_sub(GROUPS_SHOWN);
        // Where most ranks are is what makes the others odd.
        let main = (0..groups.len()).filter(|&at| groups[at].role == ThreadRole::Main);
        if let Some(at) =
            main.max_by_key(|&at| groups[at].ranks.len()).filter(|&at| at >= GROUPS_SHOWN)
        {
            groups.swap(GROUPS_SHOWN - 1, at);
        }
        writeln!(f, "stacks, the odd ones first:")?;
        for group in groups.into_iter().take(GROUPS_SHOWN) {
            writeln!(f, "  {}", group.headline())?;
            let users = group.frames.iter().filter(|frame| !frame.library);
            for frame in users.take(USER_FRAMES_SHOWN).skip(1) {
                writeln!(f, "    from {frame}")?;
            }
            for frame in group.inner_frames() {
                writeln!(f, "    library: {frame}")?;
            }
        }
        if left_out > 0 {
            writeln!(f, "  and {left_out} more, which `collscope analyze --json` lists")?;
        }
        Ok(())
    }
}
