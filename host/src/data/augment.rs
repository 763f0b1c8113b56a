//! Mirrored and shifted copies of images.

use ndarray::Array2;
use rand::RngExt;
use rayon::prelude::*;
use retinula_kernel::Shape;

use super::Images;
use crate::math::random::Key;
use crate::math::{flat, flat_mut};
use crate::{Error, Result};

/// The changes that leave an image's meaning as it is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Augmentation {
    /// Swapping left and right.
    pub flip: bool,
    /// Moving by up to this many pixels each way. The edge is repeated.
    pub shift: u32,
}

/// One such change.
#[derive(Clone, Copy)]
struct Move {
    flip: bool,
    down: isize,
    right: isize,
}

impl Augmentation {
    /// Fails unless images of this shape can be changed so.
    pub(crate) fn check(self, shape: Shape) -> Result<()> {
        // A signal moves only along its length.
        let sides = [shape.height, shape.width].into_iter().filter(|&side| side > 1);
        if self.shift >= sides.min().unwrap_or(1) {
            let shift = self.shift;
            return Err(Error::Setting(format!(
                "a shift of {shift} is too far for inputs of {shape}; it goes both ways, unless the \
                 inputs are one row with a channel for each signal"
            )));
        }
        if self.flip && shape.width == 1 {
            return Err(Error::Setting(format!(
                "inputs of {shape} have no left and right to flip"
            )));
        }
        Ok(())
    }

    /// These images, each changed at random, unless no change is allowed.
    pub(crate) fn moved(self, images: &Images, chosen: &[usize], key: Key) -> Option<Images> {
        if self == Self::default() {
            return None;
        }
        let (mut moved, mut stream) = (images.select(chosen), key.stream());
        let reach = i64::from(self.shift);
        for (mut to, &image) in moved.bytes.outer_iter_mut().zip(chosen) {
            let [down, right] = [(); 2].map(|()| stream.random_range(-reach..=reach) as isize);
            let change = Move { flip: self.flip && stream.random(), down, right };
            change.apply(flat(&images.bytes.row(image)), images.shape, flat_mut(&mut to));
        }
        Some(moved)
    }

    /// These images as rows of floats, each changed at random.
    pub(crate) fn floats(self, images: &Images, chosen: &[usize], key: Key) -> Array2<f32> {
        match self.moved(images, chosen, key) {
            Some(moved) => moved.floats(&Vec::from_iter(0..chosen.len())),
            None => images.floats(chosen),
        }
    }

    /// The images under each of a few fixed changes: mirrored, and shifted as far as allowed along
    /// each axis. With both, every other shifted copy is mirrored.
    pub(crate) fn copies(self, images: &Images) -> impl ExactSizeIterator<Item = Images> {
        let (Shape { height, width, .. }, reach) = (images.shape, self.shift as isize);
        let mut moves = Vec::from_iter(self.flip.then_some(Move { flip: true, down: 0, right: 0 }));
        for (down, right, side) in [(reach, 0, height), (0, reach, width)] {
            if reach > 0 && side > 1 {
                moves.push(Move { flip: false, down, right });
                moves.push(Move { flip: self.flip, down: -down, right: -right });
            }
        }
        moves.into_iter().map(|change| {
            let (mut copy, values) = (images.clone(), images.shape.values());
            let pairs = flat(&images.bytes)
                .par_chunks(values)
                .zip(flat_mut(&mut copy.bytes).par_chunks_mut(values));
            pairs.for_each(|(from, to)| change.apply(from, images.shape, to));
            copy
        })
    }
}

impl Move {
    fn apply(self, from: &[u8], shape: Shape, to: &mut [u8]) {
        let source = |place: usize, by: isize, side: u32| {
            place.saturating_add_signed(-by).min(side as usize - 1)
        };
        let channels = shape.channels as usize;
        let columns = (0..shape.width as usize).flat_map(|x| {
            let x = source(x, self.right, shape.width);
            let start = channels * if self.flip { shape.width as usize - 1 - x } else { x };
            start..start + channels
        });
        let columns = Vec::from_iter(columns);
        for (y, row) in to.chunks_exact_mut(shape.row_values()).enumerate() {
            let from = &from[shape.offset(source(y, self.down, shape.height), 0)..];
            row.iter_mut().zip(&columns).for_each(|(byte, &column)| *byte = from[column]);
        }
    }
}
