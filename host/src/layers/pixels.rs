//! `kind = "pixels"`: the input itself as features, whitened or not.

use ndarray::{Array1, Array2, ArrayViewMut1};
use retinula_kernel::{Pooling, Shape, Window};
use serde::{Deserialize, Serialize};

use super::{Kind, require, require_positive};
use crate::data::{Augmentation, Source, pools};
use crate::math::{self, simd};
use crate::model::Layer;
use crate::network::{Affine, Conv, Curve, Dense, Normalize, Patches, Stage};
use crate::train::Session;
use crate::train::whitening::{self, Components, Whitening};
use crate::{Error, Result};

/// The most images from which the mean and the covariance are taken.
const STATISTICS_IMAGES: usize = 50_000;
/// About how many of their values are held as floats at a time, by each thread.
const PART_VALUES: usize = 1 << 20;

/// The keys of a `pixels` layer. `docs/recipes.md` explains each.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[allow(missing_docs)]
pub struct Pixels {
    pub whiten: bool,
    pub whiten_floor: f32,
    pub delete: u32,
}

impl Default for Pixels {
    fn default() -> Self {
        Self { whiten: false, whiten_floor: 0.1, delete: 0 }
    }
}

impl Pixels {
    fn components(&self) -> Components {
        Components {
            floor: self.whiten.then_some(self.whiten_floor),
            deleted: self.delete as usize,
        }
    }
}

impl Kind for Pixels {
    fn complete(&mut self, _input: Shape, _images: usize) {}

    fn check(&self, input: Shape) -> Result<Shape> {
        check_components(self.components(), self.whiten_floor, input)?;
        if self.components().are_changed() {
            return Ok(Shape::new(1, 1, input.values() as u32));
        }
        Error::check_limit("channels", input.channels.into(), whitening::MAX_VALUES)?;
        Ok(input)
    }

    fn steps(&self) -> usize {
        1
    }

    fn has_ranges(&self) -> bool {
        false
    }

    fn train(&self, inputs: &dyn Source, session: &mut Session) -> Result<()> {
        if session.is_new() && self.components().are_changed() {
            store_whitening(inputs, Some(self.components()), Augmentation::default(), session)?;
        }
        Ok(())
    }

    fn stages(&self, layer: &Layer, input: Shape) -> Result<Vec<Stage>> {
        let (values, channels) = (input.values(), input.channels as usize);
        if self.components().are_changed() {
            let weights = Array2::eye(values) * (Normalize::LEVELS / 255.0);
            let mut affine = Whitening::load(&layer.tensors, values)?
                .fold(weights, Array1::from_elem(values, 128.0 / 255.0));
            affine.weights.outer_iter_mut().for_each(|row| round_for_chip(row, channels));
            return Ok(vec![Stage::Dense(Dense::new(input, affine, Curve::Relu))]);
        }
        let zeros = Array1::zeros(channels);
        Ok(vec![Stage::Conv(Conv {
            patches: Patches {
                input,
                window: Window { height: 1, width: 1, stride: 1 },
                contrast: None,
            },
            affine: Affine { weights: Array2::eye(channels), centre: zeros.clone(), bias: zeros },
            coding: None,
            pooling: Pooling { height: 1, width: 1 },
            curve: Curve::Relu,
            ranges: vec![1.0; channels],
            shares_range: true,
            output: input,
        })])
    }
}

/// Puts a whitening filter on the chip's 8-bit grid. Each rounding error passes to the next pixel, or
/// the filter's long, faint tail would be lost, and with it what cancels an image's smooth part.
fn round_for_chip(mut filter: ArrayViewMut1<f32>, channels: usize) {
    let largest = simd::largest(math::flat(&filter)).max(f32::MIN_POSITIVE);
    let (step, mut owed) = (largest / 127.0, vec![0.0; channels]);
    for (index, weight) in filter.indexed_iter_mut().filter(|(_, weight)| weight.abs() < largest) {
        let exact = *weight + owed[index % channels];
        *weight = (exact / step).round().clamp(-127.0, 127.0) * step;
        owed[index % channels] = exact - *weight;
    }
}

/// Checks the keys of whole-image whitening.
pub(super) fn check_components(components: Components, floor: f32, input: Shape) -> Result<()> {
    let values = input.values();
    require_positive("whiten_floor", floor)?;
    require("delete", components.deleted, ..values, &format!("under the input's {values} values"))?;
    if components.are_changed() {
        Error::check_limit("values to whiten", values as u64, whitening::MAX_VALUES)?;
    }
    Ok(())
}

/// Stores the whitening of whole images, as they are augmented, or, without `components`, their centring.
pub(super) fn store_whitening(
    images: &dyn Source,
    components: Option<Components>,
    augmentation: Augmentation,
    session: &mut Session,
) -> Result<()> {
    let sample = pools::sample(images, STATISTICS_IMAGES);
    let parts =
        Vec::from_iter(sample.chunks((PART_VALUES / images.shape().values()).clamp(1, 512)));
    let (key, tensors) = (session.key().named("statistics"), session.tensors());
    let rows = |part: &&[usize]| {
        Ok(augmentation.floats(
            &images.fetch(part)?,
            &Vec::from_iter(0..part.len()),
            key.at(part[0]),
        ))
    };
    match components {
        Some(components) => Whitening::store(&parts, rows, components, tensors),
        None => Whitening::store_centring(&parts, rows, tensors),
    }
}
