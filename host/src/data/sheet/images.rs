//! A table with an image in each row.

use std::path::Path;

use rayon::prelude::*;

use super::columns::{self, Columns};
use super::rows::Block;
use super::{DELIMITERS, Row, Sheet, numbers, words};
use crate::data::array::Layout;
use crate::data::{Dataset, Labels, Options, Parts, Target};
use crate::{Error, Result, progress};

/// The numbers' type is known only at the end, so all are parsed before any is handed on.
pub fn load(path: &Path, options: &Options, parts: &mut Parts) -> Result<Dataset> {
    let columns = Columns::find(path, options)?;
    let label = columns.label.filter(|_| options.wants_own_labels());
    if let Target::Shape(shape) = options.sizing.target
        && options.shape.is_none()
        && (1..=2).contains(&shape.values().abs_diff(columns.values.len()))
    {
        // Resizing would hide that a label is being read as a value, here or in training.
        let (found, advice) =
            (columns.values.len(), "give the same --label-column to `train` and to this");
        return Err(Error::data(
            path,
            format!("a row has {found} values, but the model takes {shape}; {advice}"),
        ));
    }

    let mut sheet = Sheet::open(path, DELIMITERS)?;
    let mut reader = numbers::Reader::new(path, sheet.delimiter);
    let (mut store, mut count, mut classes) = (numbers::Store::new(true)?, 0, Vec::new());
    // A file of labels is checked against the number of all rows.
    let limit = options.limit.filter(|_| options.labels.is_none());
    let side_by_side = if limit.is_some() { 1 } else { 8 * rayon::current_num_threads() };
    loop {
        let wanted = limit.map_or(usize::MAX, |limit| limit - count);
        let blocks = sheet.by_ref().take(side_by_side.min(wanted)).collect::<Result<Vec<_>>>()?;
        if blocks.is_empty() {
            break;
        }
        let parse = |block: Block| {
            let mut parsed = Parsed {
                count: 0,
                values: Vec::with_capacity(1 << 17),
                classes: vec![],
                reader: reader.clone(),
            };
            for row in block.rows().filter(|row| row.line >= columns.start).take(wanted) {
                parsed.push(&row, &columns, label, path)?;
            }
            Ok((numbers::narrowed(&parsed.values), parsed))
        };
        for parsed in blocks.into_par_iter().map(parse).collect::<Vec<Result<_>>>() {
            let (bytes, parsed) = parsed?;
            reader.join(parsed.reader)?;
            store.push(&parsed.values, bytes)?;
            classes.extend(parsed.classes);
            count += parsed.count;
        }
    }
    reader.finish()?;

    let (kind, bytes) = if store.is_bytes { ('u', 1) } else { ('f', 8) };
    let shape = [vec![count], image_shape(&columns, store.is_bytes, path, options)].concat();
    let layout = Layout { kind, bytes, is_big_endian: false, is_fortran: false, shape };
    let mut dataset = layout.read_images(store.into_reader()?, None, path, options, parts)?;
    if label.is_some() {
        dataset.set_labels(Labels::from_typed(classes, path)?, path)?;
    }
    Ok(dataset)
}

/// The rows of one block.
struct Parsed<'a> {
    count: usize,
    values: Vec<f64>,
    classes: Vec<String>,
    reader: numbers::Reader<'a>,
}

impl Parsed<'_> {
    fn push(
        &mut self,
        row: &Row,
        columns: &Columns,
        label: Option<usize>,
        path: &Path,
    ) -> Result<()> {
        check_width(row, columns, path)?;
        for &column in &columns.values {
            self.values.push(self.reader.read(row, column)?);
        }
        self.classes.extend(label.map(|column| class(row, column, path)).transpose()?);
        self.count += 1;
        Ok(())
    }
}

fn check_width(row: &Row, Columns { used, start, .. }: &Columns, path: &Path) -> Result<()> {
    let is_empty = |column| row.text(column).is_empty();
    let (width, edge) = (used[used.len() - 1] + 1, used[0]);
    let are_margins_empty = (0..edge).chain(width..row.cells.len()).all(is_empty);
    if are_margins_empty && row.cells.len() >= width {
        // A sum would pass for an image of one more class.
        return match row.text(edge).to_lowercase().trim_end_matches(':') {
            "total" | "sum" => Err(row.error(path, "remove this row of totals")),
            _ => Ok(()),
        };
    }
    let (found, expected) = (row.filled().count(), used.len());
    let origin = if row.line == *start { "the header".into() } else { format!("line {start}") };
    Err(row.error(path, format!("{origin} has {expected} cells, but this has {found}")))
}

fn class(row: &Row, column: usize, path: &Path) -> Result<String> {
    match words::class(words::name(row, column, path)?) {
        name if name.is_empty() => Err(row.cell_error(
            path,
            column,
            "stands where a label should; put rows without one in a file for --unlabelled",
        )),
        name => Ok(name),
    }
}

/// A square number of bytes, or of columns that are named as pixels, is a square picture.
fn image_shape(columns: &Columns, is_bytes: bool, path: &Path, options: &Options) -> Vec<usize> {
    let count = columns.values.len();
    let is_settled = options.shape.is_some()
        || options.channels.is_some()
        || matches!(options.sizing.target, Target::Shape(shape) if shape.height == 1)
        || columns::expected_values(options) == Some(count);
    let Some(side) = columns::side(count).filter(|_| !is_settled) else { return vec![count] };
    let are_pixels = columns.header.as_ref().is_some_and(|header| {
        let name = header.text(columns.values[0]).to_lowercase();
        name.starts_with("pixel") || name == "1x1"
    });
    let (shape, reading) = match is_bytes || are_pixels {
        true => {
            (vec![side, side], format!("{side}x{side} pictures; --shape 1x{count} reads signals"))
        }
        false => (vec![count], format!("signals; --shape {side}x{side} reads pictures")),
    };
    progress::note_once(format!("{}: reading the rows as {reading}", path.display()));
    shape
}
