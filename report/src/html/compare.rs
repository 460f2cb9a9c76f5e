//! Two runs side by side, as a page.

use collscope_analysis::compare::Comparison;

use super::{Text, about, head, legend, put, steps, table};
use crate::compare::{self, COLUMNS};
use crate::words::counted;

const MOST_ROWS: usize = 300;

pub fn render(comparison: &Comparison, threshold: f64) -> String {
    let (word, sentence) = compare::headline(comparison, threshold);
    let tone = match comparison.ratio {
        None => "unsure",
        Some(_) if comparison.regressed => "bad",
        Some(_) => "good",
    };
    let mut out = head(word);
    put!(out, "<header><b>collscope {}</b></header>\n", env!("CARGO_PKG_VERSION"));
    put!(
        out,
        "<section id=\"verdict\" class=\"{tone}\"><h1><b>{word}</b>: {}</h1>\n",
        Text(sentence)
    );
    let remarks = compare::remarks(comparison).into_iter().map(|remark| Text(remark).to_string());
    put!(out, "<pre>{}</pre></section>\n", remarks.collect::<Vec<_>>().join("\n"));

    if let [Some(before), Some(after)] = comparison.timings.each_ref().map(|one| one.steps.as_ref())
    {
        out.push_str("<section id=\"steps\"><h2>Step time over the runs</h2>\n");
        legend(&mut out, [("c6".into(), "before".into()), ("c0".into(), "after".into())]);
        let lines = [("c6", before), ("c0", after)];
        let lines =
            lines.map(|(class, steps)| steps::Line::of(class, &steps.spans, |span| span.step_ns));
        steps::chart(&mut out, &lines, None);
        out.push_str("</section>\n");
    }

    out.push_str("<section id=\"changes\"><h2>What changed</h2>\n");
    about(&mut out, &compare::legend(comparison));
    table(&mut out, &COLUMNS, comparison.rows.iter().take(MOST_ROWS).map(compare::cells));
    if let left_out @ 1.. = comparison.rows.len().saturating_sub(MOST_ROWS) {
        about(
            &mut out,
            &format!("And {}, in compare --json.", counted(left_out, "smaller change")),
        );
    }
    out + "</section></body></html>\n"
}
