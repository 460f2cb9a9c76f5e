//! Python's tracebacks, as one speaker prints them.

use collscope_model::job::Frame;

use super::patterns::TRACEBACK;
use crate::import::limits::MAX_NAME_BYTES;

/// A traceback that has not reached its exception yet.
#[derive(Default)]
pub struct Traceback {
    /// What stood before its first line and is no known prefix.
    lead: String,
    /// The innermost frame of the user's own code, or else the innermost.
    pub frame: Option<Frame>,
    /// A logger printed it, or Python did for an exception that it then dropped.
    pub ignored: bool,
}

impl Traceback {
    /// The traceback that this message starts.
    pub fn started_by(message: &str) -> Option<Self> {
        let (lead, rest) = message.split_once(TRACEBACK)?;
        // A whole traceback on one line is a quotation, as in a JSON error file.
        (!rest.contains("\\n")).then(|| Self { lead: lead.to_owned(), ..Self::default() })
    }

    /// The message without the text that the first line had before it. Digits may differ.
    pub fn strip<'a>(&self, message: &'a str) -> &'a str {
        let alike = |(a, b): (u8, u8)| a == b || a.is_ascii_digit() && b.is_ascii_digit();
        match message.split_at_checked(self.lead.len()) {
            Some((lead, rest)) if lead.bytes().zip(self.lead.bytes()).all(alike) => rest,
            _ => message,
        }
    }

    pub fn enter(&mut self, frame: Frame) {
        let is_library = |frame: &Frame| {
            ["-packages/", "/lib/python", "<frozen"].iter().any(|part| frame.file.contains(part))
        };
        if !is_library(&frame) || self.frame.as_ref().is_none_or(is_library) {
            self.frame = Some(frame);
        }
    }
}

/// From `File "train.py", line 55, in main`, or from `│ train.py:55 in main │` as Rich draws it.
pub fn frame(message: &str) -> Option<Frame> {
    let (file, line, function) = match message.strip_prefix("│ ") {
        Some(boxed) => {
            let (place, function) = boxed.trim_end_matches(['│', ' ']).split_once(" in ")?;
            let (file, line) = place.rsplit_once(':').filter(|_| !place.contains(' '))?;
            (file, line, Some(function))
        }
        None => {
            let (file, rest) = message.strip_prefix("File \"")?.split_once("\", line ")?;
            rest.split_once(", in ").map_or((file, rest, None), |(line, f)| (file, line, Some(f)))
        }
    };
    let frame =
        Frame { function: function.map(Into::into), file: file.into(), line: line.parse().ok()? };
    (message.len() <= MAX_NAME_BYTES).then_some(frame)
}

/// Whether the message is an exception's name, with or without its text. Outside a traceback only
/// the usual endings of such a name tell it from any other word.
pub fn is_exception(message: &str, after_frames: bool) -> bool {
    let end = message.find(|c: char| !c.is_alphanumeric() && !"._<>".contains(c));
    let (name, rest) = message.split_at(end.unwrap_or(message.len()));
    // Ray puts the original class in brackets.
    let rest = rest.strip_prefix('(').and_then(|r| r.split_once(')')).map_or(rest, |r| r.1);
    let class = name.rsplit('.').next().unwrap_or(name);
    let is_usual = ["Error", "Exception", "Interrupt"].iter().any(|end| class.ends_with(end));
    let is_camel_case = class.starts_with(char::is_uppercase) && class.contains(char::is_lowercase);
    let is_class = is_camel_case && !class.ends_with("Warning")
        || name.contains('.') && ["error", "timeout"].iter().any(|end| class.ends_with(end));
    let stands_alone = rest.is_empty() || rest == ":" || rest.starts_with(": ");
    stands_alone
        && if after_frames { is_class } else { is_usual && name != "Error" && !rest.is_empty() }
}
