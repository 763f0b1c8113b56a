//! A table with an image in each row.

use std::path::Path;

use super::columns::{self, Columns, DELIMITERS};
use super::{Row, Sheet, numbers, words};
use crate::data::array::Layout;
use crate::data::{Dataset, Labels, Options, Parts, Target};
use crate::{Result, progress};

/// The numbers' type is known only at the end, so all are parsed before any is handed on.
pub fn load(path: &Path, options: &Options, parts: &mut Parts) -> Result<Dataset> {
    let columns = Columns::find(path, options)?;
    let label = columns.label.filter(|_| options.wants_own_labels());
    let sheet = Sheet::open(path, DELIMITERS)?;
    let mut reader = numbers::Reader::new(path, sheet.delimiter);
    let (mut store, mut values) = (numbers::Store::new(true)?, vec![0.0; columns.values.len()]);
    let (mut count, mut classes) = (0, Vec::new());
    // A file of labels is checked against the number of all rows.
    let limit = options.limit.filter(|_| options.labels.is_none()).unwrap_or(usize::MAX);
    for row in columns.rows(sheet).take(limit) {
        let row = row?;
        check_width(&row, &columns, path)?;
        for (value, &column) in values.iter_mut().zip(&columns.values) {
            *value = reader.read(&row, column)?;
        }
        store.push(&values)?;
        classes.extend(label.map(|column| class(&row, column, path)).transpose()?);
        count += 1;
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
    Err(row.error(path, format!("{found} cells, but {origin} has {expected}")))
}

fn class(row: &Row, column: usize, path: &Path) -> Result<String> {
    match words::name(row, column, path)? {
        name if name.is_empty() => Err(row.cell_error(path, column, "stands where a label should")),
        name => Ok(words::class(name)),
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
