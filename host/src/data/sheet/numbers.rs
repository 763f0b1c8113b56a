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
pub struct Reader<'a> {
    path: &'a Path,
    /// The marks that may group thousands. A point does where semicolons divide the cells.
    grouping: &'static [u8],
    mark: Option<u8>,
    /// Whether a mark has stood where it cannot group thousands.
    is_decimal: bool,
    has_unmarked: bool,
    doubt: Option<Error>,
}

impl<'a> Reader<'a> {
    pub fn new(path: &'a Path, delimiter: u8) -> Self {
        let grouping: &[u8] = if delimiter == b';' { b",." } else { b"," };
        Self { path, grouping, mark: None, is_decimal: false, has_unmarked: false, doubt: None }
    }

    #[inline]
    pub fn read(&mut self, row: &Row, column: usize) -> Result<f64> {
        match row.cells.get(column) {
            Some(digits)
                if (1..=9).contains(&digits.len()) && digits.iter().all(u8::is_ascii_digit) =>
            {
                self.has_unmarked = true;
                let add = |sum: u32, digit: &u8| 10 * sum + u32::from(digit - b'0');
                Ok(digits.iter().fold(0, add).into())
            }
            _ => self.read_any(row, column),
        }
    }

    fn read_any(&mut self, row: &Row, column: usize) -> Result<f64> {
        let (text, path) = (row.text(column), self.path);
        let error = |problem| row.cell_error(path, column, problem);
        let number = parse(&text).filter(|&number| (number as f32).is_finite());
        let number = number.ok_or_else(|| error("stands where a plain, finite number should"))?;
        let Some(place) = text.bytes().position(|byte| matches!(byte, b'.' | b',')) else {
            self.has_unmarked = true;
            return Ok(number);
        };
        let mark = text.as_bytes()[place];
        if *self.mark.get_or_insert(mark) != mark {
            return Err(error("has another decimal mark than the numbers before it"));
        }
        if !self.is_decimal {
            self.is_decimal = !(self.grouping.contains(&mark)
                && text.len() == place + 4
                && (1.0..1000.0).contains(&number.abs()));
            self.doubt.get_or_insert_with(|| {
                error("may have a decimal mark or a thousands separator; save the numbers without such separators, or all with decimals")
            });
        }
        Ok(number)
    }

    /// Fails if numbers such as `1,024` stood among ones such as `999`, and no other settled it.
    pub fn finish(self) -> Result<()> {
        self.doubt.filter(|_| self.has_unmarked && !self.is_decimal).map_or(Ok(()), Err)
    }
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

    pub fn push(&mut self, numbers: &[f64]) -> Result<()> {
        if self.is_bytes {
            let bytes = Vec::from_iter(numbers.iter().map(|&number| number as u8));
            if bytes.iter().zip(numbers).all(|(&byte, &number)| f64::from(byte) == number) {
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
