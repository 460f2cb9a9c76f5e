//! The results, in nccl-tests' columns or as JSON.

use serde::Serialize;

use super::timing::Measured;

/// One size. The figures are out of place, but `wrong` counts both placements.
#[derive(Serialize)]
pub struct Row {
    pub op: &'static str,
    pub algo: &'static str,
    pub bytes: u64,
    pub count: usize,
    pub dtype: &'static str,
    pub reduction: Option<&'static str>,
    pub root: Option<u32>,
    #[serde(flatten)]
    pub figures: Figures,
    pub in_place: Option<Figures>,
}

#[derive(Clone, Copy, Serialize)]
pub struct Figures {
    pub time_us: f64,
    pub algbw_gbs: f64,
    pub busbw_gbs: f64,
    pub wrong: u64,
}

impl Figures {
    pub fn new(Measured { time_us, wrong }: Measured, bytes: u64, bus_factor: f64) -> Self {
        let algbw_gbs = if time_us > 0.0 { bytes as f64 / time_us / 1e3 } else { 0.0 };
        Self { time_us, algbw_gbs, busbw_gbs: algbw_gbs * bus_factor, wrong }
    }

    fn cells(self) -> [String; 4] {
        let decimals = [10_000.0, 100.0, 1.0].iter().filter(|&&top| self.time_us < top).count();
        [
            format!("{:.decimals$}", self.time_us),
            format!("{:.2}", self.algbw_gbs),
            format!("{:.2}", self.busbw_gbs),
            self.wrong.to_string(),
        ]
    }
}

fn line<S: AsRef<str>>(mark: char, left: [S; 5], halves: [[S; 4]; 2], algo: &str) -> String {
    const WIDTHS: [usize; 13] = [10, 12, 6, 6, 5, 9, 7, 7, 6, 9, 7, 7, 6];
    let cells = left.iter().chain(halves.as_flattened()).zip(WIDTHS);
    let cells: String = cells.map(|(cell, width)| format!(" {:>width$}", cell.as_ref())).collect();
    format!("{mark}{cells}  {algo}").trim_end().to_owned() + "\n"
}

pub fn header() -> String {
    let (names, units) = (["time", "algbw", "busbw", "#wrong"], ["(us)", "(GB/s)", "(GB/s)", ""]);
    format!("#{:>69}{:>31}\n", "out-of-place", "in-place")
        + &line('#', ["size", "count", "type", "redop", "root"], [names; 2], "algo")
        + &line('#', ["(B)", "(elements)", "", "", ""], [units; 2], "")
}

impl Row {
    pub fn line(&self) -> String {
        let left = [
            self.bytes.to_string(),
            self.count.to_string(),
            self.dtype.to_owned(),
            self.reduction.unwrap_or("none").to_owned(),
            self.root.map_or(-1, i64::from).to_string(),
        ];
        let wrong = self.figures.wrong - self.in_place.map_or(0, |figures| figures.wrong);
        let in_place = self.in_place.map_or(["N/A"; 4].map(String::from), Figures::cells);
        line(' ', left, [Figures { wrong, ..self.figures }.cells(), in_place], self.algo)
    }
}

pub fn footer(rows: &[Row]) -> String {
    let wrong: u64 = rows.iter().map(|row| row.figures.wrong).sum();
    let all = rows.iter().flat_map(|row| [Some(row.figures), row.in_place]).flatten();
    let mean = all.clone().map(|figures| figures.busbw_gbs).sum::<f64>() / all.count() as f64;
    let verdict = if wrong == 0 { "OK" } else { "FAILED" };
    format!("# Out of bounds values : {wrong} {verdict}\n# Avg bus bandwidth    : {mean:.3}\n")
}
