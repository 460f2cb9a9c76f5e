//! The Python stacks of this process and of its children, such as a data loader's workers.
//!
//! py-spy reads them through the kernel, so it needs no GIL. It is told to pause nothing, so it
//! needs no ptrace either, and tries again if a stack changes under it.

use std::time::Duration;

use collscope_profiler::resident::MAX_FRAMES;
use collscope_record::layout::{SavedStack, StackKind, name_source_line};
use py_spy::config::LockingStrategy;
use py_spy::{Config, PythonSpy, StackTrace};

const MAX_CHILDREN: usize = 64;
const ATTEMPTS: u32 = 20;

pub fn of_process_and_children() -> Vec<SavedStack> {
    let config = Config {
        blocking: LockingStrategy::NonBlocking,
        collect_thread_names: true,
        ..Config::default()
    };
    let pid = std::process::id() as py_spy::Pid;
    let mut own = match PythonSpy::retry_new(pid, &config, ATTEMPTS.into()) {
        Ok(own) => own,
        Err(error) => {
            log::warn!("cannot read Python's stacks: {error:#}");
            return Vec::new();
        }
    };
    let mut threads = traces(&mut own);
    // The interpreter lists its oldest thread last.
    let main = threads.pop().map(|main| saved(StackKind::PythonMain, main));
    let others = threads.into_iter().map(|thread| saved(StackKind::PythonThread, thread));

    let program = own.process.exe().ok();
    let children = own.process.child_processes().unwrap_or_default().into_iter();
    let is_python = |child: &py_spy::Pid| {
        let path = std::fs::read_link(format!("/proc/{child}/exe"));
        path.is_ok_and(|path| path.to_str() == program.as_deref())
    };
    let children = children.map(|(child, _parent)| child).filter(is_python).take(MAX_CHILDREN);
    let children =
        children.filter_map(|child| traces(&mut PythonSpy::new(child, &config).ok()?).pop());
    let children = children.map(|main| saved(StackKind::PythonChild, main));
    main.into_iter().chain(children).chain(others).collect()
}

fn traces(process: &mut PythonSpy) -> Vec<StackTrace> {
    let attempt = |_| {
        process
            .get_stack_traces()
            .inspect_err(|_| std::thread::sleep(Duration::from_millis(2)))
            .ok()
    };
    (0..ATTEMPTS).find_map(attempt).unwrap_or_default()
}

fn saved(kind: StackKind, trace: StackTrace) -> SavedStack {
    let frames = trace.frames.iter().take(MAX_FRAMES).map(|frame| {
        name_source_line(&frame.filename, frame.line.max(0) as u32, Some(&frame.name))
    });
    let thread_id = trace.os_thread_id.unwrap_or(0) as u32;
    SavedStack {
        kind,
        thread_id,
        frames: frames.collect(),
        name: trace.thread_name.unwrap_or_default(),
    }
}
