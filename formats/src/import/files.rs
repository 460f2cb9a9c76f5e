//! Finds the files under the given paths.

use std::fs::{self, Metadata};
use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use rustc_hash::FxHashSet;
use walkdir::WalkDir;

use super::Error;
use super::open::Allowance;

/// The path that stands for standard input.
const STDIN: &str = "-";

/// A file that may hold records.
#[derive(Clone, Debug, Default)]
pub struct File {
    /// Its name for the user. A file in an archive is named as if that were a folder.
    pub path: PathBuf,
    pub bytes: u64,
    pub modified: Option<SystemTime>,
    /// The user named it, so it is worth a warning if it holds nothing.
    pub named: bool,
    pub stored: Stored,
}

/// Where a file's bytes are.
#[derive(Clone, Debug, Default)]
pub enum Stored {
    #[default]
    AtPath,
    Stdin,
    /// It came out of `depth` archives, the outermost of which has this allowance.
    Unpacked {
        at: PathBuf,
        depth: u32,
        allowance: Allowance,
    },
}

impl File {
    /// Where it can be opened by name.
    pub fn location(&self) -> &Path {
        match &self.stored {
            Stored::Unpacked { at, .. } => at,
            _ => &self.path,
        }
    }

    pub fn open(&self) -> io::Result<fs::File> {
        match self.stored {
            Stored::Stdin => Ok(io::stdin().as_fd().try_clone_to_owned()?.into()),
            _ => fs::File::open(self.location()),
        }
    }
}

/// Every file once, in the order of its path. A pipe is read only if it is named: a folder of
/// dumps often holds one that waits for a writer.
pub fn find(paths: &[PathBuf], warnings: &mut Vec<String>) -> Result<Vec<File>, Error> {
    let mut files = Vec::new();
    let mut seen = FxHashSet::default();
    let mut is_new = |metadata: &Metadata| seen.insert((metadata.dev(), metadata.ino()));
    let file = |path: &Path, metadata: &Metadata, named| File {
        path: path.to_owned(),
        bytes: metadata.len(),
        modified: metadata.modified().ok(),
        named,
        stored: Stored::AtPath,
    };
    if paths.iter().any(|path| path == Path::new(STDIN)) {
        files.push(File {
            path: "stdin".into(),
            named: true,
            stored: Stored::Stdin,
            ..File::default()
        });
    }
    for path in paths.iter().filter(|&path| path != Path::new(STDIN)) {
        let unreadable = |source| Error::Unreadable { path: path.clone(), source };
        let metadata = fs::metadata(path).map_err(unreadable)?;
        if !metadata.is_dir() {
            files.extend(is_new(&metadata).then(|| file(path, &metadata, true)));
            continue;
        }
        fs::read_dir(path).map_err(unreadable)?;
        let mut walk = WalkDir::new(path).follow_links(true).sort_by_file_name().into_iter();
        while let Some(entry) = walk.next() {
            let (path, found) = match entry {
                Ok(entry) => (entry.path().to_owned(), fs::metadata(entry.path())),
                Err(error) => {
                    let path = error.path().unwrap_or(path).to_owned();
                    // An error without a cause is a link that leads back up.
                    let Some(cause) = error.into_io_error() else { continue };
                    (path, Err(cause))
                }
            };
            match found {
                Ok(metadata) if metadata.is_dir() && !is_new(&metadata) => walk.skip_current_dir(),
                Ok(metadata) if metadata.is_file() && is_new(&metadata) => {
                    files.push(file(&path, &metadata, false));
                }
                // A live job renames its files, and a link may dangle.
                Err(error) if error.kind() != ErrorKind::NotFound => {
                    warnings.push(format!("{}: left out: {error}", path.display()));
                }
                _ => {}
            }
        }
    }
    files.sort_by(|a, b| a.path.cmp(&b.path));
    Ok(files)
}

/// A path with its numbers taken out, to tell which files are named alike.
pub struct Pattern {
    /// The path without `.gz` or the like, with a NUL for each number.
    pub text: String,
    pub numbers: Vec<u64>,
    /// Where each number was in `text`.
    offsets: Vec<usize>,
}

impl Pattern {
    pub fn of(path: &Path) -> Self {
        let path = path.to_string_lossy();
        let mut rest =
            [".gz", ".zst", ".xz"].iter().find_map(|end| path.strip_suffix(end)).unwrap_or(&path);
        let mut pattern = Self { text: String::new(), numbers: Vec::new(), offsets: Vec::new() };
        while let Some(start) = rest.find(|c: char| c.is_ascii_digit()) {
            let (before, digits) = rest.split_at(start);
            rest = digits.trim_start_matches(|c: char| c.is_ascii_digit());
            pattern.text.push_str(before);
            pattern.offsets.push(pattern.text.len());
            pattern.text.push('\0');
            pattern.numbers.push(digits[..digits.len() - rest.len()].parse().unwrap_or(u64::MAX));
        }
        pattern.text.push_str(rest);
        pattern
    }

    /// Whether the word before this number is `rank`, and not `local_rank` or `node_rank`.
    pub fn is_rank(&self, place: usize) -> bool {
        let joins = ['_', '-', '.', '=', ' '];
        let before = self.text[..self.offsets[place]].trim_end_matches(joins).to_ascii_lowercase();
        let word = before.strip_suffix("rank").map(|before| before.trim_end_matches(joins));
        word.is_some_and(|word| !word.ends_with("local") && !word.ends_with("node"))
    }

    pub fn is_in_file_name(&self, place: usize) -> bool {
        !self.text[self.offsets[place]..].contains('/')
    }
}

/// The first few paths, and how many more there are.
pub fn some_paths(paths: &[&Path]) -> String {
    const SHOWN: usize = 3;
    let shown: Vec<String> = paths.iter().take(SHOWN).map(|p| p.display().to_string()).collect();
    match paths.len().saturating_sub(SHOWN) {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}

/// Nanoseconds since the Unix epoch.
pub fn unix_ns(time: SystemTime) -> u64 {
    time.duration_since(SystemTime::UNIX_EPOCH).map_or(0, |since| since.as_nanos() as u64)
}
