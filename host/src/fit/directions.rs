//! The leading principal directions of features.

use ndarray::{Array1, Array2, ArrayView2};
use rand::RngExt;

use crate::math::linalg::{eigen, orthonormalize, par_product, product};
use crate::math::random::Key;

/// The most rows that directions should be found from.
pub const SAMPLE_ROWS: usize = 4096;

pub struct Directions {
    /// One row a direction.
    pub basis: Array2<f32>,
    /// The variance along each, falling.
    pub variances: Array1<f32>,
}

impl Directions {
    /// How many [`Self::new`] finds in rows of this shape.
    pub fn count((rows, columns): (usize, usize), most: usize) -> usize {
        most.min(rows.div_ceil(16)).min(columns)
    }

    /// Up to `most` directions of centred rows, by subspace iteration from a random start.
    pub fn new(rows: ArrayView2<f32>, most: usize, key: Key) -> Self {
        let count = Self::count(rows.dim(), most);
        let mut stream = key.stream();
        let mut basis =
            Array2::from_shape_simple_fn((count, rows.ncols()), || stream.random_range(-1.0..1.0));
        for _ in 0..2 {
            let projected = par_product(rows, basis.t());
            basis = orthonormalize(par_product(projected.t(), rows).view());
        }
        let projected = par_product(rows, basis.t());
        let (variances, rotation) = eigen(par_product(projected.t(), projected.view()).view());
        let variances = variances.mapv(|sum| sum.max(0.0) / rows.nrows() as f32);
        Self { basis: par_product(rotation.view(), basis.view()), variances }
    }

    /// The variance along the first direction.
    pub fn largest(&self) -> f32 {
        self.variances[0]
    }

    /// Scales rows along each direction by `gain` of its variance. The variance outside the known
    /// directions is taken to be that of the last of them.
    pub fn scale(&self, rows: Array2<f32>, gain: impl Fn(f32) -> f32) -> Array2<f32> {
        let elsewhere = gain(self.variances[self.variances.len() - 1]);
        let along = product(rows.view(), self.basis.t())
            * self.variances.mapv(|variance| gain(variance) - elsewhere);
        rows * elsewhere + product(along.view(), self.basis.view())
    }
}
