//! Where a table of images starts, and which of its columns hold values and labels.

use std::collections::HashMap;
use std::path::Path;

use super::{HEAD_ROWS, Row, Sheet, numbers, words};
use crate::data::{Options, Target, picture};
use crate::{Error, Result, progress};

pub const DELIMITERS: &[u8] = b"\t;|, ";

/// A column that has no number in the first image or in this many more holds names or remarks.
const FIRST_IMAGES: usize = 7;

pub struct Columns {
    pub header: Option<Row>,
    /// The line of the first image.
    pub start: u64,
    pub values: Vec<usize>,
    pub label: Option<usize>,
    /// All that may hold anything, with those that only name or number the rows.
    pub used: Vec<usize>,
}

impl Columns {
    pub fn find(path: &Path, options: &Options) -> Result<Self> {
        let (header, rows) = head(path)?;
        let first = &rows[0];
        let name = |column| header.as_ref().map(|header| header.text(column)).unwrap_or_default();
        if let Some(header) =
            header.as_ref().filter(|row| row.filled().last() < first.filled().last())
        {
            let problem = format!("this header has fewer columns than line {}", first.line);
            return Err(header.error(path, problem));
        }
        let filled = || header.iter().chain([first]).flat_map(Row::filled);
        let used = Vec::from_iter(filled().min().unwrap_or(0)..=filled().max().unwrap_or(0));

        // pandas and R leave the name of their index empty.
        let is_identity = |column| {
            words::is_identity(&name(column))
                || header.is_some() && column == used[0] && name(column).is_empty()
                || picture::is_picture(Path::new(&*first.text(column)))
        };
        let mut values =
            Vec::from_iter(used.iter().copied().filter(|&column| !is_identity(column)));
        // One command may read a table with labels, and another without.
        let lacks_labels = !options.labelled && expected_values(options) == Some(values.len());
        let choice = options.label_column.as_deref().filter(|_| !lacks_labels);
        let mut label = match choice {
            Some(choice) => words::chosen_column(choice, header.as_ref(), &used, path)?,
            None => header.as_ref().and_then(words::label_column),
        };
        let is_text = |&column: &usize| {
            rows.iter().any(|row| !row.text(column).is_empty())
                && rows.iter().all(|row| numbers::parse(&row.text(column)).is_none())
        };
        let texts = Vec::from_iter(values.iter().copied().filter(is_text));
        if choice.is_none() && label.is_none() {
            label = match texts[..] {
                [] => guess_label(&values, first.line, path, options)?,
                [column] => Some(column),
                _ => {
                    return Err(Error::data(
                        path,
                        "several columns hold text; name the labels' with --label-column",
                    ));
                }
            };
        }
        values.retain(|column| Some(*column) != label && !texts.contains(column));
        if let Some(places) = words::places(values.iter().map(|&column| name(column))) {
            let mut columns = Vec::from_iter(places.into_iter().zip(values));
            columns.sort_unstable();
            values = columns.into_iter().map(|(_, column)| column).collect();
        }
        Ok(Self { start: first.line, header, values, label, used })
    }
}

/// The labels' column where neither a name nor text gives it away. It is the first or the last.
fn guess_label(
    columns: &[usize],
    start: u64,
    path: &Path,
    options: &Options,
) -> Result<Option<usize>> {
    let &[left, _, .., right] = columns else { return Ok(None) };
    let (count, expected) = (columns.len(), expected_values(options));
    if expected.map_or(is_picture_sized(count), |expected| expected == count) {
        return Ok(None);
    }

    let inner = [columns[1], columns[count - 2]];
    let mut tallies = [left, right, inner[0], inner[1]].map(Tally::new);
    for row in Sheet::open(path, DELIMITERS)?.rows() {
        let row = row?;
        tallies.iter_mut().filter(|_| row.line >= start).for_each(|tally| tally.add(&row));
    }
    let (edges, inner) = tallies.split_at(2);
    let is_one_over = expected == Some(count - 1) || is_picture_sized(count - 1);
    let is_suspect =
        |edge: &&Tally| edge.is_whole && (is_one_over || inner.iter().all(|inner| !inner.is_whole));
    let likely =
        Vec::from_iter(edges.iter().filter(is_suspect).filter(|edge| edge.is_like_labels()));
    match likely[..] {
        [edge] => {
            let side = if edge.column == left { "first" } else { "last" };
            progress::note_once(format!(
                "{}: reading the {side} column as labels; --label-column says otherwise",
                path.display()
            ));
            Ok(Some(edge.column))
        }
        [] if !is_one_over || !edges.iter().any(|edge| edge.is_whole) => Ok(None),
        _ => Err(Error::data(
            path,
            format!(
                "one of the {count} columns may hold labels; say which with --label-column first, last or none"
            ),
        )),
    }
}

/// The values in an image, if the user or a model has said.
pub fn expected_values(options: &Options) -> Option<usize> {
    match (options.shape, options.sizing.target) {
        (Some(shape), _) | (_, Target::Shape(shape)) => Some(shape.values()),
        _ => None,
    }
}

/// The side of a square picture with this many pixels, from 4 up.
pub fn side(pixels: usize) -> Option<usize> {
    Some(pixels.isqrt()).filter(|&side| side >= 4 && side * side == pixels)
}

fn is_picture_sized(values: usize) -> bool {
    side(values).is_some() || values.is_multiple_of(3) && side(values / 3).is_some()
}

/// The header, if there is one, and the first few images. Narrower rows above them are titles.
fn head(path: &Path) -> Result<(Option<Row>, Vec<Row>)> {
    let mut rows = Sheet::open(path, DELIMITERS)?.rows().take(HEAD_ROWS).peekable();
    let mut above: Vec<Row> = Vec::new();
    while let Some(row) = rows.next().transpose()? {
        let (values, width) = (numbers_in(&row), row.filled().count());
        if values.len() < 2 || 2 * values.len() < width {
            above.push(row);
            continue;
        }
        // pandas names columns 0, 1, 2… If the next row counts on, these are a range's values.
        let next = rows.peek().and_then(|next| next.as_ref().ok()).map(numbers_in);
        let count = values.len() as f64;
        let is_numbering = values.len() >= 3
            && values.iter().zip(0..).all(|(&value, place)| value == f64::from(place))
            && next.is_some_and(|next| next.get(..2) != Some(&[count, count + 1.0]));
        let header = above.iter().position(|other| other.filled().count() >= (width - 1).max(2));
        if header.is_some()
            || !is_numbering && !row.texts().any(|text| words::is_surely_label(&text))
        {
            let rows = [row].into_iter().chain(rows.take(FIRST_IMAGES).map_while(Result::ok));
            return Ok((header.map(|place| above.swap_remove(place)), rows.collect()));
        }
        progress::note_once(format!("{}: reading line {} as the header", path.display(), row.line));
        above.push(row);
    }
    let names_pictures = above
        .iter()
        .flat_map(Row::texts)
        .any(|text| text.split(' ').any(|word| picture::is_picture(word.as_ref())));
    Err(Error::data(
        path,
        match names_pictures {
            true => "this lists pictures; give their folder as the data, and this file as --labels",
            false => "there are no images; expected one a row, with a number in each column",
        },
    ))
}

fn numbers_in(row: &Row) -> Vec<f64> {
    row.texts().filter_map(|text| numbers::parse(&text)).collect()
}

/// How often a column holds each whole number.
struct Tally {
    column: usize,
    is_whole: bool,
    counts: HashMap<i64, usize>,
}

impl Tally {
    /// More classes than this are not guessed at, as most columns of pixels span more.
    const MOST_CLASSES: i64 = 100;

    fn new(column: usize) -> Self {
        Self { column, is_whole: true, counts: HashMap::new() }
    }

    fn add(&mut self, row: &Row) {
        match numbers::parse(&row.text(self.column)).filter(|number| number.is_finite()) {
            Some(number) if number.fract() != 0.0 => self.is_whole = false,
            Some(number) => {
                let kept = (number as i64).clamp(-2, Self::MOST_CLASSES + 1);
                *self.counts.entry(kept).or_default() += 1;
            }
            None => {}
        }
    }

    /// Small numbers, of which none is nearly always there as the value of a corner pixel is.
    fn is_like_labels(&self) -> bool {
        let rows: usize = self.counts.values().sum();
        self.counts.iter().all(|(number, count)| {
            (-1..=Self::MOST_CLASSES).contains(number) && 100 * count <= 99 * rows
        })
    }
}
