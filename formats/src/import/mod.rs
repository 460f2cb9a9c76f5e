//! Reads files of every supported format into one [`Job`]. `docs/inputs.md` describes them.

mod archive;
mod calls;
mod combine;
mod console;
mod files;
mod importer;
mod jsonl;
mod kineto;
mod limits;
mod lines;
mod log;
mod needles;
mod open;
mod plain;
mod rccl;
mod read;
mod records;
mod runs;
mod symbols;
mod torch;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};

use collscope_model::Job;
pub use collscope_record::reader::LoadOptions;

use collscope_model::job::{JobBuilder, Source};
pub use records::LargeRun;
pub use runs::Run;

/// The most ops that a summary is made from. They take about 300 MB.
const SUMMARY_OPS: usize = 2_000_000;

/// What to read.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// What to read of collscope's own files.
    pub records: LoadOptions,
    /// The number or the id of the run to read, if not the newest.
    pub run: Option<String>,
    /// How many of the other runs to diagnose, from the newest on.
    pub judged_runs: usize,
    /// Of a large run of collscope's own files, read only the last op of each ring, and leave the
    /// rest to [`Run::large`].
    pub in_parts: bool,
}

impl Options {
    /// For a verdict or a report, which take bounded memory however large the job is.
    pub fn for_summary() -> Self {
        let records = LoadOptions { max_ops: Some(SUMMARY_OPS), ..LoadOptions::default() };
        Self { records, ..Self::default() }
    }
}

/// Why there is no job. A damaged file is no error while anything else can be used.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A path that was asked for cannot be opened.
    #[error("cannot read {}", path.display())]
    Unreadable {
        /// The path.
        path: PathBuf,
        /// The cause.
        source: io::Error,
    },
    /// The run that was asked for is not among those found.
    #[error(
        "there is no run {wanted:?}: the input holds {count}, which `collscope analyze --list-runs` lists"
    )]
    NoSuchRun {
        /// Its number or id.
        wanted: String,
        /// How many runs there are.
        count: usize,
    },
    /// No file holds records.
    #[error("no usable records in {paths} ({files} {}); looked for:\n  - {}", if *files == 1 { "file" } else { "files" }, looked_for.join("\n  - "))]
    NothingUsable {
        /// The paths that were searched.
        paths: String,
        /// How many files they hold.
        files: usize,
        /// The formats that are read.
        looked_for: Vec<&'static str>,
        /// What was wrong with some of them.
        warnings: Vec<String>,
    },
}

/// Reads one run of those that the files, folders and archives hold. The path `-` is standard input.
///
/// `progress` is called from several threads with the bytes read so far and the bytes in all.
pub fn load(
    paths: &[PathBuf],
    options: &Options,
    progress: &(dyn Fn(u64, u64) + Sync),
) -> Result<Job, Error> {
    Ok(load_with_runs(paths, options, progress)?.0)
}

/// Like [`load`], and also lists all runs, newest first.
pub fn load_with_runs(
    paths: &[PathBuf],
    options: &Options,
    progress: &(dyn Fn(u64, u64) + Sync),
) -> Result<(Job, Vec<Run>), Error> {
    let mut warnings = Vec::new();
    let mut files = files::find(paths, &mut warnings)?;
    let total = files.iter().map(|file| file.bytes).fold(0, u64::saturating_add);
    let done = AtomicU64::new(0);
    let advance =
        |bytes| progress(total.min(done.fetch_add(bytes, Ordering::Relaxed) + bytes), total);

    let records = records::Records::new(&options.records, &advance);
    let (consoles, unpacker) = (console::Consoles::default(), archive::Unpacker::default());
    // From the format that tells the most to the one that tells the least. Any text may be a log.
    let formats = [
        read::format(&records),
        read::format(torch::Dumps::default()),
        read::format(kineto::Traces),
        read::format(jsonl::JsonLines),
        read::format(rccl::RcclLogs),
        read::format(log::Logs { consoles: &consoles }),
    ];
    let jobs = read::jobs(&mut files, &unpacker, &formats, &advance, &mut warnings);
    warnings.extend(records.warnings());
    let is_usable = |job: &Job| {
        combine::source(job) == Some(Source::Collscope)
            || job.ranks().iter().any(|rank| !rank.members.is_empty())
    };
    let (mut jobs, unusable): (Vec<Job>, Vec<Job>) = jobs.into_iter().partition(is_usable);
    warnings.extend(unusable.iter().flat_map(Job::warnings).cloned());
    unpacker.rename_in(&mut warnings, &files);
    if jobs.is_empty() && !consoles.is_empty() {
        // A log that shows no op is a run all the same.
        jobs.push(Job::default());
    } else if jobs.is_empty() {
        let paths: Vec<&Path> = paths.iter().map(PathBuf::as_path).collect();
        return Err(Error::NothingUsable {
            paths: files::some_paths(&paths),
            files: files.len(),
            looked_for: formats.iter().flat_map(|format| format.looks_for()).copied().collect(),
            warnings,
        });
    }
    // What came out of an archive is gone once this returns.
    let stay = files.iter().all(|file| matches!(file.stored, files::Stored::AtPath));
    let options = Options { in_parts: options.in_parts && stay, ..options.clone() };
    let (job, mut runs) = choose(runs::group(jobs, &files), &records, &options)?;
    let mut job = consoles.add_to(job.finish(), runs[0].chosen);
    unpacker.finish(&mut job, &files);
    let log =
        job.observations_mut().first().and_then(|seen| seen.file.as_deref().map(Path::to_owned));
    runs[0].path = runs[0].path.take().or(log);
    warnings.into_iter().for_each(|warning| job.warn(warning));
    symbols::resolve(&mut job);
    progress(total, total);
    Ok((job.finish(), runs))
}

/// Reads the run that the options name, and diagnoses as many of the others as they ask for.
fn choose(
    parts: Vec<runs::Parts>,
    records: &records::Records<'_>,
    options: &Options,
) -> Result<(JobBuilder, Vec<Run>), Error> {
    let count = parts.len();
    let mut runs: Vec<Run> =
        parts.iter().zip(0..).map(|(run, at)| run.summary(count - at)).collect();
    let chosen = match &options.run {
        Some(wanted) => runs::find(&runs, wanted)
            .ok_or_else(|| Error::NoSuchRun { wanted: wanted.clone(), count })?,
        None => 0,
    };
    runs[chosen].chosen = true;
    let left_out = runs::left_out(&parts, chosen).filter(|_| options.run.is_none());
    let whole = |parts: runs::Parts, options: &LoadOptions| {
        combine::merge(parts.jobs.into_iter().map(|job| records.fill(job, options)).collect())
    };
    if options.judged_runs > 0 {
        records.judge_liveness(options.judged_runs.saturating_add(1));
    }
    let hang_only =
        LoadOptions { last_ops: Some(64), op_budget: Some(200_000), ..LoadOptions::default() };
    let mut wanted = None;
    for (at, (parts, run)) in parts.into_iter().zip(&mut runs).enumerate() {
        if at == chosen {
            wanted = Some(parts);
        } else if options.judged_runs > 0 && at <= options.judged_runs {
            run.judge(&whole(parts, &hang_only));
        }
    }
    let wanted = wanted.expect("the run was found");
    runs[chosen].large = options.in_parts.then(|| records.large_run(&wanted.jobs[0])).flatten();
    let last_op =
        LoadOptions { last_ops: Some(1), op_budget: Some(usize::MAX), ..LoadOptions::default() };
    let reading = if runs[chosen].large.is_some() { &last_op } else { &options.records };
    let mut job = whole(wanted, reading).into_builder();
    left_out.into_iter().for_each(|warning| job.warn(warning));
    Ok((job, runs))
}
