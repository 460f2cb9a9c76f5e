//! Finds the row of the pattern table that a message matches.

use std::sync::LazyLock;

use super::patterns::{LANDMARKS, PATTERNS, Pattern};
use super::template::{Fields, Template};
use crate::import::needles::Needles;

struct Table {
    /// In the order of the rows.
    forms: Vec<(&'static Pattern, Template)>,
    /// One for each form that a log is searched for.
    needles: Needles,
    /// The index in `forms` of each needle.
    indexed: Vec<usize>,
    /// The forms that are too plain to search a log for.
    plain: Vec<usize>,
}

static TABLE: LazyLock<Table> = LazyLock::new(|| {
    let (mut forms, mut indexed, mut plain) = (Vec::new(), Vec::new(), Vec::new());
    for pattern in PATTERNS {
        for form in pattern.forms {
            if form.starts_with('+') { &mut plain } else { &mut indexed }.push(forms.len());
            forms.push((pattern, Template::new(form.trim_start_matches('+'))));
        }
    }
    let needles = Needles::new(indexed.iter().map(|&form| forms[form].1.needle()));
    Table { forms, needles, indexed, plain }
});

/// The words without which a line means nothing, unless it follows one that has them.
pub fn phrases() -> impl Iterator<Item = &'static str> {
    let needles = TABLE.indexed.iter().map(|&form| TABLE.forms[form].1.needle());
    needles.chain(LANDMARKS.iter().copied())
}

/// The first row that matches the message. The plain forms count only `in_context`, or beside
/// a landmark.
pub fn lookup(message: &str, in_context: bool) -> Option<(&'static Pattern, Fields<'_>)> {
    let has_landmark = || LANDMARKS.iter().any(|landmark| message.contains(landmark));
    let mut candidates =
        if in_context || has_landmark() { TABLE.plain.clone() } else { Vec::new() };
    TABLE.needles.find(message.as_bytes(), |needle, _| candidates.push(TABLE.indexed[needle]));
    candidates.sort_unstable();
    candidates.dedup();
    candidates.into_iter().find_map(|form| {
        let (pattern, template) = &TABLE.forms[form];
        Some((*pattern, template.find(message)?.0))
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::import::console::speaker::Prefix;
    use crate::import::needles::CHEAP_LEN;

    fn is_row(line: &str, row: &Pattern) -> bool {
        let message = Prefix::strip(line).1.trim();
        lookup(message, true).is_some_and(|(found, _)| std::ptr::eq(found, row))
    }

    #[test]
    fn each_row_matches_its_example() {
        for row in PATTERNS {
            assert!(is_row(row.example, row), "{}: {:?}", row.example, lookup(row.example, true));
        }
    }

    #[test]
    fn no_form_is_hidden_by_an_earlier_row() {
        for (row, form) in PATTERNS.iter().flat_map(|row| row.forms.iter().map(move |f| (row, f))) {
            let pieces = form.trim_matches(['+', '^', '$']).split(['{', '}']).enumerate();
            let line: String =
                pieces.map(|(index, piece)| if index % 2 == 0 { piece } else { "7" }).collect();
            let line = line.replace('*', "…");
            let found = lookup(&line, true).map(|found| found.0);
            assert!(found.is_some_and(|found| std::ptr::eq(found, row)), "{form}: {found:?}");
        }
    }

    #[test]
    fn no_row_slows_the_search() {
        let short = phrases().filter(|phrase| phrase.len() < CHEAP_LEN);
        assert_eq!(short.collect::<Vec<_>>(), ["Error: ", "Killed"], "give the form more words");
    }
}
