//! The anomaly head. It is fitted on bytes, with the kernel's own arithmetic.

use ndarray::{Array1, Array2, ArrayView2};
use retinula_kernel::Shape;
use retinula_kernel::anomaly::{Anomaly, MAX_FEATURES, Oddness, Prototypes, Scale};
use retinula_kernel::format::AnomalyRecord;
use zerocopy::little_endian::{I32, U32};

use crate::math::flat;
use crate::tensors::Tensors;
use crate::{Error, Result};

/// Normal prototypes, and what turns the distance from them into a score.
#[derive(Clone)]
pub struct Detector {
    pub(crate) features: Shape,
    /// One row a prototype.
    pub(crate) prototypes: Array2<u8>,
    /// Each cell's mean distance in normal images.
    pub(crate) usual: Vec<U32>,
    pub(crate) scale: Scale,
}

impl Detector {
    /// The names of its two outputs, which are the threshold and the score.
    pub fn classes() -> Vec<String> {
        Anomaly::CLASSES.map(str::to_owned).to_vec()
    }

    pub(crate) fn check(features: Shape) -> Result<()> {
        Error::check_limit(
            "features under an anomaly head",
            features.values() as u64,
            MAX_FEATURES as u64,
        )
    }

    pub(crate) fn load(tensors: &Tensors, features: Shape) -> Result<Self> {
        Self::check(features)?;
        let count = tensors.0.get("prototypes").map_or(0, |all| all.len() / features.values());
        let prototypes = tensors.get("prototypes", (count.max(1), features.values()))?;
        let usual = tensors.get("usual", features.pixels())?;
        let scale = tensors.get("scale", 3)?;
        let [slope, offset, threshold] = [0, 1, 2].map(|index| I32::new(scale[index] as i32));
        Ok(Self {
            features,
            prototypes: Self::rounded(prototypes),
            usual: usual.iter().map(|&usual| U32::new(usual as u32)).collect(),
            scale: Scale { slope, offset, threshold },
        })
    }

    pub(crate) fn tensors(&self) -> Tensors {
        let (mut tensors, Scale { slope, offset, threshold }) = (Tensors::default(), self.scale);
        tensors.set("prototypes", self.prototypes.mapv(f32::from));
        tensors.set("usual", Array1::from_iter(self.usual.iter().map(|usual| usual.get() as f32)));
        tensors.set(
            "scale",
            Array1::from_iter([slope, offset, threshold].map(|value| value.get() as f32)),
        );
        tensors
    }

    /// Prototypes as a chip holds them.
    pub(crate) fn rounded(prototypes: ArrayView2<f32>) -> Array2<u8> {
        prototypes.mapv(|level| ((level + 0.5) as u8).min(2 * AnomalyRecord::ZERO))
    }

    /// Each cell's distance from the nearest of some prototypes.
    pub(crate) fn cells(shape: Shape, prototypes: &Array2<u8>, features: &[u8]) -> Vec<u32> {
        let prototypes = Prototypes { shape, bytes: flat(prototypes), pitch: shape.values() };
        crate::math::simd::vectorize(
            #[inline(always)]
            || prototypes.cells(features).expect("a prototype").collect(),
        )
    }

    pub(super) fn forward(&self, rows: ArrayView2<f32>) -> Array2<f32> {
        let outputs = rows.outer_iter().map(|row| {
            let bytes = Vec::from_iter(row.iter().map(|value| (255.0 * value + 0.5) as u8));
            let cells = Self::cells(self.features, &self.prototypes, &bytes);
            let score =
                self.scale.score(Oddness::new(&mut cells.into_iter(), &self.usual, &mut []));
            [self.scale.threshold.get() as f32, score as f32]
        });
        Array2::from(Vec::from_iter(outputs))
    }
}
