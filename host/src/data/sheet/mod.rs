//! CSV and its relatives, as programs, spreadsheets and people write them.
//!
//! `rows` gives a file's cells. `images` reads those as an image a row, with the help of `header`,
//! `columns`, `guess` and `numbers`, and `labels` as a list of classes. `words` knows what people call things.

mod columns;
mod guess;
mod header;
pub(super) mod images;
pub(super) mod labels;
mod numbers;
mod rows;
mod words;

use std::path::Path;

use self::rows::{Row, Sheet};

/// What may divide a table of numbers.
const DELIMITERS: &[u8] = b"\t;|, ";
/// The most rows in which a title and a header are looked for.
const HEAD_ROWS: usize = 32;

/// Whether a file is named as a table is, compressed or not.
pub(super) fn is_sheet(path: &Path) -> bool {
    let name = path.to_string_lossy().to_lowercase();
    let name = name.strip_suffix(".gz").unwrap_or(&name);
    [".csv", ".tsv", ".tab", ".txt"].iter().any(|ending| name.ends_with(ending))
}

/// Whether a spreadsheet would compute a cell with this text.
fn is_formula(text: &str) -> bool {
    text.trim_start().starts_with(['=', '+', '-', '@']) && text.parse::<i64>().is_err()
}

/// A line of CSV, without its end, whose cells a spreadsheet takes as text.
pub fn text_cells<'a>(cells: impl IntoIterator<Item = &'a str>) -> String {
    let cell = |text: &str| {
        let guard = if is_formula(text) { "'" } else { "" };
        format!("\"{guard}{}\"", text.replace('"', "\"\""))
    };
    Vec::from_iter(cells.into_iter().map(cell)).join(",")
}
