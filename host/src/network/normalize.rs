use ndarray::{Array2, ArrayView2};
use retinula_kernel::{Shape, Window};

use super::Patches;
use crate::math::{flat, flat_mut};

/// Local contrast normalization: each value less the mean of the window around it, over its deviation.
#[derive(Clone, Copy)]
pub struct Normalize(pub(crate) Patches);

impl Normalize {
    /// The levels of a byte that one deviation spans. Four fit on each side of the zero at 128.
    pub(crate) const LEVELS: f32 = 32.0;

    /// `floor` is added to each variance. The window must fit the map.
    pub(crate) fn new(input: Shape, window: Window, floor: f32) -> Self {
        Self(Patches { input, window, contrast: None }.normalized(floor, 0.0))
    }

    pub(crate) fn forward(&self, maps: ArrayView2<f32>) -> Array2<f32> {
        let Patches { input, window, .. } = self.0;
        let start = |place: usize, size: u32, side: u32| {
            place.saturating_sub(size as usize / 2).min((side - size) as usize)
        };
        let pixels = ndarray::indices((input.height as usize, input.width as usize)).into_iter();
        let corners = pixels.map(|(y, x)| {
            input.offset(start(y, window.height, input.height), start(x, window.width, input.width))
        });
        let corners: Vec<usize> = corners.collect();

        let mut maps = maps.to_owned();
        for mut map in maps.rows_mut() {
            let normalizations = self.0.normalizations(flat(&map), &corners);
            let pixels = flat_mut(&mut map).chunks_exact_mut(input.channels as usize);
            for (pixel, local) in pixels.zip(normalizations) {
                for value in pixel {
                    let level = 128.0 + Self::LEVELS * (*value - local.mean) * local.gain;
                    *value = (level / 255.0).clamp(0.0, 1.0);
                }
            }
        }
        maps
    }
}
