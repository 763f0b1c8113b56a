//! A table's text as rows of cells, in blocks that threads can divide side by side.

use std::borrow::Cow;
use std::fmt::Display;
use std::io::{BufRead, BufReader, Cursor, Read};
use std::path::Path;

use csv::{ByteRecord, ReaderBuilder, Terminator};
use encoding_rs_io::DecodeReaderBytesBuilder;

use crate::data::array;
use crate::files::printable;
use crate::{Error, Result};

const MAX_ROW_BYTES: u64 = 64 << 20;
/// About the bytes in a block.
const BLOCK_BYTES: u64 = 1 << 18;
/// The bytes that decide the delimiter and the line end.
const START_BYTES: u64 = 1 << 16;

/// A table in reading. It is an iterator of its blocks.
pub struct Sheet<'a> {
    path: &'a Path,
    text: Box<dyn BufRead>,
    pub delimiter: u8,
    line_end: u8,
    lines_read: u64,
}

/// Whole rows, each ended by a line feed.
pub struct Block {
    bytes: Vec<u8>,
    delimiter: u8,
    lines_before: u64,
}

pub struct Row {
    pub cells: ByteRecord,
    /// Counted from 1.
    pub line: u64,
}

impl<'a> Sheet<'a> {
    /// Of several `delimiters` that divide half the rows, the first is taken.
    pub fn open(path: &'a Path, delimiters: &[u8]) -> Result<Self> {
        let mut text = DecodeReaderBytesBuilder::new()
            .utf8_passthru(true)
            .strip_bom(true)
            .build(array::open(path)?);
        let mut start = Vec::new();
        text.by_ref().take(START_BYTES).read_to_end(&mut start).map_err(Error::io(path))?;
        if start.contains(&0) {
            return Err(Error::data(path, "this is not text; save it as CSV in UTF-8"));
        }
        let line_end =
            if start.contains(&b'\r') && !start.contains(&b'\n') { b'\r' } else { b'\n' };
        let divided = |&delimiter: &u8| {
            let rows = Block::new(start.clone(), delimiter, line_end, 0).rows();
            let rows = Vec::from_iter(rows.map(|row| row.cells.len() > 1));
            rows.iter().filter(|&&is_divided| is_divided).count().min(rows.len().div_ceil(2))
        };
        let delimiter = delimiters.iter().copied().rev().max_by_key(divided).unwrap_or(b',');
        let text = Box::new(BufReader::new(Cursor::new(start).chain(text)));
        Ok(Self { path, text, delimiter, line_end, lines_read: 0 })
    }

    /// Those that have anything in them.
    pub fn rows(self) -> impl Iterator<Item = Result<Row>> {
        self.flat_map(|block| {
            let (rows, error) =
                block.map_or_else(|error| (None, Some(error)), |block| (Some(block.rows()), None));
            rows.into_iter().flatten().map(Ok).chain(error.map(Err))
        })
    }

    fn read_block(&mut self) -> Result<Option<Block>> {
        let (mut bytes, failed) =
            (Vec::with_capacity(2 * BLOCK_BYTES as usize), Error::io(self.path));
        self.text.by_ref().take(BLOCK_BYTES).read_to_end(&mut bytes).map_err(&failed)?;
        let (mut rest, mut counted, mut quotes) = (self.text.by_ref().take(MAX_ROW_BYTES), 0, 0);
        // A line end between quotes is inside a cell.
        while rest.read_until(self.line_end, &mut bytes).map_err(&failed)? > 0 {
            quotes += count(&bytes[counted..], b'"');
            counted = bytes.len();
            if quotes.is_multiple_of(2) {
                break;
            }
        }
        if rest.limit() == 0 {
            let line = self.lines_read + 1;
            let problem = format!(
                "from line {line} on, a quote stays open or a row passes the limit of {MAX_ROW_BYTES} bytes"
            );
            return Err(Error::data(self.path, problem));
        }
        let lines_before = self.lines_read;
        self.lines_read += count(&bytes, self.line_end);
        Ok((!bytes.is_empty())
            .then(|| Block::new(bytes, self.delimiter, self.line_end, lines_before)))
    }
}

impl Iterator for Sheet<'_> {
    type Item = Result<Block>;

    fn next(&mut self) -> Option<Result<Block>> {
        self.read_block().transpose()
    }
}

fn count(bytes: &[u8], wanted: u8) -> u64 {
    // Sums of bytes fill a vector, and 255 cannot overflow one.
    let sum = |chunk: &[u8]| {
        chunk.iter().fold(0u8, |sum, &byte| sum.wrapping_add((byte == wanted).into()))
    };
    bytes.chunks(255).map(|chunk| u64::from(sum(chunk))).sum()
}

impl Block {
    fn new(mut bytes: Vec<u8>, delimiter: u8, line_end: u8, lines_before: u64) -> Self {
        if line_end != b'\n' {
            bytes.iter_mut().filter(|byte| **byte == line_end).for_each(|byte| *byte = b'\n');
        }
        bytes.push(b'\n');
        Self { bytes, delimiter, lines_before }
    }

    /// Those that have anything in them.
    pub fn rows(self) -> impl Iterator<Item = Row> {
        let Self { bytes, delimiter, lines_before } = self;
        let mut builder = ReaderBuilder::new();
        builder
            .delimiter(delimiter)
            .terminator(Terminator::Any(b'\n'))
            .has_headers(false)
            .flexible(true);
        let (mut reader, mut record) = (builder.from_reader(Cursor::new(bytes)), ByteRecord::new());
        let rows = std::iter::from_fn(move || {
            reader
                .read_byte_record(&mut record)
                .expect("rows of any length, from memory")
                .then_some(())?;
            let text = record.as_slice();
            // A quote that stays open has taken in the block's last line feed.
            let breaks = count(text.strip_suffix(b"\n").unwrap_or(text), b'\n');
            // The reader's position before a record leaves out the blank lines that it then skips.
            let line = (reader.position().line() - 1).saturating_sub(breaks);
            let cells = match delimiter {
                b' ' => {
                    record.iter().filter(|cell| !matches!(cell.trim_ascii(), b"" | b"#")).collect()
                }
                _ => record.clone(),
            };
            Some(Row { cells, line: lines_before + line.max(1) })
        });
        rows.filter(|row| !row.cells.as_slice().trim_ascii().is_empty())
    }
}

impl Row {
    /// A cell without the spaces and quotes around it. Past the row's end it is empty.
    pub fn text(&self, column: usize) -> Cow<'_, str> {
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
    pub fn filled(&self) -> impl Iterator<Item = usize> {
        (0..self.cells.len()).filter(|&column| !self.text(column).is_empty())
    }

    pub fn texts(&self) -> impl Iterator<Item = Cow<'_, str>> {
        self.filled().map(|column| self.text(column))
    }

    pub fn error(&self, path: &Path, problem: impl Display) -> Error {
        Error::data(path, format!("line {}: {problem}", self.line))
    }

    /// Where a cell is, and what it holds. A message goes on from that.
    pub fn place(&self, column: usize) -> String {
        let shown = match self.text(column).lines().next() {
            Some(line) => format!("`{}`", &line[..line.floor_char_boundary(80)]),
            None => "an empty cell".to_owned(),
        };
        format!("line {}, column {}: {}", self.line, column + 1, printable(&shown))
    }

    pub fn cell_error(&self, path: &Path, column: usize, problem: &str) -> Error {
        Error::data(path, format!("{} {problem}", self.place(column)))
    }
}
