//! The notation of the pattern table: a line's own words, with holes.
//!
//! `{pid}` is a [`Field`], `*` skips any text, a space stands for any number of them, and `^`
//! and `$` tie the form to the start and the end of the message. Matching never backtracks.

/// The most bytes that a field of free text may span.
const LONGEST_FIELD: usize = 1024;

/// A part of a line that varies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Field {
    /// A global rank.
    Rank,
    /// A rank's number on its node.
    Local,
    /// A launcher's number for a process, which is a rank unless it starts ranks itself.
    Task,
    /// Several of those, as in `0-2,5`.
    Tasks,
    /// The speaker's place in some group.
    Place,
    /// The places in the speaker's group of the ranks that it waited for.
    Absent,
    /// How many ranks there are.
    Size,
    /// A node's number.
    Node,
    Pid,
    /// A GPU's PCI address, as NCCL or the kernel writes it.
    Bus,
    Host,
    /// Another host, by name or address.
    Peer,
    /// An exit code. A negative one is a signal.
    Code,
    /// A signal's number, name or description.
    Signal,
    /// The collective that the speaker is in.
    Call,
    /// A number that tells one process's messages from another's.
    Id,
    Level,
    Date,
    Clock,
    /// A number, a word or free text that is of no interest.
    Number,
    Word,
    Text,
}

const NAMES: [(&str, Field); 22] = [
    ("rank", Field::Rank),
    ("local", Field::Local),
    ("task", Field::Task),
    ("tasks", Field::Tasks),
    ("place", Field::Place),
    ("absent", Field::Absent),
    ("size", Field::Size),
    ("node", Field::Node),
    ("pid", Field::Pid),
    ("bus", Field::Bus),
    ("host", Field::Host),
    ("peer", Field::Peer),
    ("code", Field::Code),
    ("signal", Field::Signal),
    ("call", Field::Call),
    ("id", Field::Id),
    ("level", Field::Level),
    ("date", Field::Date),
    ("clock", Field::Clock),
    ("n", Field::Number),
    ("word", Field::Word),
    ("text", Field::Text),
];

impl Field {
    /// The start of `text` that is its value. Free text runs up to `next`.
    fn take<'a>(self, text: &'a str, next: Option<&str>) -> Option<&'a str> {
        let run = |fits: fn(u8) -> bool| text.bytes().take_while(|&byte| fits(byte)).count();
        let len = match self {
            Self::Tasks | Self::Absent => {
                let list = &text[..run(|b| matches!(b, b'0'..=b'9' | b',' | b'-' | b' '))];
                list.trim_end_matches(|c: char| !c.is_ascii_digit()).len()
            }
            Self::Host | Self::Peer | Self::Word => {
                run(|b| b.is_ascii_alphanumeric() || matches!(b, b'.' | b'_' | b'-'))
            }
            Self::Signal | Self::Call | Self::Text => {
                let near = &text[..text.floor_char_boundary(LONGEST_FIELD)];
                next.map_or(Some(near.len()), |next| near.find(next))?
            }
            Self::Bus => run(|b| b.is_ascii_hexdigit() || b == b':'),
            Self::Level => run(|b| b.is_ascii_uppercase()),
            Self::Date => run(|b| matches!(b, b'0'..=b'9' | b'-' | b'/')),
            Self::Clock => run(|b| matches!(b, b'0'..=b'9' | b':' | b'.' | b',')),
            Self::Code => run(|b| matches!(b, b'0'..=b'9' | b'-')),
            _ => run(|b| b.is_ascii_digit()),
        };
        let value = &text[..len];
        let is_valid = match self {
            Self::Signal => signal(value).is_some(),
            Self::Level => LEVELS.contains(&value),
            Self::Clock => value.contains(':'),
            _ => len > 0,
        };
        is_valid.then_some(value)
    }
}

const LEVELS: [&str; 11] =
    ["I", "W", "E", "F", "DEBUG", "INFO", "WARN", "WARNING", "ERROR", "CRITICAL", "FATAL"];

/// A signal's number on Linux, from that number, its name or what `strsignal` calls it.
pub fn signal(text: &str) -> Option<i32> {
    let text = text.trim_start_matches("Signals.");
    let named = collscope_model::job::SIGNALS
        .iter()
        .find(|(_, name, description)| text.starts_with(name) || text.starts_with(description));
    let digits = text.bytes().take_while(u8::is_ascii_digit).count();
    named.map(|signal| signal.0).or_else(|| text[..digits].parse().ok())
}

/// What a line had in a template's holes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Fields<'a>([Option<&'a str>; NAMES.len()]);

impl<'a> Fields<'a> {
    pub fn text(&self, field: Field) -> Option<&'a str> {
        self.0[field as usize]
    }

    pub fn number<T: std::str::FromStr>(&self, field: Field) -> Option<T> {
        self.text(field)?.parse().ok()
    }
}

#[derive(Clone, Copy, Debug)]
enum Piece {
    Words(&'static str),
    Hole(Field),
    End,
}

/// One form of a line.
#[derive(Debug)]
pub struct Template {
    anchored: bool,
    /// What lies between the stars. Each starts with words, unless it is tied to the start.
    parts: Vec<Vec<Piece>>,
}

impl Template {
    /// Panics if the form is malformed. The table's test reads every form.
    pub fn new(form: &'static str) -> Self {
        let part = |mut rest: &'static str| {
            let mut pieces = Vec::new();
            while let Some((words, hole)) = rest.split_once('{') {
                let (name, after) = hole.split_once('}').expect("a field is closed");
                let field = NAMES.iter().find(|known| known.0 == name).expect("a field is known");
                pieces.extend((!words.is_empty()).then_some(Piece::Words(words)));
                pieces.push(Piece::Hole(field.1));
                rest = after;
            }
            pieces.extend((!rest.is_empty()).then_some(Piece::Words(rest)));
            pieces
        };
        let mut parts: Vec<_> = form.trim_matches(['^', '$']).split('*').map(part).collect();
        if let Some(last) = parts.last_mut().filter(|_| form.ends_with('$')) {
            last.push(Piece::End);
        }
        Self { anchored: form.starts_with('^'), parts }
    }

    /// Its longest run of words, which every matching line holds.
    pub fn needle(&self) -> &'static str {
        let words = self.parts.iter().flatten().filter_map(|piece| match piece {
            Piece::Words(words) => Some(*words),
            Piece::Hole(_) | Piece::End => None,
        });
        words.max_by_key(|words| words.len()).unwrap_or_default()
    }

    /// The fields of the first match, and the text after it.
    pub fn find<'a>(&self, mut text: &'a str) -> Option<(Fields<'a>, &'a str)> {
        let mut fields = Fields::default();
        for (index, part) in self.parts.iter().enumerate() {
            text = match part.first() {
                Some(Piece::Words(words)) if index > 0 || !self.anchored => {
                    let mut starts = memchr::memchr_iter(words.as_bytes()[0], text.as_bytes());
                    starts.find_map(|start| after(part, &text[start..], &mut fields))?
                }
                _ => after(part, text, &mut fields)?,
            };
        }
        Some((fields, text))
    }
}

/// What follows the pieces, if the text starts with them.
fn after<'a>(pieces: &[Piece], mut text: &'a str, fields: &mut Fields<'a>) -> Option<&'a str> {
    for (index, piece) in pieces.iter().enumerate() {
        match *piece {
            Piece::Words(words) => {
                let (bytes, mut at) = (text.as_bytes(), 0);
                for byte in words.bytes() {
                    (bytes.get(at) == Some(&byte)).then_some(())?;
                    at += 1;
                    while byte == b' ' && bytes.get(at) == Some(&b' ') {
                        at += 1;
                    }
                }
                text = &text[at..];
            }
            Piece::Hole(field) => {
                let next = match pieces.get(index + 1) {
                    Some(Piece::Words(words)) => Some(*words),
                    _ => None,
                };
                let value = field.take(text, next)?;
                fields.0[field as usize] = Some(value);
                text = &text[value.len()..];
            }
            Piece::End => text.trim_end().is_empty().then_some(())?,
        }
    }
    Some(text)
}
