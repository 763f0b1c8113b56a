//! CSV and its relatives, as programs, spreadsheets and people write them.
//!
//! A `Sheet` gives rows of cells. `images` reads those as an image a row, with the help of
//! `columns` and `numbers`, and `labels` as a list of classes.

mod columns;
pub(super) mod images;
pub(super) mod labels;
mod numbers;
mod words;

use std::borrow::Cow;
use std::fmt::Display;
use std::io::{Cursor, Read, Take};
use std::path::Path;

use csv::{ByteRecord, ReaderBuilder, Terminator};
use encoding_rs_io::DecodeReaderBytesBuilder;

use super::array;
use crate::{Error, Result};

const MAX_ROW_BYTES: u64 = 256 << 20;
/// The bytes that decide the delimiter.
const START_BYTES: u64 = 1 << 16;
/// The most rows in which a title and a header are looked for.
const HEAD_ROWS: usize = 32;

/// Whether a file is named as a table is, compressed or not.
pub(super) fn is_sheet(path: &Path) -> bool {
    let name = path.to_string_lossy().to_lowercase();
    let name = name.strip_suffix(".gz").unwrap_or(&name);
    [".csv", ".tsv", ".tab", ".txt"].iter().any(|ending| name.ends_with(ending))
}

/// The rows of a table that have anything in them.
struct Sheet<'a> {
    path: &'a Path,
    reader: csv::Reader<Take<Box<dyn Read>>>,
    delimiter: u8,
    /// The record that was read last, whose buffer is used again.
    record: ByteRecord,
}

#[derive(Clone)]
struct Row {
    cells: ByteRecord,
    /// Counted from 1.
    line: u64,
}

impl<'a> Sheet<'a> {
    /// Of several `delimiters` that divide half the rows, the first is taken.
    fn open(path: &'a Path, delimiters: &[u8]) -> Result<Self> {
        let mut text = DecodeReaderBytesBuilder::new()
            .utf8_passthru(true)
            .strip_bom(true)
            .build(array::open(path)?);
        let mut start = Vec::new();
        text.by_ref().take(START_BYTES).read_to_end(&mut start).map_err(Error::io(path))?;
        if start.contains(&0) {
            return Err(Error::data(path, "this is not text; save it as CSV in UTF-8"));
        }
        let end = if start.contains(&b'\r') && !start.contains(&b'\n') { b'\r' } else { b'\n' };
        let builder = |delimiter| {
            let mut builder = ReaderBuilder::new();
            builder.delimiter(delimiter).terminator(Terminator::Any(end));
            builder.has_headers(false).flexible(true).buffer_capacity(1 << 16);
            builder
        };
        let divided = |&delimiter: &u8| {
            let rows = builder(delimiter).from_reader(&start[..]).into_byte_records().flatten();
            let rows = Vec::from_iter(rows.filter(is_filled).map(|row| row.len() > 1));
            rows.iter().filter(|&&is_divided| is_divided).count().min(rows.len().div_ceil(2))
        };
        let delimiter = delimiters.iter().copied().rev().max_by_key(divided).unwrap_or(b',');
        let text: Box<dyn Read> =
            Box::new(Cursor::new(start).chain(text).chain(Cursor::new([end])));
        let reader = builder(delimiter).from_reader(text.take(0));
        Ok(Self { path, reader, delimiter, record: ByteRecord::new() })
    }

    fn read_row(&mut self) -> Result<Option<Row>> {
        loop {
            self.reader.get_mut().set_limit(MAX_ROW_BYTES);
            let read = self.reader.read_byte_record(&mut self.record);
            if !read.map_err(|error| Error::data(self.path, error))? {
                return Ok(None);
            }
            // The reader's position before a record leaves out the blank lines that it then skips.
            let (end, cells) = (self.reader.position(), &self.record);
            let breaks = cells.as_slice().iter().filter(|&&byte| byte == b'\n').count() as u64;
            let line = (end.line() - 1).saturating_sub(breaks).max(end.record());
            if self.reader.get_ref().limit() == 0 {
                let problem = format!("line {line} passes the limit of {MAX_ROW_BYTES} bytes");
                return Err(Error::data(self.path, problem));
            }
            if is_filled(cells) {
                let cells = match self.delimiter {
                    b' ' => cells
                        .iter()
                        .filter(|cell| !matches!(cell.trim_ascii(), b"" | b"#"))
                        .collect(),
                    _ => cells.clone(),
                };
                return Ok(Some(Row { cells, line }));
            }
        }
    }
}

impl Iterator for Sheet<'_> {
    type Item = Result<Row>;

    fn next(&mut self) -> Option<Result<Row>> {
        self.read_row().transpose()
    }
}

fn is_filled(cells: &ByteRecord) -> bool {
    !cells.as_slice().trim_ascii().is_empty()
}

impl Row {
    /// A cell without the spaces and quotes around it. Past the row's end it is empty.
    fn text(&self, column: usize) -> Cow<'_, str> {
        fn bare(text: &str) -> &str {
            let quoted = text.trim().strip_prefix('"').and_then(|rest| rest.strip_suffix('"'));
            quoted.unwrap_or(text).trim()
        }
        match String::from_utf8_lossy(self.cells.get(column).unwrap_or_default()) {
            Cow::Borrowed(text) => bare(text).into(),
            Cow::Owned(text) => bare(&text).to_owned().into(),
        }
    }

    /// The columns that are not empty.
    fn filled(&self) -> impl Iterator<Item = usize> {
        (0..self.cells.len()).filter(|&column| !self.text(column).is_empty())
    }

    fn texts(&self) -> impl Iterator<Item = Cow<'_, str>> {
        self.filled().map(|column| self.text(column))
    }

    fn error(&self, path: &Path, problem: impl Display) -> Error {
        Error::data(path, format!("line {}: {problem}", self.line))
    }

    /// An error that shows a cell. `problem` goes on from it.
    fn cell_error(&self, path: &Path, column: usize, problem: &str) -> Error {
        let text = self.text(column);
        let shown = match text.lines().next() {
            Some(line) => format!("`{}`", &line[..line.floor_char_boundary(80)]),
            None => "an empty cell".to_owned(),
        };
        Error::data(path, format!("line {}, column {}: {shown} {problem}", self.line, column + 1))
    }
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
