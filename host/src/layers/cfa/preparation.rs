//! From a layer's input bytes to the values that the model explains.

use ndarray::{Array1, Array2, Axis, arr0};
use rayon::prelude::*;
use retinula_kernel::{Shape, Window};

use super::Cfa;
use crate::data::{Images, Source};
use crate::math::{self, flat, flat_mut, simd};
use crate::network::{Normalize, Patches};
use crate::tensors::Tensors;
use crate::{Error, Result};

/// About how many values the statistics are taken from, though from no fewer than 16 images.
const SAMPLE_VALUES: usize = 1 << 19;
/// The most neighbourhoods from which the typical contrast is taken.
const NEIGHBOURHOODS: usize = 4096;

/// Contrast normalization if any, and then `(x - zero) * scale`.
pub struct Preparation {
    /// The neighbourhood, and what is added to its variance.
    contrast: Option<(Window, f32)>,
    /// Each channel's median. The model has no mean, so the commonest level must be zero.
    pub zeros: Vec<u8>,
    /// Brings the root mean square to 1, for which the priors' scale is meant.
    pub scale: f32,
}

impl Preparation {
    /// Finds the statistics, and stores them.
    pub(super) fn fit(settings: &Cfa, inputs: &dyn Source, tensors: &mut Tensors) -> Result<()> {
        let shape = inputs.shape();
        let count = (SAMPLE_VALUES / shape.values()).max(16);
        let sample = inputs.fetch(&math::spread(inputs.len(), count))?;
        let mut rows = sample.bytes.mapv(Images::float);
        if let Some(window) = settings.contrast_window(shape) {
            let corners = crate::factor::Geometry::new(shape, window).corners;
            let patches = Patches { input: shape, window, contrast: None };
            let count = (16 * SAMPLE_VALUES / patches.depth()).min(NEIGHBOURHOODS);
            // A large odd stride visits all parts of the images.
            let corners = (0..count).map(|i| {
                i * sample.len() / count * shape.values() + corners[i * 7919 % corners.len()]
            });
            let variances = patches
                .gather(flat(&sample.bytes), &Vec::from_iter(corners))
                .var_axis(Axis(1), 0.0);
            let floor = settings.contrast_floor * variances.mean().unwrap_or(0.0);
            tensors.set("contrast_floor", arr0(floor));
            rows = Normalize::new(shape, window, floor).forward(rows.view());
        }

        let channels = shape.channels as usize;
        let pixels = rows.into_shape_with_order((sample.len() * shape.pixels(), channels));
        let pixels = pixels.expect("whole pixels");
        let zeros = pixels.map_axis(Axis(0), |values| {
            let mut values = values.to_vec();
            let middle = values.len() / 2;
            (255.0 * *values.select_nth_unstable_by(middle, f32::total_cmp).1).round()
        });
        let power = (pixels - &zeros / 255.0).pow2().mapv(f64::from).mean().unwrap_or(0.0) as f32;
        // Less than a tenth of a level is rounding.
        tensors.set("input_scale", arr0(power.sqrt().max(0.1 / 255.0).recip()));
        tensors.set("input_zero", zeros);
        Ok(())
    }

    pub(super) fn load(settings: &Cfa, tensors: &Tensors, input: Shape) -> Result<Self> {
        let contrast = match settings.contrast_window(input) {
            Some(window) => Some((window, tensors.get("contrast_floor", ())?[()])),
            None => None,
        };
        let zeros = tensors.get("input_zero", input.channels as usize)?;
        let scale = tensors.get("input_scale", ())?[()];
        if scale <= 0.0 {
            return Err(Error::Model("`input_scale` is not above 0".into()));
        }
        Ok(Self { contrast, zeros: zeros.iter().map(|&zero| zero as u8).collect(), scale })
    }

    /// The first step, on inputs or parts of them.
    pub fn normalize(&self, input: Shape) -> Option<Normalize> {
        self.contrast.map(|(window, floor)| Normalize::new(input, window, floor))
    }

    /// One image a row, on all threads.
    pub fn apply(&self, images: &Images) -> Array2<f32> {
        let zeros = Array1::from_iter(self.zeros.repeat(images.shape.pixels())).mapv(Images::float);
        let mut rows = images.bytes.mapv(Images::float);
        rows.axis_chunks_iter_mut(Axis(0), simd::lanes()).into_par_iter().for_each(|mut rows| {
            if let Some(normalize) = self.normalize(images.shape) {
                let normalized = normalize.forward(rows.view());
                rows.assign(&normalized);
            }
            let scale = self.scale;
            for row in flat_mut(&mut rows).chunks_exact_mut(zeros.len()) {
                simd::update(row, flat(&zeros), move |value, zero| {
                    *value = (*value - zero) * scale
                });
            }
        });
        rows
    }
}
