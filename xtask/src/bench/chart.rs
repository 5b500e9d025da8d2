//! The README's chart: for each of the main rows, a bar for each contender.

use std::fmt::Write;

use super::report::{Report, Table};

/// Each row's name, its caption, and how the label of Ramet's line starts. Where Ramet has several
/// lines, this is the one that users will meet.
const ROWS: [(&str, &str, &str); 6] = [
    ("ping", "Clone to first answer", "Ramet"),
    ("work", "Clone to work done", "Ramet"),
    ("fresh", "Clone, and fill 32 MiB of fresh memory", "Ramet"),
    ("rewind", "Back to the snapshot, and work done", "Ramet, Rust API, a fifth"),
    ("fork", "Fork, to the child's answer", "Ramet"),
    ("pause-first", "Pause for a first snapshot", "Ramet"),
];
const CONTENDERS: [(&str, &str); 3] =
    [("Ramet", "#1a7f5a"), ("Firecracker", "#a0a8b0"), ("Cloud Hypervisor", "#a0a8b0")];
const PANEL: (usize, usize) = (400, 104);
const LABEL: usize = 125;
const LONGEST_BAR: f64 = 200.0;

pub fn draw(report: &Report) -> Result<String, std::fmt::Error> {
    let panels: Vec<_> = ROWS
        .iter()
        .filter_map(|(name, caption, ours)| Some((report.table(name)?, caption, ours)))
        .collect();
    let width = 2 * PANEL.0;
    let height = panels.len().div_ceil(2) * PANEL.1 + 36;
    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 {width} {height}' width='{width}' \
         font-family='sans-serif' font-size='13' fill='#1f2328'>\n\
         <rect width='100%' height='100%' fill='white'/>\n"
    );
    for (index, (table, caption, ours)) in panels.into_iter().enumerate() {
        let x = index % 2 * PANEL.0 + 12;
        let y = index / 2 * PANEL.1 + 24;
        writeln!(svg, "<g transform='translate({x} {y})'>")?;
        writeln!(svg, "<text font-weight='bold'>{caption}</text>")?;
        bars(&mut svg, table, ours)?;
        writeln!(svg, "</g>")?;
    }
    let note = "Medians in milliseconds: shorter is better. Each panel has its own scale.";
    writeln!(svg, "<text x='12' y='{}' fill='#59636e'>{note}</text>\n</svg>", height - 12)?;
    Ok(svg)
}

fn bars(svg: &mut String, table: &Table, ours: &str) -> std::fmt::Result {
    let figures = CONTENDERS.map(|(name, colour)| {
        Some((name, colour, table.best_of(if ours.starts_with(name) { ours } else { name })?))
    });
    let longest = figures.iter().flatten().map(|(.., figure)| *figure).fold(0.0, f64::max);
    for (index, (name, colour, figure)) in figures.into_iter().flatten().enumerate() {
        let y = 22 + 21 * index;
        let length = LONGEST_BAR * figure / longest;
        let decimals = usize::from(figure < 100.0);
        writeln!(
            svg,
            "<text y='{y}'>{name}</text><g transform='translate({LABEL} {y})'>\
             <rect y='-12' width='{length:.1}' height='15' fill='{colour}'/>\
             <text x='{:.1}'>{figure:.decimals$}</text></g>",
            length + 6.0
        )?;
    }
    Ok(())
}
