//! Plain tables and paragraphs that fit a width.

use comfy_table::{CellAlignment, Table, presets};

use super::words::clip;

/// A column is not squeezed below this.
const NARROWEST: usize = 8;

/// A column's title and alignment.
#[derive(Clone, Copy)]
pub enum Column {
    /// Our own words.
    Words(&'static str),
    /// Text from the job. The first such column gives way when the table is too wide.
    Text(&'static str),
    /// A figure.
    Figure(&'static str),
}

/// The title line, then one line for each row. Cells must be printable already.
pub fn lines(columns: &[Column], rows: &[Vec<String>], width: usize) -> Vec<String> {
    let mut table = build(columns, rows.to_vec());
    let widths: Vec<usize> =
        table.column_max_content_widths().into_iter().map(usize::from).collect();
    let needed = |gap: usize| widths.iter().sum::<usize>() + gap * (widths.len() - 1);
    let gap = if needed(2) <= width { 2 } else { 1 };
    let excess = needed(gap).saturating_sub(width);
    let flexible = columns.iter().position(|column| matches!(column, Column::Text(_)));
    if let Some(at) = flexible.filter(|_| excess > 0) {
        let mut rows = rows.to_vec();
        for row in &mut rows {
            row[at] = clip(&row[at], widths[at].saturating_sub(excess).max(NARROWEST));
        }
        table = build(columns, rows);
    }
    for (shown, column) in table.column_iter_mut().zip(columns) {
        shown.set_padding((0, gap as u16));
        if matches!(column, Column::Figure(_)) {
            shown.set_cell_alignment(CellAlignment::Right);
        }
    }
    table.lines().map(|line| line.trim_end().to_owned()).collect()
}

fn build(columns: &[Column], rows: Vec<Vec<String>>) -> Table {
    let title = |&(Column::Words(title) | Column::Text(title) | Column::Figure(title))| title;
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(columns.iter().map(title)).add_rows(rows);
    table
}

/// A paragraph broken at spaces, its later lines indented.
pub fn wrap(paragraph: &str, width: usize) -> String {
    let mut text = String::new();
    let mut used = 0;
    for word in paragraph.split(' ') {
        let length = console::measure_text_width(word);
        if used > 0 && used + 1 + length > width {
            text.push_str("\n  ");
            used = 2;
        } else if used > 0 {
            text.push(' ');
            used += 1;
        }
        text.push_str(word);
        used += length;
    }
    text
}
