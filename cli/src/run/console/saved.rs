//! The saved copy of the console: its start and its end, however much lies between.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::PathBuf;

use crate::run::say;

/// The copy is cut into parts of this size, of which the first and the last two are kept.
const PART_BYTES: usize = 32 << 20;

pub struct Saved {
    stem: PathBuf,
    /// `None` after an error.
    file: Option<File>,
    part: u64,
    part_bytes: usize,
}

impl Saved {
    pub fn create(stem: PathBuf) -> io::Result<Self> {
        let mut saved = Self { stem, file: None, part: 1, part_bytes: 0 };
        saved.file = Some(File::create(saved.path(1))?);
        Ok(saved)
    }

    /// The names sort in the order of the parts.
    fn path(&self, part: u64) -> PathBuf {
        let end = if part == 1 { "log".into() } else { format!("part{part:06}.log") };
        self.stem.with_added_extension(end)
    }

    /// A failure costs one warning, and the job goes on.
    pub fn add(&mut self, lines: &[u8]) {
        if let Err(error) = self.write(lines) {
            self.file = None;
            let path = self.path(self.part);
            say(&format!("the console is no longer saved to {}: {error}", path.display()));
        }
    }

    fn write(&mut self, lines: &[u8]) -> io::Result<()> {
        if self.part_bytes >= PART_BYTES && self.file.is_some() {
            (self.part, self.part_bytes) = (self.part + 1, 0);
            if self.part > 3 {
                let _ = fs::remove_file(self.path(self.part - 2));
            }
            self.file = Some(File::create(self.path(self.part))?);
        }
        self.part_bytes += lines.len();
        self.file.as_mut().map_or(Ok(()), |file| file.write_all(lines))
    }

    pub fn remove(&self) {
        let _ = fs::remove_file(self.path(1));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn of_a_long_console_the_start_and_the_end_are_kept() {
        let folder = tempfile::tempdir().unwrap();
        let mut saved = Saved::create(folder.path().join("console-a.b")).unwrap();
        for part in b'1'..=b'6' {
            saved.add(&[part]);
            saved.part_bytes = PART_BYTES;
        }
        let mut files =
            Vec::from_iter(folder.path().read_dir().unwrap().map(|f| f.unwrap().path()));
        files.sort();
        assert_eq!(String::from_iter(files.iter().map(|f| fs::read_to_string(f).unwrap())), "156");
    }
}
