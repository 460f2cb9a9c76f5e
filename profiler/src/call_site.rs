//! Call sites that are not Rust's own.

use std::fmt;

use collscope_model::job::CodeAddress;
use collscope_record::layout::{name_address, name_source_line};

use crate::label::{self, MAX_BYTES};

/// Where an op is called, for a caller that is not Rust code. Make each once, and give it to
/// [`Op::call_site`](crate::Op::call_site).
///
/// Sites are interned for the life of the process, as [`Label`](crate::Label)s are, and share
/// their limit. Of a file's name the last 255 bytes are kept, and of a function's the first.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct CallSite(pub(crate) u16);

impl CallSite {
    /// A line of a source file.
    pub fn new(file: &str, line: u32) -> Self {
        Self::named(name_source_line(label::tail(file), line, None))
    }

    /// A line of a source file, and the function that it is in.
    pub fn with_function(file: &str, line: u32, function: &str) -> Self {
        let function = &function[..function.floor_char_boundary(MAX_BYTES)];
        Self::named(name_source_line(label::tail(file), line, Some(function)))
    }

    /// A return address, which the reader turns into a function, a file and a line.
    #[doc(hidden)]
    pub fn at_address(address: &CodeAddress) -> Self {
        Self::named(name_address(address))
    }

    /// Its number, for a caller in another language.
    #[doc(hidden)]
    #[inline]
    pub fn number(self) -> u16 {
        self.0
    }

    /// The one that has this number.
    #[doc(hidden)]
    #[inline]
    pub fn from_number(number: u16) -> Self {
        Self(number)
    }

    fn named((text, line): (String, u32)) -> Self {
        Self(label::intern(&text, line))
    }
}

impl fmt::Debug for CallSite {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("CallSite").field(&label::describe(self.0).unwrap_or_default()).finish()
    }
}
