//! A table's numbers: reading them with either decimal mark, and keeping them until all are read.

use std::io::{self, BufReader, BufWriter, Read, Seek, Write};
use std::path::{Path, PathBuf};

use tempfile::SpooledTempFile;
use zerocopy::IntoBytes;

use super::Row;
use crate::{Error, Result, files};

/// The most bytes of numbers that wait in memory. More go to the cache folder.
const HELD_BYTES: usize = 64 << 20;

/// A number with a decimal point or comma. It may be NaN or infinite.
pub fn parse(text: &str) -> Option<f64> {
    text.parse().or_else(|_| text.replace(',', ".").replace('−', "-").parse()).ok()
}

/// Reads a table's cells, and watches that their points and commas can mean only one thing.
#[derive(Clone)]
pub struct Reader<'a> {
    path: &'a Path,
    /// The marks that may group thousands. A point does where semicolons divide the cells.
    grouping: &'static [u8],
    /// The first mark, and its cell's place.
    first: Option<(u8, String)>,
    /// Whether a mark has stood where it cannot group thousands.
    is_decimal: bool,
    has_unmarked: bool,
}

impl<'a> Reader<'a> {
    pub fn new(path: &'a Path, delimiter: u8) -> Self {
        let grouping: &[u8] = if delimiter == b';' { b",." } else { b"," };
        Self { path, grouping, first: None, is_decimal: false, has_unmarked: false }
    }

    #[inline]
    pub fn read(&mut self, row: &Row, column: usize) -> Result<f64> {
        let Some((number, mark)) = plain(row.cells.get(column).unwrap_or_default()) else {
            return self.read_any(row, column);
        };
        match (mark, &self.first) {
            (None, _) => self.has_unmarked = true,
            (Some(mark), Some((first, _))) if mark == *first && self.is_decimal => {}
            _ => return self.read_any(row, column),
        }
        Ok(number)
    }

    fn read_any(&mut self, row: &Row, column: usize) -> Result<f64> {
        let text = row.text(column);
        let number = parse(&text).filter(|&number| (number as f32).is_finite());
        let problem = "stands where a finite number should, without separators or units";
        let number = number.ok_or_else(|| row.cell_error(self.path, column, problem))?;
        match text.bytes().enumerate().find(|(_, byte)| matches!(byte, b'.' | b',')) {
            Some((place, mark)) => {
                self.see(mark, || row.place(column))?;
                self.is_decimal |= !(self.grouping.contains(&mark)
                    && text.len() == place + 4
                    && (1.0..1000.0).contains(&number.abs()));
            }
            None => self.has_unmarked = true,
        }
        Ok(number)
    }

    fn see(&mut self, mark: u8, place: impl Fn() -> String) -> Result<()> {
        if self.first.get_or_insert_with(|| (mark, place())).0 == mark {
            return Ok(());
        }
        let problem = format!("{} has another decimal mark than the numbers before it", place());
        Err(Error::data(self.path, problem))
    }

    /// Takes in what a reader of later rows has seen.
    pub fn join(&mut self, later: Self) -> Result<()> {
        self.is_decimal |= later.is_decimal;
        self.has_unmarked |= later.has_unmarked;
        later.first.map_or(Ok(()), |(mark, place)| self.see(mark, || place.clone()))
    }

    /// Fails if numbers such as `1,024` stood among ones such as `999`, and no other settled it.
    pub fn finish(self) -> Result<()> {
        let Some((_, place)) = self.first.filter(|_| self.has_unmarked && !self.is_decimal) else {
            return Ok(());
        };
        let advice = "save the numbers without such separators, or all with decimals";
        Err(Error::data(
            self.path,
            format!("{place} may have a decimal mark or a thousands separator; {advice}"),
        ))
    }
}

/// [`parse`] for most cells, with their mark. Up to 15 digits and their power of ten are exact as
/// floats, so their quotient is rounded correctly.
#[inline]
fn plain(cell: &[u8]) -> Option<(f64, Option<u8>)> {
    const POWERS: [f64; 15] =
        [1e0, 1e1, 1e2, 1e3, 1e4, 1e5, 1e6, 1e7, 1e8, 1e9, 1e10, 1e11, 1e12, 1e13, 1e14];
    let (sign, digits) = cell.strip_prefix(b"-").map_or((1.0, cell), |digits| (-1.0, digits));
    if digits.len() > POWERS.len() || !digits.last()?.is_ascii_digit() {
        return None;
    }
    let (mut whole, mut mark) = (0i64, None);
    for (place, &byte) in digits.iter().enumerate() {
        match byte {
            b'0'..=b'9' => whole = 10 * whole + i64::from(byte - b'0'),
            b'.' | b',' if mark.is_none() => mark = Some((byte, digits.len() - 1 - place)),
            _ => return None,
        }
    }
    let number = sign * whole as f64;
    Some(mark.map_or((number, None), |(mark, decimals)| (number / POWERS[decimals], Some(mark))))
}

/// The numbers as bytes, if all fit one.
pub fn narrowed(numbers: &[f64]) -> Option<Vec<u8>> {
    numbers
        .iter()
        .map(|&number| Some(number as u8).filter(|&byte| f64::from(byte) == number))
        .collect()
}

/// Numbers in their order: bytes for as long as all fit one, and else 64-bit floats.
pub struct Store {
    folder: PathBuf,
    file: BufWriter<SpooledTempFile>,
    pub is_bytes: bool,
}

impl Store {
    pub fn new(is_bytes: bool) -> Result<Self> {
        let folder = files::cache_folder()?;
        // A small table never needs the folder, and a large one fails with its name.
        let _ = std::fs::create_dir_all(&folder);
        let file =
            BufWriter::with_capacity(1 << 16, tempfile::spooled_tempfile_in(HELD_BYTES, &folder));
        Ok(Self { folder, file, is_bytes })
    }

    /// `bytes` are the [`narrowed`] numbers.
    pub fn push(&mut self, numbers: &[f64], bytes: Option<Vec<u8>>) -> Result<()> {
        if self.is_bytes {
            if let Some(bytes) = bytes {
                return self.file.write_all(&bytes).map_err(Error::io(&self.folder));
            }
            let earlier = std::mem::replace(self, Self::new(false)?).into_reader()?;
            let widen = |byte: io::Result<u8>| self.file.write_all(f64::from(byte?).as_bytes());
            earlier.bytes().try_for_each(widen).map_err(Error::io(&self.folder))?;
        }
        self.file.write_all(numbers.as_bytes()).map_err(Error::io(&self.folder))
    }

    pub fn into_reader(mut self) -> Result<BufReader<SpooledTempFile>> {
        self.file.rewind().map_err(Error::io(&self.folder))?;
        Ok(BufReader::new(self.file.into_parts().0))
    }
}
