//! Who printed a line, as far as its prefixes say.

use std::sync::{Arc, LazyLock};

use super::patterns::PREFIXES;
use super::template::{Field, Fields, Template};
use crate::import::limits::{MAX_NAME_BYTES, MAX_RANKS};

/// The names that a line has for a process. [`Field`] explains them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Who {
    pub rank: Option<u32>,
    pub local: Option<u32>,
    pub task: Option<u32>,
    pub place: Option<u32>,
    pub pid: Option<u32>,
    pub host: Option<Arc<str>>,
}

impl Who {
    pub fn named_in(fields: &Fields<'_>) -> Self {
        let index = |field| fields.number(field).filter(|&index| index < MAX_RANKS);
        let host = fields.text(Field::Host).filter(|host| host.len() <= MAX_NAME_BYTES);
        Self {
            rank: index(Field::Rank),
            local: index(Field::Local),
            task: index(Field::Task),
            place: index(Field::Place),
            pid: fields.number(Field::Pid),
            host: host.map(Arc::from),
        }
    }

    /// Itself, with what it lacks taken from `other`.
    pub fn or(self, other: &Self) -> Self {
        Self {
            rank: self.rank.or(other.rank),
            local: self.local.or(other.local),
            task: self.task.or(other.task),
            place: self.place.or(other.place),
            pid: self.pid.or(other.pid),
            host: self.host.or_else(|| other.host.clone()),
        }
    }

    /// What it has in common with the processes beside it.
    pub fn node(&self) -> Self {
        Self { task: self.task, host: self.host.clone(), ..Self::default() }
    }
}

/// A time as a log gives it: in no zone, and often in no year.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stamp {
    pub year: Option<u64>,
    month: u64,
    day: u64,
    second_of_day: u64,
}

impl Stamp {
    /// From `2024-02-13`, `02-13` or `0213`, and `10:30:03,029`.
    fn parse(date: &str, clock: &str) -> Option<Self> {
        let digits: u64 = date.replace(['-', '/'], "").parse().ok()?;
        let (year, month, day) = (digits / 10_000, digits / 100 % 100, digits % 100);
        let mut parts = clock.split([':', '.', ',']).map(|part| part.parse::<u8>().ok());
        let [hour, minute, second] = [(); 3].map(|()| parts.next().flatten().map(u64::from));
        let second_of_day = (hour? * 60 + minute?) * 60 + second?;
        let year = Some(year).filter(|year| (1970..2500).contains(year));
        ((1..=12).contains(&month) && day > 0).then_some(Self { year, month, day, second_of_day })
    }

    /// Seconds since the Unix epoch, if it is in UTC and in this year.
    pub fn unix_seconds(self, year: u64) -> u64 {
        // Counting years from March puts the leap day last.
        let (year, month) = (year - u64::from(self.month < 3), (self.month + 9) % 12);
        let days =
            year * 365 + year / 4 - year / 100 + year / 400 + (153 * month + 2) / 5 + self.day;
        (days - 719_469) * 86_400 + self.second_of_day
    }
}

/// All that stands before a message.
#[derive(Clone, Debug, Default)]
pub struct Prefix {
    pub who: Who,
    pub stamp: Option<Stamp>,
    /// The logging process's own number, which tells launchers apart.
    pub logger: Option<u64>,
    /// It was logged as a warning or less.
    pub is_warning: bool,
    /// It ends in PyTorch's `[rank3]: `, which a traceback gets only if nothing caught it.
    pub is_uncaught: bool,
    is_rank_last: bool,
}

static TEMPLATES: LazyLock<Vec<(&str, Template)>> =
    LazyLock::new(|| PREFIXES.iter().map(|form| (*form, Template::new(form.trim_end()))).collect());

impl From<Who> for Prefix {
    fn from(who: Who) -> Self {
        Self { who, ..Self::default() }
    }
}

/// No line has more prefixes than this.
const MOST_PREFIXES: usize = 8;

impl Prefix {
    /// A line's prefixes, and the message with its indentation.
    pub fn strip(line: &str) -> (Self, &str) {
        let mut prefix = Self::default();
        let message = prefix.extend(line);
        (prefix, message)
    }

    /// Adds the prefixes that `text` starts with, and returns the rest.
    pub fn extend<'a>(&mut self, mut text: &'a str) -> &'a str {
        for _ in 0..MOST_PREFIXES {
            // srun pads its labels.
            let padded = text.trim_start_matches(' ');
            let start =
                if padded.starts_with(|c: char| c.is_ascii_digit()) { padded } else { text };
            let found = TEMPLATES.iter().find_map(|(form, template)| {
                let (fields, rest) = template.find(start)?;
                let spaced = rest.is_empty() || rest.starts_with(' ') || !form.ends_with(' ');
                let is_bare_word = form.starts_with("^{host}") && fields.text(Field::Pid).is_none();
                let fits = !is_bare_word || fields.text(Field::Host).is_some_and(is_host_name);
                (spaced && fits).then_some((*form, fields, rest))
            });
            let Some((form, fields, rest)) = found else { break };
            // With `--role rank`, torchrun's prefix looks like PyTorch's, which then follows it.
            if fields.text(Field::Rank).is_some() && self.is_rank_last {
                self.who.local = self.who.local.or(self.who.rank);
            }
            let host = self.who.host.take();
            self.who = Who::named_in(&fields).or(&self.who);
            self.who.host = host.or(self.who.host.take());
            // A container runtime's times are in UTC, and the job's own in its zone.
            let time = fields.text(Field::Date).zip(fields.text(Field::Clock));
            let time = time.filter(|_| !form.ends_with("Z "));
            self.stamp = time.and_then(|(date, clock)| Stamp::parse(date, clock)).or(self.stamp);
            self.logger = fields.number(Field::Id).or(self.logger);
            // A program that starts the job may log all that it prints, at any level.
            self.is_rank_last = form.starts_with("^[rank");
            let is_mild = fields.text(Field::Level).map(|level| level.starts_with(['W', 'I', 'D']));
            self.is_warning = is_mild.unwrap_or(self.is_warning && !self.is_rank_last);
            self.is_uncaught = self.is_rank_last && rest.starts_with(' ');
            text = rest.strip_prefix(' ').unwrap_or(rest);
        }
        text
    }
}

/// Whether a word that stands alone before a line can be told from the line's first word.
fn is_host_name(word: &str) -> bool {
    let is_numbered = word.contains(|c: char| c.is_ascii_digit()) && word.parse::<f64>().is_err();
    let last = word.rsplit('.').next().unwrap_or(word);
    let is_class = last.starts_with(|c: char| c.is_ascii_uppercase())
        && last.ends_with(|c: char| c.is_ascii_lowercase());
    is_numbered && !is_class || matches!(word, "localhost" | "master" | "worker")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_launchers_prefix_names_what_it_knows() {
        for (line, expected) in [
            ("[default1]:[rank3]:[E927 01:01:20.004 File.cpp:1515] text", "rank 3 local 1"),
            ("[rank1]:[rank9]: text", "rank 9 local 1"),
            (" 7: [gpu-2:3]:text", "local 3 task 7 gpu-2"),
            ("[1,3]<stderr>:[vm:18513] text", "task 3 pid 18513 vm"),
            ("[prterun-vm-12@1,3]<stdout>: text", "task 3"),
            ("[2] text", "task 2"),
            ("(Worker.step pid=7, ip=10.0.0.2) [rank5]: text", "rank 5 pid 7 10.0.0.2"),
            ("(Worker_TP2 pid=7) ERROR 07-07 05:30:00 [executor.py:527] text", "rank 2 pid 7"),
            ("(Worker_PP1_TP2 pid=7) text", "pid 7"),
            ("[pod/train-1/main] 2026-03-11T17:57:09.855Z text", "train-1"),
            ("10.0.0.2: [2025-01-02 10:00:00] n2:44:45 [1] text", "pid 44 10.0.0.2"),
            ("trainer-2  | text", "trainer-2"),
        ] {
            let (Prefix { who, .. }, message) = Prefix::strip(line);
            let numbers =
                [("rank", who.rank), ("local", who.local), ("task", who.task), ("pid", who.pid)];
            let names = numbers.iter().filter_map(|(name, n)| Some(format!("{name} {}", (*n)?)));
            let names: Vec<_> = names.chain(who.host.as_deref().map(str::to_owned)).collect();
            assert_eq!((&*names.join(" "), message), (expected, "text"), "{line}");
        }
    }

    #[test]
    fn an_exceptions_name_is_no_host() {
        for line in ["urllib3.exceptions.ProtocolError: text", "S3Error: text", "loss: 2.5"] {
            assert_eq!(Prefix::strip(line).1, line);
        }
    }

    #[test]
    fn stamps_count_from_the_epoch() {
        let seconds = |date| Stamp::parse(date, "10:30:03,029").unwrap().unix_seconds(2024);
        assert_eq!(
            ["2024-02-13", "0213", "301"].map(seconds),
            [1707820203, 1707820203, 1709289003]
        );
    }
}
