//! Samples, summed up as tables and as JSON.

use std::{fmt, fs, thread};

use anyhow::Result;
use comfy_table::{CellAlignment, presets};
use serde::Serialize;

use super::row::{Line, Row};

#[derive(Serialize)]
struct Summary {
    p50: Option<f64>,
    p90: Option<f64>,
    p99: Option<f64>,
    #[serde(flatten)]
    line: Line,
}

#[derive(Serialize)]
pub struct Table {
    name: &'static str,
    title: &'static str,
    unit: &'static str,
    lines: Vec<Summary>,
}

#[derive(Serialize)]
pub struct Report {
    kernel: String,
    cpu: Option<String>,
    cores: usize,
    rows: Vec<Table>,
}

impl Report {
    pub fn new() -> Result<Self> {
        let cpu = fs::read_to_string("/proc/cpuinfo")?
            .lines()
            .find_map(|line| Some(line.strip_prefix("model name")?.split_once(": ")?.1.to_owned()));
        let kernel = fs::read_to_string("/proc/sys/kernel/osrelease")?.trim().to_owned();
        Ok(Self { kernel, cpu, cores: thread::available_parallelism()?.get(), rows: Vec::new() })
    }

    pub fn table(&self, name: &str) -> Option<&Table> {
        self.rows.iter().find(|table| table.name == name)
    }

    pub fn add<F>(&mut self, row: &Row<F>, lines: Vec<Line>) -> &Table {
        let summary = |line: Line| Summary {
            p50: percentile(&line.samples, 50),
            p90: percentile(&line.samples, 90),
            p99: percentile(&line.samples, 99),
            line,
        };
        let lines = lines.into_iter().map(summary).collect();
        self.rows.push_mut(Table { name: row.name, title: row.title, unit: row.unit, lines })
    }
}

impl Table {
    /// The lowest median among the lines of a contender.
    pub fn best_of(&self, contender: &str) -> Option<f64> {
        let own = self.lines.iter().filter(|summary| summary.line.label.starts_with(contender));
        own.filter_map(|summary| summary.p50).reduce(f64::min)
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}: {} ({})\n", self.name, self.title, self.unit)?;
        if self.lines.is_empty() {
            return writeln!(f, "No contender in this run takes part.");
        }
        let mut table = comfy_table::Table::new();
        table.load_style(presets::ASCII_MARKDOWN);
        table.set_header(["", "p50", "p90", "p99", "first round", "samples"]);
        let figure = |value: Option<f64>| value.map_or("-".into(), |value| format!("{value:.2}"));
        for Summary { p50, p90, p99, line } in &self.lines {
            let [p50, p90, p99, first] =
                [*p50, *p90, *p99, percentile(&line.first, 50)].map(figure);
            table.add_row([
                line.label.clone(),
                p50,
                p90,
                p99,
                first,
                line.samples.len().to_string(),
            ]);
        }
        for column in table.column_iter_mut().skip(1) {
            column.set_cell_alignment(CellAlignment::Right);
        }
        writeln!(f, "{table}")
    }
}

/// The nearest-rank percentile, which is always a value that was measured.
pub fn percentile(samples: &[f64], percent: usize) -> Option<f64> {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    Some(sorted[(sorted.len() * percent).div_ceil(100).checked_sub(1)?])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_measured_values() {
        let samples: Vec<f64> = (1..=200).rev().map(f64::from).collect();
        assert_eq!(percentile(&samples, 50), Some(100.0));
        assert_eq!(percentile(&samples, 99), Some(198.0));
        assert_eq!(percentile(&[3.0, 1.0, 2.0], 99), Some(3.0));
        assert_eq!(percentile(&[], 50), None);
    }
}
