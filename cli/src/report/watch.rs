//! `collscope report --watch`: a live view of a running job.

use std::io::{self, ErrorKind, Write};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use collscope_model::job::Liveness;
use collscope_report::View;
use collscope_report::watch::{Baseline, Size, frame};
use console::Term;

use crate::follow::first_records;
use crate::input::{self, Options};

/// The size of a frame that goes to a file or a pipe.
const PLAIN: Size = Size { width: 100, height: 60 };

/// Shows a frame at every interval, until no rank is alive or nobody is reading.
pub fn run(paths: &[PathBuf], interval: Duration) -> Result<()> {
    let options = Options::for_summary();
    let mut job = first_records(paths, &options)?;
    let mut screen = Screen::new();
    let mut baseline: Option<Baseline> = None;
    loop {
        let read_at = Instant::now();
        let live = job.ranks().iter().any(|rank| rank.liveness == Liveness::Alive);
        let view = View::new(&job);
        // The frame that stays on the screen is about the whole run.
        let recent = baseline.filter(|_| live).and_then(|earlier| earlier.until(&view, read_at));
        match screen.show(&frame(&view, recent.as_ref(), screen.size())) {
            Err(error) if error.kind() == ErrorKind::BrokenPipe => return Ok(()),
            result => result.context("cannot write to standard output")?,
        }
        if !live {
            log::info!("no rank is running");
            return Ok(());
        }
        baseline = Some(Baseline::new(&view, read_at));
        std::thread::sleep(interval);
        job = input::load_quietly(paths, &options)?;
    }
}

/// Standard output. No mode of a terminal is changed, so a signal leaves nothing to restore.
struct Screen {
    redraws: bool,
    blank: bool,
}

impl Screen {
    fn new() -> Self {
        let dumb = std::env::var_os("TERM").is_some_and(|name| name == "dumb");
        Self { redraws: Term::stdout().is_term() && !dumb, blank: true }
    }

    fn size(&self) -> Size {
        match Term::stdout().size_checked().filter(|_| self.redraws) {
            // A full last column or row would make the terminal wrap or scroll.
            Some((rows, columns)) => Size {
                width: usize::from(columns).saturating_sub(1).max(1),
                height: usize::from(rows).saturating_sub(1),
            },
            None => PLAIN,
        }
    }

    fn show(&mut self, lines: &[String]) -> io::Result<()> {
        const HOME: &str = "\x1b[H";
        const ERASE_LINE: &str = "\x1b[K";
        const ERASE_BELOW: &str = "\x1b[J";
        let first = std::mem::replace(&mut self.blank, false);
        let text = if self.redraws {
            // What the user had on the screen is scrolled away, not erased.
            let scroll = "\n".repeat(if first { self.size().height } else { 0 });
            let body: String = lines.iter().flat_map(|line| [line, ERASE_LINE, "\n"]).collect();
            format!("{scroll}{HOME}{body}{ERASE_BELOW}")
        } else {
            format!("{}{}\n", if first { "" } else { "\n---\n" }, lines.join("\n"))
        };
        let mut stdout = io::stdout().lock();
        stdout.write_all(text.as_bytes())?;
        stdout.flush()
    }
}
