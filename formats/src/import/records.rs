//! collscope's own files. `collscope-record` reads them, since a rank does that too.

use std::path::Path;

use collscope_model::Job;
use collscope_model::job::JobBuilder;
use collscope_record::reader::{self, LoadOptions};
use rustc_hash::FxHashMap;

use super::files::File;
use super::importer::{Importer, Input, Reading};
use super::read::late_bytes;

pub struct Records<'a> {
    pub options: &'a LoadOptions,
    pub advance: &'a (dyn Fn(u64) + Sync),
}

impl Importer for Records<'_> {
    /// Whether it begins as one of ours does.
    type Held = bool;

    const LOOKS_FOR: &'static [&'static str] =
        &["collscope's record files, dumps and call logs (set COLLSCOPE_DIR)"];
    const READS_LATE: bool = true;

    fn detect(&self, head: &[u8]) -> bool {
        reader::is_record(head)
    }

    fn read(&self, Input { file, content, .. }: Input<'_>) -> Reading<bool> {
        // A snapshot is written under this name, and renamed once it is whole.
        if !file.named && file.path.extension().is_some_and(|end| end == "tmp") {
            Reading::unrelated()
        } else if content.compressed {
            Reading::unusable("collscope maps its own files, so decompress it first")
        } else {
            Reading::of(true, None)
        }
    }

    fn unreadable(&self, file: &File, _: bool) -> Option<bool> {
        let end = file.path.extension()?;
        ["record", "dump", "calls"].iter().any(|ours| end == *ours).then_some(false)
    }

    fn assemble(&self, files: Vec<(File, bool)>) -> Vec<Job> {
        let readable = || files.iter().filter(|(_, readable)| *readable).map(|(file, _)| file);
        let paths: Vec<_> = readable().map(|file| file.path.clone()).collect();
        let unread: FxHashMap<&Path, u64> = readable().map(|f| (&*f.path, late_bytes(f))).collect();
        let progress = |path: &Path| (self.advance)(unread.get(path).copied().unwrap_or(0));
        let mut job = JobBuilder::default();
        reader::load(&paths, self.options, &mut job, &progress);
        vec![job.finish()]
    }
}
