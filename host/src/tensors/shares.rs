//! Matrices of which each rank holds only some rows. Those of all ranks, in their order, make the whole.

use std::ops::Range;

use ndarray::{Array2, ArrayView2, s};

use super::Tensors;
use crate::ranks::Ranks;
use crate::{Error, Result};

/// Where this rank's rows lie in a matrix.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Share {
    pub first: usize,
    /// The rows of all ranks.
    pub total: usize,
}

impl Share {
    /// The ranks that it takes to have all of an array.
    pub fn holders(share: Option<Self>, ranks: Ranks) -> Ranks {
        share.map_or(Ranks::ALONE, |_| ranks)
    }
}

impl Tensors {
    /// Adds this rank's rows of a matrix. The other ranks must add theirs.
    pub(crate) fn set_share(&mut self, name: &str, rows: Array2<f32>, share: Share, ranks: Ranks) {
        self.set(name, rows);
        if !ranks.is_alone() {
            self.1.insert(name.to_owned(), share);
        }
    }

    /// `None` if every rank has all of the array.
    pub(crate) fn share(&self, name: &str) -> Option<Share> {
        self.1.get(name).copied()
    }

    /// The rows that this rank has of a matrix of this shape, and the number of the first.
    pub(crate) fn own_rows(
        &self,
        name: &str,
        (rows, columns): (usize, usize),
    ) -> Result<(usize, ArrayView2<'_, f32>)> {
        match self.share(name) {
            None => Ok((0, self.get(name, (rows, columns))?)),
            Some(Share { first, total }) if total == rows => {
                Ok((first, self.get(name, (self.rows(name), columns))?))
            }
            Some(Share { total, .. }) => {
                Err(Error::Model(format!("`{name}` has {total} rows, expected {rows}")))
            }
        }
    }

    /// A copy of the rows and columns that this rank wants, from whichever ranks have them.
    pub(crate) fn block(
        &self,
        name: &str,
        shape: (usize, usize),
        (rows, columns): (Range<usize>, Range<usize>),
        ranks: Ranks,
    ) -> Result<Array2<f32>> {
        let (first, own) = self.own_rows(name, shape)?;
        let ranks = Share::holders(self.share(name), ranks);
        let wanted = ranks.gather(&[[rows.start, rows.end, columns.start, columns.end]]);
        let piece = |rank: usize| {
            let [top, bottom, left, right] = wanted[rank];
            let [top, bottom] = [top, bottom].map(|row| row.saturating_sub(first).min(own.nrows()));
            own.slice(s![top..bottom, left..right]).to_owned().into_raw_vec_and_offset().0
        };
        let mut pieces = ranks.exchange(&Vec::from_iter(ranks.others().map(piece)));
        pieces.insert(ranks.index(), piece(ranks.index()));
        let mut values = Vec::with_capacity(rows.len() * columns.len());
        pieces.into_iter().for_each(|piece| values.extend(piece));
        Ok(Array2::from_shape_vec((rows.len(), columns.len()), values).expect("all shares"))
    }

    /// Removes a matrix, and gives the rows of it that this rank wants.
    pub(crate) fn take_rows(
        &mut self,
        name: &str,
        shape: (usize, usize),
        rows: Range<usize>,
        ranks: Ranks,
    ) -> Result<Array2<f32>> {
        let (first, own) = self.own_rows(name, shape)?;
        let own = own.dim();
        let moved = match ranks.all(rows == (first..first + own.0)) {
            true => None,
            false => Some(self.block(name, shape, (rows, 0..shape.1), ranks)?),
        };
        let own = self.take(name, own)?;
        Ok(moved.unwrap_or(own))
    }

    /// Gives every rank all rows of all matrices.
    pub(crate) fn join(&mut self, ranks: Ranks) -> Result<()> {
        while let Some((name, share)) = self.1.first_key_value() {
            let (name, shape) = (name.clone(), (share.total, self.0[name].shape()[1]));
            let whole = self.take_rows(&name, shape, 0..shape.0, ranks)?;
            self.set(&name, whole);
        }
        Ok(())
    }
}
