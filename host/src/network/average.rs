use ndarray::{Array2, ArrayView2};
use retinula_kernel::format::MAX_PATCH;
use retinula_kernel::{Shape, Window};

use crate::math::{flat, flat_mut, simd};

/// The mean of each channel over a window that slides until it has covered the map.
#[derive(Clone, Copy)]
pub struct Average {
    input: Shape,
    pub(crate) window: Window,
    pub(crate) output: Shape,
}

impl Average {
    /// Gives `None` if the window is empty or too large, or its stride leaves gaps.
    pub fn new(input: Shape, window: Window) -> Option<Self> {
        let output = window.covering_positions(input)?;
        (window.patch(input).pixels() <= MAX_PATCH).then_some(Self { input, window, output })
    }

    pub(super) fn forward(&self, maps: ArrayView2<f32>) -> Array2<f32> {
        let mut means = Array2::zeros((maps.nrows(), self.output.values()));
        let (width, channels) = (self.output.width as usize, self.input.channels as usize);
        let mut strip = vec![0.0; self.input.row_values()];
        for (map, mut means) in maps.rows().into_iter().zip(means.rows_mut()) {
            for (index, mean) in flat_mut(&mut means).chunks_exact_mut(channels).enumerate() {
                let (rows, columns) = self.window.clipped(self.input, index / width, index % width);
                let share = 1.0 / (rows.len() * columns.len()) as f32;
                if columns.start == 0 {
                    strip.fill(0.0);
                    for y in rows {
                        simd::update(
                            &mut strip,
                            &flat(&map)[self.input.offset(y, 0)..],
                            |sum, value| *sum += value,
                        );
                    }
                }
                for x in columns {
                    mean.iter_mut()
                        .zip(&strip[x * channels..])
                        .for_each(|(mean, sum)| *mean += share * sum);
                }
            }
        }
        means
    }
}
