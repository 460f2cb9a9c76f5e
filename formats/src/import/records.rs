//! collscope's own files. `collscope-record` reads them, since a rank does that too.

use std::path::Path;
use std::sync::{Mutex, MutexGuard, PoisonError};

use collscope_model::Job;
use collscope_model::job::JobBuilder;
use collscope_record::reader::{self, LoadOptions, Run};
use rustc_hash::FxHashMap;

use super::files::File;
use super::importer::{Importer, Input, Reading};
use super::read::late_bytes;

/// A folder may hold many large runs, so `assemble` gives only their outlines: who took part, and
/// when. [`Records::fill`] reads one.
pub struct Records<'a> {
    options: LoadOptions,
    advance: &'a (dyn Fn(u64) + Sync),
    found: Mutex<Found>,
}

#[derive(Default)]
struct Found {
    runs: Vec<Run>,
    warnings: Vec<String>,
    /// What is left of each file's share of the progress.
    unread: FxHashMap<Box<Path>, u64>,
}

impl Found {
    fn run_of(&self, job: &Job) -> Option<&Run> {
        let path = job.ranks().first()?.path.as_ref()?;
        self.runs.iter().find(|run| run.processes.iter().any(|process| process.path == *path))
    }
}

/// How many ranks' full rings are held at a time. They take about 200 MB.
const RANKS_AT_ONCE: usize = 128;

/// Records are read in small pieces, so from a disk or a network the threads mostly wait.
const LEAST_READERS: usize = 16;

/// A run that is read a few ranks at a time.
#[derive(Clone, Debug)]
pub struct LargeRun {
    run: Run,
    options: LoadOptions,
}

impl LargeRun {
    /// Jobs that together have these ranks, which are sorted, each with all the communicators.
    pub fn parts(&self, ranks: &[u32]) -> impl Iterator<Item = Job> {
        ranks.chunks(RANKS_AT_ONCE).map(|ranks| {
            let options = LoadOptions { ranks: Some(ranks.to_vec()), ..self.options.clone() };
            let mut job = JobBuilder::default();
            self.run.load(&options, &mut job, &|_| {});
            // The other ranks have by now given their places in the communicators.
            let mut job = job.finish().into_builder();
            job.ranks_mut().retain(|rank| ranks.binary_search(&rank.rank).is_ok());
            job.finish()
        })
    }
}

impl<'a> Records<'a> {
    pub fn new(options: &LoadOptions, advance: &'a (dyn Fn(u64) + Sync)) -> Self {
        let threads = rayon::current_num_threads().max(LEAST_READERS);
        Self {
            options: LoadOptions { threads, ..options.clone() },
            advance,
            found: Mutex::default(),
        }
    }

    fn found(&self) -> MutexGuard<'_, Found> {
        self.found.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// What was wrong with the files' headers.
    pub fn warnings(&self) -> Vec<String> {
        self.found().warnings.clone()
    }

    /// Finds out which processes of the newest runs live. That may take a wait, which they share.
    pub fn judge_liveness(&self, runs: usize) {
        let mut found = self.found();
        reader::judge_liveness(found.runs.iter_mut().take(runs).flat_map(|run| &mut run.processes));
    }

    /// The run that a job is the outline of, if it is too large to hold at once.
    pub fn large_run(&self, job: &Job) -> Option<LargeRun> {
        let mut run =
            self.found().run_of(job).filter(|_| job.ranks().len() > RANKS_AT_ONCE)?.clone();
        reader::judge_liveness(&mut run.processes);
        Some(LargeRun { run, options: self.options.clone() })
    }

    /// Reads the run that a job is the outline of. Any other job is whole already.
    pub fn fill(&self, job: Job, options: &LoadOptions) -> Job {
        let found = self.found();
        let Some(run) = found.run_of(&job) else { return job };
        drop(job);
        let progress = |path: &Path| (self.advance)(found.unread.get(path).copied().unwrap_or(0));
        let mut whole = JobBuilder::default();
        run.load(
            &LoadOptions { threads: self.options.threads, ..options.clone() },
            &mut whole,
            &progress,
        );
        whole.finish()
    }
}

impl Importer for &Records<'_> {
    type Held = ();

    const LOOKS_FOR: &'static [&'static str] =
        &["collscope's record files, dumps and call logs (set COLLSCOPE_DIR)"];
    const READS_LATE: bool = true;

    fn detect(&self, head: &[u8]) -> bool {
        reader::is_record(head)
    }

    fn read(&self, Input { file, .. }: Input<'_>) -> Reading<()> {
        // A snapshot is written under this name, and renamed once it is whole.
        if !file.named && file.path.extension().is_some_and(|end| end == "tmp") {
            Reading::unrelated()
        } else {
            Reading::of((), None)
        }
    }

    fn unreadable(&self, file: &File, _: bool) -> Option<()> {
        let end = file.path.extension()?;
        ["record", "dump", "calls"].iter().any(|ours| end == *ours).then_some(())
    }

    fn assemble(&self, files: Vec<(File, ())>) -> Vec<Job> {
        let paths: Vec<_> = files.iter().map(|(file, ())| file.location().to_owned()).collect();
        let mut warnings = Vec::new();
        let runs = reader::find_runs(&paths, &self.options, &mut |warning| warnings.push(warning));
        let headers = LoadOptions { headers_only: true, ..LoadOptions::default() };
        let outline = |run: &Run| {
            let mut job = JobBuilder::default();
            run.load(&headers, &mut job, &|_| {});
            job.finish()
        };
        let outlines = runs.iter().map(outline).collect();
        let unread =
            files.iter().map(|(file, ())| ((*file.path).into(), late_bytes(file))).collect();
        *self.found() = Found { runs, warnings, unread };
        outlines
    }
}
