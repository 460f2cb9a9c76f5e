//! Picks fields out of a line. The searches tolerate the spaces that wrapping a line may drop.

use crate::import::calls::index;

/// Where `key` begins, each time. Keys are short and near, so a search with no set-up is fastest.
pub fn places<'a>(text: &'a str, key: &'a str) -> impl DoubleEndedIterator<Item = usize> + 'a {
    let starts = memchr::memchr_iter(key.as_bytes()[0], text.as_bytes());
    starts.filter(move |&start| text.as_bytes()[start..].starts_with(key.as_bytes()))
}

/// What precedes and what follows the first `key`.
pub fn around<'a>(text: &'a str, key: &str) -> Option<(&'a str, &'a str)> {
    places(text, key).next().map(|start| (&text[..start], &text[start + key.len()..]))
}

/// What follows the first `key`.
pub fn after<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    Some(around(text, key)?.1)
}

/// What follows the last `key`.
pub fn after_last<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    places(text, key).next_back().map(|start| &text[start + key.len()..])
}

/// The whole number that the text begins with, and the rest.
pub fn decimal(text: &str) -> Option<(i64, &str)> {
    let text = text.trim_start_matches(' ');
    let sign = usize::from(text.starts_with('-'));
    let (digits, rest) =
        text.split_at(sign + text[sign..].bytes().take_while(u8::is_ascii_digit).count());
    Some((digits.parse().ok()?, rest))
}

/// The hexadecimal number or pointer that the text begins with, and the rest.
pub fn hex(text: &str) -> Option<(u64, &str)> {
    let text = text.trim_start_matches(' ');
    if let Some(rest) = text.strip_prefix("(nil)") {
        return Some((0, rest));
    }
    let text = text.strip_prefix("0x").unwrap_or(text);
    let (digits, rest) = text.split_at(text.bytes().take_while(u8::is_ascii_hexdigit).count());
    Some((u64::from_str_radix(digits, 16).ok()?, rest))
}

pub fn decimal_after(text: &str, key: &str) -> Option<i64> {
    Some(decimal(after(text, key)?)?.0)
}

pub fn hex_after(text: &str, key: &str) -> Option<u64> {
    Some(hex(after(text, key)?)?.0)
}

/// The global rank in PyTorch's `[rank3]:`, the last in the text. The bracket may be mangled.
pub fn torch_rank(text: &str) -> Option<u32> {
    places(text, "[rank").rev().find_map(|start| {
        let (rank, rest) = decimal(&text[start + "[rank".len()..])?;
        index(rank).filter(|_| rest.starts_with("]:") || rest.starts_with("[]:"))
    })
}

/// The task number that `srun --label` or `mpirun --tag-output` put before a line.
pub fn launcher_label(line: &str) -> Option<u32> {
    let label = match line.strip_prefix('[').and_then(decimal) {
        Some((_, rest)) if rest.starts_with(',') => {
            decimal(&rest[1..]).filter(|(_, r)| r.starts_with("]<"))
        }
        Some(_) => None,
        None => decimal(line).filter(|(_, rest)| rest.starts_with(": ")),
    };
    index(label?.0)
}
