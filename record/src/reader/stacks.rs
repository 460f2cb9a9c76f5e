//! Reads a process's stacks, and the signal or exception that ended it.

use std::sync::Arc;

use collscope_model::job::{
    Liveness, Observation, ObservationKind, Rank, Stack, StackFrame, Stacks, ThreadRole, Time,
};

use super::file::RecordFile;
use crate::layout::{
    CommHeader, Image, LastWords, Overlay, SavedStack, Section, SiteName, StackKind, StackSection,
    Wire, parse_site,
};

/// A process that lives this long after a fatal signal has handled it, as Java and Julia do.
const LONGEST_DEATH_NS: u64 = 30_000_000_000;

/// How many ops a process has begun, on the communicators that its record holds.
pub fn ops_begun(image: Image<'_>) -> u64 {
    let headers = image.sections(Section::Comm).filter_map(|(_, body)| CommHeader::over(body));
    headers.fold(0, |sum, header| sum.wrapping_add(header.position.head.get()))
}

/// The stacks of one of a process's ranks. `own` is the thread that made the rank's first
/// communicator, and `alone` says that the process is no other rank too.
pub(super) fn stacks(file: &RecordFile, own: Option<u64>, alone: bool) -> Option<Stacks> {
    let image = file.image();
    let section = StackSection::new(image.section(Section::Stacks)?)?;
    file.fetch(section.used()).ok()?;
    let (taken_ns, ops, saved) = section.read()?;
    let (native, python): (Vec<_>, Vec<_>) =
        saved.iter().partition(|stack| stack.kind == StackKind::Native);
    let native_of = |id: u64| native.iter().copied().find(|stack| u64::from(stack.thread_id) == id);
    let first = native_of(image.header().pid.get());
    let threads = if python.is_empty() {
        let main = own.and_then(native_of).or(first.filter(|_| alone));
        let others = native.iter().filter(|&&other| alone && Some(other) != main);
        let main = main.map(|main| stack(ThreadRole::Main, main, None));
        main.into_iter().chain(others.map(|other| stack(ThreadRole::Other, other, None))).collect()
    } else {
        let convert = |saved: &SavedStack| match saved.kind {
            StackKind::PythonMain => stack(ThreadRole::Main, saved, first),
            StackKind::PythonChild => stack(ThreadRole::Worker, saved, None),
            _ => stack(ThreadRole::Other, saved, None),
        };
        python.into_iter().map(convert).collect()
    };
    let outdated = ops != ops_begun(image);
    Some(Stacks { taken: Time::from_unix_ns(taken_ns)?, outdated, threads })
}

/// `native` is the machine code of a Python thread. Only what the interpreter has called is kept.
fn stack(role: ThreadRole, saved: &SavedStack, native: Option<&SavedStack>) -> Stack {
    let frame = |(text, line): &SiteName| {
        let (frame, address) = parse_site(text, *line);
        StackFrame { frame, address: address.map(Arc::new) }
    };
    let is_interpreter =
        |at: &StackFrame| at.frame.file.trim_start_matches("lib").starts_with("python");
    let called = native.iter().flat_map(|native| &native.frames).map(frame);
    let frames = called.take_while(|at| !is_interpreter(at)).chain(saved.frames.iter().map(frame));
    let thread = (!saved.name.is_empty()).then(|| saved.name.as_str().into());
    Stack { role, thread, frames: frames.collect() }
}

/// The uncaught exception, the fatal signal and the exit code of a rank's process. `is_idle` says
/// that all its ops have finished: a process that exits inside one, or after one failed, was made to.
pub(super) fn last_words(image: Image<'_>, rank: &Rank, is_idle: bool) -> Vec<Observation> {
    let Some(last) = image.section(Section::LastWords).and_then(LastWords::new) else {
        return Vec::new();
    };
    let observation = |kind, text: String, unix_ns| Observation {
        rank: rank.identified.then_some(rank.rank),
        host: rank.host.clone(),
        pid: rank.pid,
        time: Time::from_unix_ns(unix_ns),
        file: rank.path.as_deref().map(Into::into),
        ..Observation::new(kind, text)
    };
    let exception = last.exception().map(|(text, site, unix_ns)| Observation {
        raised_at: site.map(|(text, line)| parse_site(&text, line).0),
        ..observation(ObservationKind::Exception, text, unix_ns)
    });
    // A program's own handler may have dealt with the signal.
    let survived = |unix_ns: u64| {
        let lived_on = rank.as_of.map_or(0, |last| last.unix_ns().saturating_sub(unix_ns));
        lived_on > LONGEST_DEATH_NS || matches!(rank.liveness, Liveness::Alive | Liveness::Exited)
    };
    let signal =
        last.signal().filter(|&(_, unix_ns)| !survived(unix_ns)).map(|(signal, unix_ns)| {
            let text = format!("the process received the fatal signal {signal}");
            observation(ObservationKind::Signal(signal), text, unix_ns)
        });
    let exit = last.exit_code().filter(|_| is_idle && exception.is_none()).map(|code| {
        let text = format!("the process exited with code {code}");
        observation(ObservationKind::Exit(code.into()), text, rank.as_of.map_or(0, Time::unix_ns))
    });
    exception.into_iter().chain(signal).chain(exit).collect()
}
