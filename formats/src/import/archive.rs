//! Unpacks tar and zip archives into a temporary folder, so that they give what their folder gives.
//!
//! The files there are numbered. A name from an archive only labels its file, so it cannot lead
//! anywhere else.

use std::fs;
use std::io::{self, ErrorKind, Read, Seek, SeekFrom, Write};
use std::path::{Component, Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, SystemTime};

use collscope_model::job::JobBuilder;
use rustc_hash::FxHashMap;
use tempfile::TempDir;

use super::files::{File, Stored};
use super::limits::{MAX_ARCHIVE_DEPTH, MAX_UNPACKED_BYTES, MAX_UNPACKED_FILES};
use super::open::{Allowance, Content, beyond_limit, describe};

const BLOCK_BYTES: u64 = 64 << 10;
static ZEROS: [u8; BLOCK_BYTES as usize] = [0; BLOCK_BYTES as usize];

/// How a file holds other files.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Packing {
    Tar,
    Zip,
    /// It is one file, which must be plain and on disk to be read.
    Single,
    /// It is an archive by content, but not by name, as a checkpoint is.
    Foreign,
}

/// How the file is packed, if it is. `must_be_plain`: its format is not read as a stream.
pub fn packing(file: &File, content: &Content<'_>, must_be_plain: bool) -> Option<Packing> {
    let packing = match &content.head[..] {
        [b'P', b'K', 3, 4, ..] => Packing::Zip,
        head if head.get(257..262) == Some(b"ustar") && head[..257].contains(&0) => Packing::Tar,
        _ => {
            let is_pipe = file.bytes == 0;
            return (must_be_plain && (content.compressed || is_pipe)).then_some(Packing::Single);
        }
    };
    let name = file.path.file_name().unwrap_or_default().to_string_lossy().to_ascii_lowercase();
    let is_archive =
        name.split('.').skip(1).any(|end| ["zip", "tar", "tgz", "txz", "tzst"].contains(&end));
    Some(if file.named || is_archive { packing } else { Packing::Foreign })
}

/// The temporary folder, which is made when first needed and removed with this.
#[derive(Default)]
pub struct Unpacker {
    folder: OnceLock<io::Result<TempDir>>,
    files: AtomicU64,
    bytes: AtomicU64,
    /// An archive could not be read to its end.
    has_lost_files: AtomicBool,
}

/// One archive that is being unpacked.
struct Archive<'a> {
    unpacker: &'a Unpacker,
    file: &'a File,
    depth: u32,
    allowance: &'a Allowance,
    members: Vec<File>,
}

/// The name of each unpacked file in its archive, by its temporary one.
fn known_names(files: &[File]) -> FxHashMap<&Path, &Path> {
    let unpacked = files.iter().filter(|file| file.location() != file.path);
    unpacked.map(|file| (file.location(), &*file.path)).collect()
}

impl Unpacker {
    /// The files in an archive, and what is wrong with it.
    pub fn unpack(
        &self,
        packing: Packing,
        file: &File,
        content: Content<'_>,
        allowance: &Allowance,
    ) -> (Vec<File>, Option<String>) {
        let outer = if let Stored::Unpacked { depth, .. } = file.stored { depth } else { 0 };
        let mut archive =
            Archive { unpacker: self, file, depth: outer + 1, allowance, members: Vec::new() };
        let mut reader = content.into_reader();
        let result = match packing {
            Packing::Foreign => Ok(()),
            Packing::Single if outer <= MAX_ARCHIVE_DEPTH => {
                archive.add(Path::new(""), file.modified, &mut reader, false)
            }
            _ if outer >= MAX_ARCHIVE_DEPTH => Err(beyond_limit(format!(
                "archives are nested beyond the limit of {MAX_ARCHIVE_DEPTH}"
            ))),
            Packing::Zip => archive.zip(&mut reader),
            _ => archive.tar(&mut reader),
        };
        let Err(error) = result else { return (archive.members, None) };
        self.has_lost_files.store(true, Ordering::Relaxed);
        if error.kind() == ErrorKind::QuotaExceeded {
            return (
                Vec::new(),
                Some(format!("left out: {error}; unpack it yourself and give the folder")),
            );
        }
        let fault = format!(
            "damaged archive: {}; {} of its files were read",
            describe(&error),
            archive.members.len()
        );
        (archive.members, Some(fault))
    }

    /// Names the job's files as the user knows them, and notes that a rank's file may have been
    /// among those that a damaged archive lost.
    pub fn finish(&self, job: &mut JobBuilder, files: &[File]) {
        if self.has_lost_files.load(Ordering::Relaxed) {
            job.add_unattributed_file();
        }
        let names = known_names(files);
        for path in job.ranks_mut().iter_mut().filter_map(|rank| rank.path.as_mut()) {
            if let Some(&name) = names.get(&**path) {
                *path = name.into();
            }
        }
        for path in job.observations_mut().iter_mut().filter_map(|seen| seen.file.as_mut()) {
            if let Some(&name) = names.get(&**path) {
                *path = name.into();
            }
        }
        self.rename_in(job.warnings_mut(), files);
    }

    /// Puts the names that the user knows in place of the temporary ones.
    pub fn rename_in(&self, warnings: &mut [String], files: &[File]) {
        let Some(Ok(folder)) = self.folder.get() else { return };
        let (folder, names) = (folder.path().to_string_lossy(), known_names(files));
        for warning in warnings {
            let Some(start) = warning.find(&*folder) else { continue };
            let mut ends = warning[start..].match_indices([':', ' ']).map(|(end, _)| start + end);
            let named = |end| Some((end, *names.get(Path::new(&warning[start..end]))?));
            if let Some((end, name)) = ends.find_map(named) {
                warning.replace_range(start..end, &name.to_string_lossy());
            }
        }
    }

    /// Copies `from` into a new file, with holes for its zeros: a record file is mostly those.
    /// Gives the file, and whether `from` could be read to its end.
    fn store(
        &self,
        from: &mut dyn Read,
        name: &Path,
        allowance: Option<&Allowance>,
    ) -> io::Result<(PathBuf, io::Result<()>)> {
        let index = self.files.fetch_add(1, Ordering::Relaxed);
        if index >= MAX_UNPACKED_FILES {
            return Err(beyond_limit(format!(
                "it goes beyond the limit of {MAX_UNPACKED_FILES} files"
            )));
        }
        let folder = self.folder.get_or_init(|| TempDir::with_prefix("collscope-"));
        let folder = folder.as_ref().map_err(|error| {
            beyond_limit(format!("there is no temporary folder (TMPDIR): {error}"))
        })?;
        let name = name.file_name().unwrap_or_default().to_string_lossy();
        let at = folder
            .path()
            .join(format!("{index}-{}", &name[..name.floor_char_boundary(200)]).replace('\0', ""));
        let mut to = fs::File::create_new(&at)?;
        let mut block = Vec::with_capacity(BLOCK_BYTES as usize);
        let copied = loop {
            block.clear();
            let read = from.take(BLOCK_BYTES).read_to_end(&mut block);
            let len = block.len() as u64;
            allowance.map_or(Ok(()), |allowance| allowance.spend(len))?;
            if self.bytes.fetch_add(len, Ordering::Relaxed) > MAX_UNPACKED_BYTES {
                return Err(beyond_limit(format!(
                    "it goes beyond the limit of {} GiB",
                    MAX_UNPACKED_BYTES >> 30
                )));
            }
            match block == ZEROS {
                true => _ = to.seek(SeekFrom::Current(len as i64))?,
                false => to.write_all(&block)?,
            }
            if read.is_err() || len < BLOCK_BYTES {
                break read.map(drop);
            }
        };
        let len = to.stream_position()?;
        to.set_len(len)?;
        Ok((at, copied))
    }
}

impl Archive<'_> {
    fn tar(&mut self, reader: &mut dyn Read) -> io::Result<()> {
        for entry in tar::Archive::new(&mut *reader).entries()? {
            let mut entry = entry?;
            let kind = entry.header().entry_type();
            if kind.is_file() || kind.is_gnu_sparse() {
                let seconds = entry.header().mtime().ok().map(Duration::from_secs);
                let modified = seconds.and_then(|time| SystemTime::UNIX_EPOCH.checked_add(time));
                let (name, size) = (entry.path()?.into_owned(), entry.size());
                self.add(&name, modified, &mut entry, kind.is_gnu_sparse())?;
                if self.members.last().is_some_and(|member| member.bytes < size) {
                    return Err(ErrorKind::UnexpectedEof.into());
                }
            }
        }
        // A compressed file's checksum comes after the archive's end.
        io::copy(reader, &mut io::sink()).map(drop)
    }

    fn zip(&mut self, reader: &mut dyn Read) -> io::Result<()> {
        // Its list of files is at its end, and a pipe cannot go back.
        let (copy, copied) = self.unpacker.store(reader, &self.file.path, None)?;
        copied?;
        let mut zip = zip::ZipArchive::new(io::BufReader::new(fs::File::open(copy)?))?;
        for index in 0..zip.len() {
            let mut entry = zip.by_index(index)?;
            if entry.is_file() {
                // Its times are in no zone, so they do not compare with other files'.
                let name = entry.name()?.into_owned();
                self.add(Path::new(&name), None, &mut entry, true)?;
            }
        }
        Ok(())
    }

    /// Keeps a file, as far as it can be read. `expands`: its bytes are more than those it is read from.
    fn add(
        &mut self,
        name: &Path,
        modified: Option<SystemTime>,
        from: &mut dyn Read,
        expands: bool,
    ) -> io::Result<()> {
        let mut path = self.file.path.clone();
        path.extend(name.components().filter(|part| matches!(part, Component::Normal(_))));
        let (at, copied) = self.unpacker.store(from, &path, expands.then_some(self.allowance))?;
        let bytes = fs::metadata(&at)?.len();
        let stored = Stored::Unpacked { at, depth: self.depth, allowance: self.allowance.clone() };
        self.members.push(File { path, bytes, modified, named: false, stored });
        copied
    }
}
