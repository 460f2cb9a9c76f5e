//! One line, as other tools write it: numbers may come as floats or text, and ids as numbers.

use std::borrow::Cow;
use std::fmt;

use serde::Deserialize;
use serde::de::{self, Deserializer, Unexpected, Visitor};

/// The fields are those of `docs/exports.md`. Others are ignored.
#[derive(Deserialize)]
pub struct Line<'a> {
    pub rank: Whole<u32>,
    #[serde(borrow)]
    pub op: Text<'a>,
    pub host: Option<Text<'a>>,
    pub name: Option<Text<'a>>,
    pub library: Option<Text<'a>>,
    pub comm: Option<Text<'a>>,
    pub comm_name: Option<Text<'a>>,
    pub comm_rank: Option<Whole<u32>>,
    pub comm_size: Option<Whole<u32>>,
    pub mpi_rules: Option<bool>,
    pub seq: Option<Whole<u64>>,
    pub op_count: Option<Whole<u64>>,
    pub count: Option<Whole<u64>>,
    pub recv_count: Option<Whole<u64>>,
    pub send_counts: Option<Vec<u64>>,
    pub recv_counts: Option<Vec<u64>>,
    pub dtype: Option<Text<'a>>,
    pub bytes: Option<Whole<u64>>,
    pub reduction: Option<Text<'a>>,
    pub root: Option<Whole<u32>>,
    pub peer: Option<Whole<u32>>,
    pub message_tag: Option<Whole<u32>>,
    pub nonblocking: Option<bool>,
    pub uneven: Option<bool>,
    pub unmatched: Option<bool>,
    pub persistent: Option<Whole<u32>>,
    pub algo: Option<Text<'a>>,
    pub tag: Option<Text<'a>>,
    pub call_site: Option<Text<'a>>,
    pub function: Option<Text<'a>>,
    pub group: Option<Whole<u32>>,
    pub step: Option<Whole<u32>>,
    pub stream: Option<Text<'a>>,
    pub thread: Option<Whole<u64>>,
    pub state: Option<Text<'a>>,
    pub error_code: Option<i32>,
    pub phase: Option<Text<'a>>,
    pub waiting_on: Option<Whole<u32>>,
    pub wait: Option<Text<'a>>,
    pub begin_ns: Option<Whole<u64>>,
    pub started_ns: Option<Whole<u64>>,
    pub end_ns: Option<Whole<u64>>,
    pub end_observed: Option<bool>,
    pub duration_ns: Option<Whole<u64>>,
}

/// A number from 0 up. A fraction is rounded, as data frames turn integers into floats.
#[derive(Clone, Copy)]
pub struct Whole<T>(pub T);

impl<'de, T: TryFrom<u64>> Deserialize<'de> for Whole<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let number = deserializer.deserialize_any(WholeVisitor)?;
        let too_large =
            |_| de::Error::invalid_value(Unexpected::Unsigned(number), &"a smaller number");
        T::try_from(number).map(Self).map_err(too_large)
    }
}

struct WholeVisitor;

impl Visitor<'_> for WholeVisitor {
    type Value = u64;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a number from 0 up")
    }

    fn visit_u64<E>(self, number: u64) -> Result<u64, E> {
        Ok(number)
    }

    fn visit_f64<E: de::Error>(self, number: f64) -> Result<u64, E> {
        let fits = (0.0..u64::MAX as f64).contains(&number).then(|| number.round() as u64);
        fits.ok_or_else(|| E::invalid_value(Unexpected::Float(number), &self))
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<u64, E> {
        text.trim().parse().map_err(|_| E::invalid_value(Unexpected::Str(text), &self))
    }
}

/// A name, which may be written as a number.
pub struct Text<'a>(pub Cow<'a, str>);

impl<'de: 'a, 'a> Deserialize<'de> for Text<'a> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(TextVisitor).map(Self)
    }
}

struct TextVisitor;

impl<'de> Visitor<'de> for TextVisitor {
    type Value = Cow<'de, str>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("text")
    }

    fn visit_borrowed_str<E>(self, text: &'de str) -> Result<Self::Value, E> {
        Ok(text.into())
    }

    fn visit_str<E>(self, text: &str) -> Result<Self::Value, E> {
        Ok(text.to_owned().into())
    }

    fn visit_u64<E>(self, number: u64) -> Result<Self::Value, E> {
        Ok(number.to_string().into())
    }

    fn visit_i64<E>(self, number: i64) -> Result<Self::Value, E> {
        Ok(number.to_string().into())
    }
}

pub fn number<T: Copy>(field: Option<Whole<T>>) -> Option<T> {
    field.map(|whole| whole.0)
}

/// The text of a field, cut to the limit for names. Empty text counts as none.
pub fn text<'t>(field: &'t Option<Text<'_>>) -> Option<&'t str> {
    let text = field.as_ref()?.0.trim();
    let limit = text.floor_char_boundary(crate::import::limits::MAX_NAME_BYTES);
    Some(&text[..limit]).filter(|text| !text.is_empty())
}
