//! Where a table of images starts, below its titles and its header.

use std::path::Path;

use super::{DELIMITERS, HEAD_ROWS, Row, Sheet, numbers, words};
use crate::data::picture::is_picture;
use crate::{Error, Result, progress};

/// The header, if there is one, and the first few images. Narrower rows above them are titles.
pub fn find(path: &Path, label_name: Option<&str>) -> Result<(Option<Row>, Vec<Row>)> {
    let mut rows = Sheet::open(path, DELIMITERS)?.rows().take(HEAD_ROWS).peekable();
    let mut above: Vec<Row> = Vec::new();
    while let Some(row) = rows.next().transpose()? {
        let (values, width) = (numbers_in(&row), row.filled().count());
        if values.len() < 2 || 2 * values.len() < width {
            above.push(row);
            continue;
        }
        let next = rows.peek().and_then(|next| next.as_ref().ok()).map(numbers_in);
        let has_names = next.is_some_and(|next| are_names(&values, &next))
            || row
                .texts()
                .any(|text| words::is_surely_label(&text) || words::is_chosen(&text, label_name));
        let header = above.iter().position(|other| other.filled().count() >= (width - 1).max(2));
        if header.is_some() || !has_names {
            let rows = [row].into_iter().chain(rows.take(7).map_while(Result::ok));
            return Ok((header.map(|place| above.swap_remove(place)), rows.collect()));
        }
        progress::note_once(format!("{}: reading line {} as the header", path.display(), row.line));
        above.push(row);
    }
    let any_cell = |has: fn(&str) -> bool| above.iter().flat_map(Row::texts).any(|text| has(&text));
    let problem = if any_cell(|text| text.split(' ').any(|word| is_picture(word.as_ref()))) {
        "this lists pictures; give their folder as the data, and this file as --labels"
    } else if any_cell(|text| text.split(' ').filter_map(numbers::parse).count() >= 8) {
        "one cell holds many numbers; give each number a column"
    } else {
        "there are no images; expected one a row, with a number in each column"
    };
    Err(Error::data(path, problem))
}

fn numbers_in(row: &Row) -> Vec<f64> {
    row.texts().filter_map(|text| numbers::parse(&text)).collect()
}

/// Whether a row's numbers name the columns, as pandas' 0, 1, 2… or a spectrum's wavelengths do.
fn are_names(row: &[f64], next: &[f64]) -> bool {
    let rises = |row: &[f64]| row.is_sorted_by(|a, b| a < b);
    let count = row.len() as f64;
    let is_numbering = row.iter().zip(0..).all(|(&value, place)| value == f64::from(place));
    // If the next row counts on, these are a range's values.
    is_numbering && count >= 3.0 && next.get(..2) != Some(&[count, count + 1.0])
        || count >= 12.0 && rises(row) && !rises(next)
}
