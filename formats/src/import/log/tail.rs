//! Recognises a log that was cut in one of NCCL's lines, where what is left of the line still parses.

use std::sync::LazyLock;

use memchr::memmem::{self, Finder};

/// How much of a line's end is kept.
const KEPT: usize = 256;

/// The end of a log, as far as it has been read.
#[derive(Default)]
pub struct Tail {
    /// The end of the last line.
    pub line: Vec<u8>,
    /// The shortest that an earlier line was from its stream's address on.
    shortest: Option<usize>,
}

impl Tail {
    pub fn push(&mut self, line: &[u8]) {
        if let Some(len) = self.stream_len() {
            self.shortest = Some(self.shortest.map_or(len, |shortest| shortest.min(len)));
        }
        self.line.clear();
        self.line.extend_from_slice(&line[line.len().saturating_sub(KEPT)..]);
    }

    /// Whether the last line stops short of where such lines end.
    pub fn is_short(&self) -> bool {
        let call = memmem::rfind(&self.line, b"NCCL CALL");
        let in_call = call.is_some_and(|at| !self.line[at..].contains(&b')'));
        in_call || self.stream_len().zip(self.shortest).is_some_and(|(len, least)| len < least)
    }

    fn stream_len(&self) -> Option<usize> {
        // Every line of a log comes here, and only a forward search is vectorised.
        static STREAM: LazyLock<Finder> = LazyLock::new(|| Finder::new("] stream 0"));
        Some(self.line.len() - STREAM.find_iter(&self.line).last()?)
    }
}
