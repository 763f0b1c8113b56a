//! Finding a table's column of labels by what it holds, where no name gives it away.

use std::collections::HashMap;
use std::path::Path;

use super::{DELIMITERS, Sheet, numbers};
use crate::{Error, Result};

/// The most different cells that are told apart in a column.
const MOST_KINDS: usize = 10_001;

/// The rows of images in a table.
pub struct Rows<'a> {
    pub path: &'a Path,
    /// The line of the first.
    pub start: u64,
}

impl Rows<'_> {
    /// The labels among columns that are known to hold no values.
    pub fn labels_among(&self, columns: &[usize]) -> Result<Option<usize>> {
        let mut tallies = self.tally(columns)?;
        tallies.retain(|tally| !tally.has_fractions() && !tally.names_each_row());
        match &tallies[..] {
            [] => Ok(None),
            [tally] => Ok(Some(tally.column)),
            _ => Err(Error::data(
                self.path,
                "several columns may hold the labels; name one with --label-column",
            )),
        }
    }

    /// The first or the last of the columns of numbers, if it holds labels. With `is_one_over`, the
    /// others are as many as an image has.
    pub fn labels_at_an_edge(&self, columns: &[usize], is_one_over: bool) -> Result<Option<usize>> {
        let &[left, _, .., right] = columns else { return Ok(None) };
        let tallies = self.tally(&[left, right, columns[1], columns[columns.len() - 2]])?;
        let (edges, inner) = tallies.split_at(2);
        let stands_out = is_one_over || inner.iter().all(Tally::has_fractions);
        let likely =
            Vec::from_iter(edges.iter().filter(|edge| stands_out && edge.is_like_labels()));
        match likely[..] {
            [edge] => Ok(Some(edge.column)),
            [] if !is_one_over || edges.iter().all(Tally::has_fractions) => Ok(None),
            _ => {
                let advice = "say which with --label-column first, last or none";
                let problem =
                    format!("one of the {} columns may hold labels; {advice}", columns.len());
                Err(Error::data(self.path, problem))
            }
        }
    }

    fn tally(&self, columns: &[usize]) -> Result<Vec<Tally>> {
        let mut tallies =
            Vec::from_iter(columns.iter().map(|&column| Tally { column, counts: HashMap::new() }));
        for row in Sheet::open(self.path, DELIMITERS)?.rows() {
            let row = row?;
            for Tally { column, counts } in tallies.iter_mut().filter(|_| row.line >= self.start) {
                if counts.len() < MOST_KINDS {
                    *counts.entry(row.text(*column).into_owned()).or_default() += 1;
                }
            }
        }
        Ok(tallies)
    }
}

/// How often a column holds each text.
struct Tally {
    column: usize,
    counts: HashMap<String, usize>,
}

impl Tally {
    fn numbers(&self) -> impl Iterator<Item = f64> {
        self.counts
            .keys()
            .filter_map(|text| numbers::parse(text))
            .filter(|number| number.is_finite())
    }

    fn has_fractions(&self) -> bool {
        self.numbers().any(|number| number.fract() != 0.0)
    }

    fn names_each_row(&self) -> bool {
        self.counts.len() > 10 && self.counts.values().all(|&count| count == 1)
    }

    /// Small whole numbers, of which none is nearly always there as the value of a corner pixel is.
    fn is_like_labels(&self) -> bool {
        let rows: usize = self.counts.values().sum();
        self.numbers().all(|number| number.fract() == 0.0 && (-1.0..=100.0).contains(&number))
            && self.counts.values().all(|count| 100 * count <= 99 * rows)
            && !self.names_each_row()
    }
}
