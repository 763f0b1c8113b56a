//! Features as bytes, laid out for fixed-point products with weights and with errors.

use std::ops::Range;

use ndarray::{Array2, ArrayView2, Axis, s};
use rayon::prelude::*;

use crate::math::fixed::{Bytes, COLUMNS, Left, ROWS, Right, add_product};
use crate::math::{flat, flat_mut, split};

/// The images in a strip, and the features in one of its blocks.
pub const STRIP: usize = 128;
const BLOCK: usize = 256;

/// The products take each byte less this.
pub const ZERO: f32 = 128.0;

/// The features of some images.
pub struct Strip {
    /// Their numbers. An image's changed copies have its number too.
    pub images: Range<usize>,
    /// One row an image.
    blocks: Vec<Right<Bytes>>,
}

/// A matrix with one row a class and one column a feature, block by block and padded.
pub struct Blocks(Vec<Array2<f32>>);

/// [`Blocks`] as left factors.
pub struct Weights {
    blocks: Vec<[Left<Bytes>; 2]>,
    classes: usize,
}

impl Strip {
    /// Lays out the images from `first` on, on all threads.
    pub fn all(bytes: ArrayView2<u8>, first: usize) -> Vec<Self> {
        let strip = |rows: Range<usize>| {
            let block = |columns| Right::from_bytes(bytes.slice(s![rows.clone(), columns]));
            let blocks = split(bytes.ncols(), BLOCK).into_iter().map(block).collect();
            Self { images: first + rows.start..first + rows.end, blocks }
        };
        split(bytes.nrows(), STRIP).into_par_iter().map(strip).collect()
    }

    /// One row an image and one column a class.
    pub fn times(&self, weights: &Weights) -> Array2<f32> {
        let (images, mut turned) = (self.images.len(), Right::default());
        let mut sums = Array2::zeros((
            weights.classes.next_multiple_of(ROWS),
            images.next_multiple_of(COLUMNS),
        ));
        for (index, [coarse, fine]) in weights.blocks.iter().enumerate() {
            turned.transpose(&self.blocks[index]);
            let next = self.blocks.get(index + 1).map_or(&[][..], Right::memory);
            let ahead = next.split_at(next.len() / 2);
            add_product(flat_mut(&mut sums), coarse, &turned, ahead.0);
            add_product(flat_mut(&mut sums), fine, &turned, ahead.1);
        }
        sums.slice(s![..weights.classes, ..images]).t().as_standard_layout().into_owned()
    }

    /// Adds the features of each image, times its row of `errors`, to `sums`.
    pub fn add_times(&self, errors: &Array2<f32>, sums: &mut Blocks) {
        let errors = padded(errors.t());
        let limbs = Left::limbs(flat(&errors), errors.ncols());
        for (block, sums) in self.blocks.iter().zip(&mut sums.0) {
            limbs.iter().for_each(|limb| add_product(flat_mut(sums), limb, block, &[]));
        }
    }
}

impl Weights {
    /// From one row a class.
    pub fn new(weights: &Array2<f32>) -> Self {
        let blocks = weights.axis_chunks_iter(Axis(1), BLOCK).map(padded);
        let blocks = blocks.map(|block| Left::limbs(flat(&block), block.ncols()));
        Self { blocks: blocks.collect(), classes: weights.nrows() }
    }
}

impl Blocks {
    pub fn zeros((classes, features): (usize, usize)) -> Self {
        let block = |columns: Range<usize>| {
            Array2::zeros((classes.next_multiple_of(ROWS), columns.len().next_multiple_of(COLUMNS)))
        };
        Self(split(features, BLOCK).into_iter().map(block).collect())
    }

    /// Adds the blocks to a plain matrix.
    pub fn add_to(&self, matrix: &mut Array2<f32>) {
        for (mut part, block) in matrix.axis_chunks_iter_mut(Axis(1), BLOCK).zip(&self.0) {
            part += &block.slice(s![..part.nrows(), ..part.ncols()]);
        }
    }
}

fn padded(matrix: ArrayView2<f32>) -> Array2<f32> {
    let (rows, columns) = matrix.dim();
    let mut padded =
        Array2::zeros((rows.next_multiple_of(ROWS), columns.next_multiple_of(COLUMNS)));
    padded.slice_mut(s![..rows, ..columns]).assign(&matrix);
    padded
}
