//! Picks fields out of a line. The searches tolerate the spaces that wrapping a line may drop.

use std::borrow::Cow;

use crate::import::calls::index;

/// What follows the first `key`.
pub fn after<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    // Keys are short and near, so a search with no set-up is the fastest.
    let mut starts = memchr::memchr_iter(key.as_bytes()[0], text.as_bytes());
    starts.find_map(|start| text[start..].strip_prefix(key))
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

/// The line as text, without the escape sequences that colour it.
pub fn plain(line: &[u8]) -> Cow<'_, str> {
    let text = match str::from_utf8(line) {
        Ok(text) => Cow::Borrowed(text),
        Err(_) => String::from_utf8_lossy(line),
    };
    if !text.contains('\x1b') {
        return text;
    }
    let mut pieces = text.split('\x1b');
    let mut plain = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let code = piece.strip_prefix('[').map(|code| {
            let mut rest = code.trim_start_matches(|c| matches!(c, '0'..='?')).chars();
            rest.next();
            rest.as_str()
        });
        plain.push_str(code.unwrap_or(piece));
    }
    Cow::Owned(plain)
}

/// The global rank in PyTorch's `[rank3]:`, the last in the text. The bracket may be mangled.
pub fn torch_rank(text: &str) -> Option<u32> {
    text.rmatch_indices("[rank").find_map(|(start, key)| {
        let (rank, rest) = decimal(&text[start + key.len()..])?;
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
