//! The control file: requests that every profiler with the same `dir` polls for.
//!
//! ```text
//! collscope-control 1
//! dump <serial> trouble|operator
//! refresh <serial>
//! weight <serial> <weight> <library>:<id>:<from>:<p2p from>,... <library, or * for all>
//! ```
//!
//! It is replaced by rename, under `control.lock`. Readers skip lines that they do not know.

use std::fmt::{self, Write as _};
use std::fs::{self, File, TryLockError};
use std::io::{self, Read};
use std::path::Path;
use std::time::{Duration, Instant, SystemTime};

/// The file's name in `dir`.
pub const FILE_NAME: &str = "control";
const FIRST_LINE: &str = "collscope-control 1";
const MAX_BYTES: u64 = 16 << 20;

/// How often a rank touches a folder on a network file system. The periods stretch with the job's
/// size, so that the server's load stays that of 2,048 ranks up to 16,384.
#[derive(Clone, Copy, Debug)]
pub struct NetworkPace {
    /// How many times as long as in a small job.
    pub stretch: u32,
}

impl NetworkPace {
    /// No heartbeat is slower, since a reader must wait for two.
    pub const SLOWEST_HEARTBEAT: Duration = Duration::from_secs(8);

    /// That of a job of this many ranks.
    pub fn of_job(ranks: u32) -> Self {
        Self { stretch: ranks.div_ceil(2048).clamp(1, 8) }
    }

    /// The time between two reads of the control file.
    pub fn poll(self) -> Duration {
        Duration::from_secs(1) * self.stretch
    }

    /// The time between two heartbeats.
    pub fn heartbeat(self) -> Duration {
        (Duration::from_secs(2) * self.stretch).min(Self::SLOWEST_HEARTBEAT)
    }
}

/// Where a new weight begins on one communicator.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Start {
    /// The key of its library, which has no spaces or punctuation.
    pub library: String,
    /// Its id.
    pub id: u64,
    /// The counts for collectives, and for sends and receives.
    pub counts: [u64; 2],
}

/// A new sampling weight.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct WeightChange {
    /// The request's number.
    pub serial: u64,
    /// The library, in lower case, or `None` for all.
    pub library: Option<String>,
    /// The weight.
    pub weight: i64,
    /// Where it begins to hold. On other communicators it holds from the start.
    pub from: Vec<Start>,
}

/// The requests that stand. Serial numbers rise from 1.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Control {
    /// The number of the last request for dumps, or 0.
    pub dump: u64,
    /// A rank in trouble made it, not an operator.
    pub dump_for_trouble: bool,
    /// The number of the last request for fresh snapshots, or 0.
    pub refresh: u64,
    /// The last change for each library, oldest first.
    pub weights: Vec<WeightChange>,
}

impl Control {
    /// The number of the last request.
    pub fn serial(&self) -> u64 {
        self.weights.iter().map(|change| change.serial).fold(self.dump.max(self.refresh), u64::max)
    }

    /// Asks for dumps.
    pub fn request_dump(&mut self, for_trouble: bool) {
        (self.dump, self.dump_for_trouble) = (self.serial().saturating_add(1), for_trouble);
    }

    /// Asks for fresh snapshots.
    pub fn request_refresh(&mut self) {
        self.refresh = self.serial().saturating_add(1);
    }

    /// Asks for a new weight, in place of the changes that it overrides.
    pub fn request_weight(&mut self, library: Option<&str>, weight: i64, from: Vec<Start>) {
        let (serial, library) = (self.serial().saturating_add(1), library.map(str::to_lowercase));
        self.weights.retain(|change| library.is_some() && change.library != library);
        self.weights.push(WeightChange { serial, library, weight, from });
    }

    /// The requests in `dir`; none if it has no control file.
    pub fn read(dir: &Path) -> io::Result<Self> {
        let mut bytes = Vec::new();
        match File::open(dir.join(FILE_NAME)) {
            Ok(file) => file.take(MAX_BYTES).read_to_end(&mut bytes)?,
            Err(error) if error.kind() == io::ErrorKind::NotFound => 0,
            Err(error) => return Err(error),
        };
        let text = String::from_utf8_lossy(&bytes);
        if !text.is_empty() && !text.starts_with("collscope-control") {
            let path = dir.join(FILE_NAME);
            return Err(io::Error::other(format!(
                "{} is not collscope's control file",
                path.display()
            )));
        }
        let mut control = Self::default();
        for line in text.lines() {
            control.parse_line(line);
        }
        Ok(control)
    }

    fn parse_line(&mut self, line: &str) -> Option<()> {
        let mut fields = line.splitn(5, ' ');
        let (verb, serial) = (fields.next()?, fields.next()?.parse().ok()?);
        match verb {
            "dump" => (self.dump, self.dump_for_trouble) = (serial, fields.next()? == "trouble"),
            "refresh" => self.refresh = serial,
            "weight" => {
                let weight = fields.next()?.parse().ok()?;
                let from = fields.next()?.split(',').filter_map(parse_start).collect();
                let library = Some(fields.next()?.to_owned()).filter(|library| library != "*");
                self.weights.push(WeightChange { serial, library, weight, from });
            }
            _ => {}
        }
        Some(())
    }

    /// Lets `change` alter the requests in `dir`, and returns them as they then stand.
    pub fn update(dir: &Path, change: impl FnOnce(&mut Self)) -> io::Result<Self> {
        let lock = File::options().create(true).append(true).open(dir.join("control.lock"))?;
        // A holder may be frozen, and some file systems have no locks: neither stops a request.
        let deadline = Instant::now() + Duration::from_secs(2);
        while matches!(lock.try_lock(), Err(TryLockError::WouldBlock)) && Instant::now() < deadline
        {
            std::thread::sleep(Duration::from_millis(2));
        }
        let before = Self::read(dir)?;
        let mut control = before.clone();
        change(&mut control);
        if control != before {
            let unique = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos();
            let draft = dir.join(format!("control.{}-{unique}.tmp", std::process::id()));
            let written = fs::write(&draft, control.to_string());
            written.and_then(|()| fs::rename(&draft, dir.join(FILE_NAME))).inspect_err(|_| {
                let _ = fs::remove_file(&draft);
            })?;
        }
        Ok(control)
    }
}

fn parse_start(text: &str) -> Option<Start> {
    let mut parts = text.split(':');
    let library = parts.next()?.to_owned();
    let id = u64::from_str_radix(parts.next()?, 16).ok()?;
    Some(Start { library, id, counts: [parts.next()?.parse().ok()?, parts.next()?.parse().ok()?] })
}

impl fmt::Display for Control {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{FIRST_LINE}")?;
        if self.dump != 0 {
            let by = if self.dump_for_trouble { "trouble" } else { "operator" };
            writeln!(f, "dump {} {by}", self.dump)?;
        }
        if self.refresh != 0 {
            writeln!(f, "refresh {}", self.refresh)?;
        }
        for WeightChange { serial, library, weight, from } in &self.weights {
            write!(f, "weight {serial} {weight} ")?;
            for Start { library, id, counts: [collectives, p2p] } in from {
                write!(f, "{library}:{id:x}:{collectives}:{p2p},")?;
            }
            f.write_char(' ')?;
            writeln!(f, "{}", library.as_deref().unwrap_or("*").replace('\n', " "))?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn requests_come_back_as_written() {
        let dir = tempfile::tempdir().unwrap();
        let written = Control::update(dir.path(), |control| {
            control.request_weight(None, 5, vec![]);
            control.request_dump(true);
            control.request_weight(
                Some("My Lib"),
                -1,
                vec![Start { library: "my_lib".into(), id: u64::MAX, counts: [7, 8] }],
            );
        });
        let read = Control::read(dir.path()).unwrap();
        assert_eq!(read, written.unwrap());
        assert_eq!((read.serial(), read.dump, read.weights.len()), (3, 2, 2));
    }

    #[test]
    fn a_change_for_all_replaces_those_for_one_library() {
        let mut control = Control::default();
        control.request_weight(Some("mccl"), 5, vec![]);
        control.request_weight(None, 9, vec![]);
        assert_eq!((control.weights.len(), control.serial()), (1, 2));
    }

    #[test]
    fn somebody_elses_file_of_the_same_name_is_left_alone() {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join("control"), "Package: mine\n").unwrap();
        let error = Control::update(dir.path(), |control| control.request_dump(false)).unwrap_err();
        assert!(error.to_string().contains("not collscope's control file"));
        assert_eq!(fs::read_to_string(dir.path().join("control")).unwrap(), "Package: mine\n");
    }
}
