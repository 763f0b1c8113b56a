//! Which of a table's columns hold an image's values, and which its label.

use std::path::Path;

use super::{Row, guess, header, numbers, words};
use crate::data::{Options, Target, picture};
use crate::{Result, progress};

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
        let (header, rows) = header::find(path, options.label_column.as_deref())?;
        let first = &rows[0];
        if let Some(header) =
            header.as_ref().filter(|row| row.filled().last() < first.filled().last())
        {
            let problem = format!("this header has fewer columns than line {}", first.line);
            return Err(header.error(path, problem));
        }
        let filled = || header.iter().chain([first]).flat_map(Row::filled);
        let used = Vec::from_iter(filled().min().unwrap_or(0)..=filled().max().unwrap_or(0));
        let mut columns =
            Self { start: first.line, header, values: used.clone(), label: None, used };
        let others = columns.keep_values(&rows, options.label_column.as_deref());
        columns.find_label(&others, first, path, options)?;

        for &column in others.iter().filter(|&&column| Some(column) != columns.label) {
            progress::note_once(format!(
                "{}: leaving out {}",
                path.display(),
                columns.describe(column)
            ));
        }
        columns.values.retain(|&column| Some(column) != columns.label);
        Ok(columns)
    }

    fn name(&self, column: usize) -> String {
        self.header.as_ref().map(|header| header.text(column).into_owned()).unwrap_or_default()
    }

    fn describe(&self, column: usize) -> String {
        match self.name(column) {
            name if name.is_empty() => format!("column {}", column + 1),
            name => format!("the column `{name}`"),
        }
    }

    /// Drops the columns that say which image a row is. Also drops and gives those of text, the one
    /// that is named as the labels', and those that are not named as the rest are.
    fn keep_values(&mut self, rows: &[Row], choice: Option<&str>) -> Vec<usize> {
        // pandas and R leave the name of their index empty.
        let is_identity = |&column: &usize| {
            words::is_identity(&self.name(column))
                || self.header.is_some() && column == self.used[0] && self.name(column).is_empty()
                || picture::is_picture(Path::new(&*rows[0].text(column)))
        };
        let named = self.header.as_ref().and_then(words::label_column).filter(|_| choice.is_none());
        let is_other = |&column: &usize| {
            Some(column) == named
                || words::is_chosen(&self.name(column), choice)
                || rows.iter().any(|row| !words::is_missing(&row.text(column)))
                    && rows.iter().all(|row| numbers::parse(&row.text(column)).is_none())
        };
        let (mut others, mut values): (Vec<_>, Vec<_>) =
            self.used.iter().copied().filter(|column| !is_identity(column)).partition(is_other);

        let places = words::places(&Vec::from_iter(values.iter().map(|&column| self.name(column))));
        let odd = places.iter().filter(|place| place.is_none()).count();
        if odd == 0 || odd <= 4 && 4 * odd <= places.len() && choice != Some("none") {
            let mut columns = Vec::from_iter(places.into_iter().zip(values));
            columns.sort_unstable();
            others.extend(columns.drain(..odd).map(|(_, column)| column));
            values = columns.into_iter().map(|(_, column)| column).collect();
        }
        self.values = values;
        others
    }

    fn find_label(
        &mut self,
        others: &[usize],
        first: &Row,
        path: &Path,
        options: &Options,
    ) -> Result<()> {
        let (count, expected) = (self.values.len(), expected_values(options));
        // One command may read a table with labels, and another without.
        let is_exact = expected == Some(count);
        if let Some(choice) = options
            .label_column
            .as_deref()
            .filter(|_| options.labelled || !is_exact || !others.is_empty())
        {
            self.label = words::chosen_column(choice, self.header.as_ref(), &self.used, path)?;
            return Ok(());
        }
        let is_whole = || {
            first
                .texts()
                .filter_map(|text| numbers::parse(&text))
                .all(|number| number.fract() == 0.0)
        };
        let rows = guess::Rows { path, start: self.start };
        self.label = match self.header.as_ref().and_then(words::label_column) {
            Some(column) => Some(column),
            None if !others.is_empty() && !options.wants_own_labels() => None,
            None if !others.is_empty() => rows.labels_among(others)?,
            None if is_exact || expected.is_none() && is_picture_sized(count) && is_whole() => None,
            None => {
                let fewer = count.saturating_sub(1);
                rows.labels_at_an_edge(
                    &self.values,
                    expected == Some(fewer) || is_picture_sized(fewer),
                )?
            }
        };
        if let Some(column) =
            self.label.filter(|&column| !words::is_surely_label(&self.name(column)))
        {
            let (path, column) = (path.display(), self.describe(column));
            progress::note_once(format!(
                "{path}: reading {column} as the labels; --label-column says otherwise"
            ));
        }
        Ok(())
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
