//! Dumps: copies of the record, made on trouble or on request.

use std::collections::VecDeque;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use collscope_record::layout::{FileKind, Wire};
use collscope_record::position::Occasion;
use collscope_record::reader::{unix_now_ns, write_copy};

use super::Files;
use crate::Config;
use crate::say::info;
use crate::stacks::Reason;
use crate::store::disk;

const DEFAULT_NAME: &str = "rank{rank}-{host}-{pid}-{time}.dump";
/// The samples in a dump whose record has a file too. They would be most of its size.
const DUMPED_SAMPLES: usize = 512;

pub(super) struct Dumps {
    template: Option<String>,
    most: usize,
    written: VecDeque<PathBuf>,
    /// The time in the last dump's name, which no other dump may share.
    last_ms: u64,
}

impl Dumps {
    pub fn new(config: &Config) -> Self {
        Self {
            template: config.dump_file.clone(),
            most: config.max_dumps.max(1),
            written: VecDeque::new(),
            last_ms: 0,
        }
    }

    /// Keeps the first dump, which is nearest the cause, and the latest.
    fn keep(&mut self, path: &Path) {
        self.written.retain(|other| other != path);
        self.written.push_back(path.to_owned());
        if self.written.len() > self.most {
            self.written.remove(usize::from(self.most > 1)).map(fs::remove_file);
        }
    }
}

impl Files {
    pub fn set_dump_template(&self, template: &str) {
        self.dumps.lock().template = Some(template.to_owned());
    }

    /// Writes a dump, named for `rank` or else for the process's first.
    pub fn dump(&self, rank: Option<u32>) -> io::Result<PathBuf> {
        let mut dumps = self.dumps.lock();
        let launched = self.recorder.launcher.as_ref().map(|launcher| launcher.rank);
        let rank = rank.or(*self.rank.lock()).or(launched).unwrap_or(0);
        dumps.last_ms = (unix_now_ns() / 1_000_000).max(dumps.last_ms + 1);
        let name = (dumps.template.as_deref().unwrap_or(DEFAULT_NAME))
            .replace("{rank}", &rank.to_string())
            .replace("{pid}", &std::process::id().to_string())
            .replace("{time}", &dumps.last_ms.to_string())
            .replace("{host}", &self.recorder.host);
        let path = match (&dumps.template, &self.dir) {
            (Some(_), _) => PathBuf::from(name),
            (None, Some(dir)) => dir.join(name),
            (None, None) => cache_dir()?.join(name),
        };
        self.publish_snapshot();
        self.replace(&path, FileKind::Dump, 0).map_err(|error| {
            io::Error::new(
                error.kind(),
                format!("cannot write the dump {}: {error}", path.display()),
            )
        })?;
        dumps.keep(&path);
        info!("rank {rank} dumped its record to {}", path.display());
        Ok(path)
    }

    pub fn dump_or_complain(&self, rank: Option<u32>) {
        self.try_dump(rank, Reason::Request);
    }

    pub(super) fn try_dump(&self, rank: Option<u32>, reason: Reason) -> bool {
        self.had_trouble.fetch_or(matches!(reason, Reason::Trouble), Relaxed);
        if matches!(reason, Reason::Trouble) {
            self.print_position(Occasion::Trouble);
        }
        self.stacks.take(reason);
        self.dump(rank).map_err(|error| self.warn_once.warn(format_args!("{error}"))).is_ok()
    }

    /// Puts a copy of the record at `path`, whole or not at all.
    pub(super) fn replace(
        &self,
        path: &Path,
        kind: FileKind,
        beat_ns: u64,
    ) -> io::Result<fs::File> {
        static DRAFTS: AtomicU32 = AtomicU32::new(0);
        let (store, image) = (&self.recorder.store, self.recorder.store.image());
        if !store.is_intact() {
            return Err(io::Error::other("the record was truncated or overwritten"));
        }
        // The record may grow a little while it is copied.
        disk::check_size(image.header().used.get() as usize + (1 << 15))?;
        let (nonce, number) = (image.header().nonce.get(), DRAFTS.fetch_add(1, Relaxed));
        let draft = path.with_file_name(format!(".{nonce:x}-{number}.tmp"));
        let file = disk::create(&draft)?;
        let has_record = store.is_mapped() || self.recorder.snapshot_path.is_some();
        let most_samples =
            if kind == FileKind::Dump && has_record { DUMPED_SAMPLES } else { usize::MAX };
        let copying = store.copying.read();
        let written = write_copy(image, kind, beat_ns, most_samples, &file);
        drop(copying);
        // A file server reports a full disk only when the data reaches it.
        let written = written.and_then(|()| file.sync_data());
        written
            .and_then(|()| fs::rename(&draft, path))
            .inspect_err(|_| drop(fs::remove_file(&draft)))?;
        Ok(file)
    }
}

fn cache_dir() -> io::Result<PathBuf> {
    let given =
        std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|dir| dir.is_absolute());
    let cache = given.or_else(|| Some(std::env::home_dir()?.join(".cache")));
    let none =
        || io::Error::other("cannot write a dump: there is no home folder; set dir or dump_file");
    Ok(cache.ok_or_else(none)?.join("collscope"))
}
