//! What a trained model computes, as a chain of float stages. All but the SVM have a twin in
//! the kernel.
//!
//! Values run from 0 to about 1 between the stages, and the kernel holds 1 as the byte 255.

mod average;
mod calibrate;
mod coding;
mod collect;
mod conv;
mod detector;
mod distances;
mod normalize;
mod patches;
mod peaks;
mod svm;
mod windows;

pub use average::Average;
pub use coding::Coding;
pub use collect::Collect;
pub use conv::Conv;
pub use detector::Detector;
pub(crate) use distances::{Metric, Points};
use ndarray::{Array1, Array2, Axis};
pub use normalize::Normalize;
pub use patches::{Contrast, Patches};
use retinula_kernel::Shape;
pub use svm::Svm;
pub use windows::Windows;

use crate::Result;
use crate::data::Input;
use crate::math::flat_mut;
use crate::math::linalg::product;
use crate::math::simd::{self, logistic};
use crate::tensors::Tensors;

/// A chain of stages.
#[derive(Clone)]
pub struct Network {
    /// The images that the first stage takes.
    pub input: Input,
    /// The stages, each with the kind of the layer or head that it starts, if it starts one.
    pub stages: Vec<(Option<&'static str>, Stage)>,
    /// The names of the head's outputs.
    pub classes: Vec<String>,
}

/// One step of a network.
#[derive(Clone)]
pub enum Stage {
    /// Units that see the whole input, or each a window of it.
    Dense(Dense),
    /// Filters at every position, max-pooled.
    Conv(Conv),
    /// A mean over a sliding window.
    Average(Average),
    /// Local contrast normalization.
    Normalize(Normalize),
    /// Each pair of channels joined in the signed value of the larger, with this output.
    Signed(Shape),
    /// Regions of a map, set aside as features.
    Collect(Collect),
    /// The logits of the classes.
    Linear(Affine),
    /// The logits of the classes, from support vectors.
    Svm(Svm),
    /// The threshold and the score of an anomaly head.
    Anomaly(Detector),
}

/// A map from a whole input to a vector.
#[derive(Clone)]
pub struct Dense {
    /// The input's shape.
    pub input: Shape,
    /// The map.
    pub affine: Affine,
    /// The activation function.
    pub curve: Curve,
    /// If set, the weights outside them are zero, and the chip leaves those out.
    pub windows: Option<Windows>,
    /// Set if the layer is an RBM that a chip can run both ways.
    pub visible: Option<VisibleUnits>,
}

/// An RBM's visible units, on the scale of the layer's input. Their inputs are `bias` plus the
/// transposed weights times the hidden states, and for Gaussian units that product times `variance`.
#[derive(Clone)]
pub struct VisibleUnits {
    /// One value an input.
    pub bias: Array1<f32>,
    /// One value an input, if they are Gaussian.
    pub variance: Option<Array1<f32>>,
}

impl Dense {
    /// Units that all see the whole input.
    pub fn new(input: Shape, affine: Affine, curve: Curve) -> Self {
        Self { input, affine, curve, windows: None, visible: None }
    }
}

/// `weights · (x - centre) + bias`. With the centre at a typical input, rounding the weights adds no
/// constant error.
#[derive(Clone)]
pub struct Affine {
    /// One row an output.
    pub weights: Array2<f32>,
    /// One value an input.
    pub centre: Array1<f32>,
    /// One value an output.
    pub bias: Array1<f32>,
}

/// An activation function.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Curve {
    /// `max(0, z)`
    Relu,
    /// `sqrt(max(0, z))`
    Root,
    /// `1 / (1 + e^-z)`
    Logistic,
}

impl Network {
    /// A network with no stages.
    pub fn new(input: Input) -> Self {
        Self { input, stages: Vec::new(), classes: Vec::new() }
    }

    /// Adds the stages of a layer or head of this kind.
    pub fn push(&mut self, kind: &'static str, stages: Vec<Stage>) {
        let origins = std::iter::once(Some(kind)).chain(std::iter::repeat(None));
        self.stages.extend(origins.zip(stages));
    }

    /// The shape after the last stage.
    pub fn output(&self) -> Shape {
        self.stages.last().map_or(self.input.shape, |(_, stage)| stage.output())
    }

    /// The shape of what the head takes, or of the output if there is no head.
    pub fn feature_shape(&self) -> Shape {
        self.feature_stages().last().map_or(self.input.shape, Stage::output)
    }

    /// As [`Self::forward`], up to the head.
    pub fn features(&self, rows: Array2<f32>) -> Array2<f32> {
        run(self.feature_stages(), rows)
    }

    /// The lowest weights, with one row a unit or filter.
    pub fn first_map(&self) -> Option<&Affine> {
        self.stages.iter().find_map(|(_, stage)| stage.map())
    }

    /// As [`Self::features`], and shows each stage's output to `observe`.
    pub(crate) fn trace(&self, mut rows: Array2<f32>, mut observe: impl FnMut(&Array2<f32>)) {
        let mut collected = Vec::new();
        for stage in self.feature_stages() {
            rows = stage.forward(rows, &mut collected);
            observe(&rows);
        }
    }

    /// The stages up to the head.
    pub fn without_head(&self) -> Self {
        Self {
            stages: self.stages[..self.feature_stages().count()].to_vec(),
            ..Self::new(self.input)
        }
    }

    fn feature_stages(&self) -> impl Iterator<Item = &Stage> {
        let count = self.stages.len() - usize::from(!self.classes.is_empty());
        self.stages[..count].iter().map(|(_, stage)| stage)
    }

    /// Runs all stages on this thread. Each row is an image.
    pub fn forward(&self, rows: Array2<f32>) -> Array2<f32> {
        run(self.stages.iter().map(|(_, stage)| stage), rows)
    }

    /// How many images to pass to [`Self::forward`] at a time: enough to spread the cost of reading
    /// or rounding the weights, and few enough to bound the memory.
    pub fn batch(&self) -> usize {
        let sizes = self.stages.iter().map(|(_, stage)| stage.output().values());
        let widest = sizes.fold(self.input.shape.values(), usize::max);
        let weights = self.feature_stages().filter_map(Stage::map).map(|map| map.weights.len());
        ((8 * weights.fold(1 << 16, usize::max)) / widest).clamp(1, 128)
    }
}

fn run<'a>(stages: impl Iterator<Item = &'a Stage>, rows: Array2<f32>) -> Array2<f32> {
    let mut collected = Vec::new();
    stages.fold(rows, |rows, stage| stage.forward(rows, &mut collected))
}

impl Stage {
    /// The shape of what the next stage takes.
    pub fn output(&self) -> Shape {
        match self {
            Self::Dense(Dense { affine, .. }) | Self::Linear(affine) => {
                Shape::new(1, 1, affine.bias.len() as u32)
            }
            Self::Conv(conv) => conv.output,
            Self::Average(average) => average.output,
            Self::Normalize(normalize) => normalize.0.input,
            Self::Signed(output) => *output,
            Self::Collect(collect) => {
                collect.total.map_or(collect.input, |total| Shape::new(1, 1, total))
            }
            Self::Svm(svm) => Shape::new(1, 1, svm.classes() as u32),
            Self::Anomaly(_) => Shape::new(1, 1, 2),
        }
    }

    /// Its weights, if it has any.
    pub(crate) fn map(&self) -> Option<&Affine> {
        match self {
            Self::Dense(Dense { affine, .. })
            | Self::Conv(Conv { affine, .. })
            | Self::Linear(affine) => Some(affine),
            _ => None,
        }
    }

    pub(crate) fn map_mut(&mut self) -> Option<&mut Affine> {
        match self {
            Self::Dense(Dense { affine, .. })
            | Self::Conv(Conv { affine, .. })
            | Self::Linear(affine) => Some(affine),
            _ => None,
        }
    }

    /// Its weights, if they can have 4 bits.
    pub(crate) fn coarse_map(&self) -> Option<&Affine> {
        self.map().filter(|_| !matches!(self, Self::Conv(Conv { coding: Some(_), .. })))
    }

    /// Whether its input goes through weights first, and nowhere else.
    pub(crate) fn is_linear(&self) -> bool {
        match self {
            Self::Conv(conv) => conv.patches.contrast.is_none() && conv.coding.is_none(),
            _ => self.map().is_some(),
        }
    }

    /// Those weights, which can make up for a change to that input.
    pub(crate) fn linear_map(&mut self) -> Option<&mut Affine> {
        self.is_linear().then(|| self.map_mut())?
    }

    /// Each row is an image. `collected` has the features that earlier stages have set aside.
    fn forward(&self, rows: Array2<f32>, collected: &mut Vec<Array2<f32>>) -> Array2<f32> {
        match self {
            Self::Dense(dense) => {
                let mut units = dense.affine.apply(rows);
                let gains = vec![1.0; units.ncols()];
                flat_mut(&mut units)
                    .chunks_exact_mut(gains.len())
                    .for_each(|row| dense.curve.apply(row, &gains));
                units
            }
            Self::Conv(conv) => conv.forward(rows.view()),
            Self::Average(average) => average.forward(rows.view()),
            Self::Normalize(normalize) => normalize.forward(rows.view()),
            Self::Signed(output) => {
                Array2::from_shape_fn((rows.nrows(), output.values()), |(row, i)| {
                    let [high, low] = [rows[[row, 2 * i]], rows[[row, 2 * i + 1]]];
                    128.0 / 255.0 + if high >= low { high } else { -low } / 2.0
                })
            }
            Self::Collect(collect) => {
                collected.push(collect.regions(rows.view()));
                if collect.total.is_none() {
                    return rows;
                }
                let parts: Vec<_> = collected.iter().map(|part| part.view()).collect();
                let joined = ndarray::concatenate(Axis(1), &parts).expect("a row an image");
                joined.as_standard_layout().into_owned()
            }
            Self::Linear(affine) => affine.apply(rows),
            Self::Svm(svm) => svm.forward(rows.view()),
            Self::Anomaly(detector) => detector.forward(rows.view()),
        }
    }
}

impl Affine {
    /// Reads the tensors whose names start with `prefix`.
    pub(crate) fn load(
        tensors: &Tensors,
        prefix: &str,
        (outputs, inputs): (usize, usize),
    ) -> Result<Self> {
        Ok(Self {
            weights: tensors.get(&format!("{prefix}weights"), (outputs, inputs))?.to_owned(),
            centre: tensors.get(&format!("{prefix}centre"), inputs)?.to_owned(),
            bias: tensors.get(&format!("{prefix}bias"), outputs)?.to_owned(),
        })
    }

    pub(crate) fn store(self, tensors: &mut Tensors, prefix: &str) {
        tensors.set(&format!("{prefix}weights"), self.weights);
        tensors.set(&format!("{prefix}centre"), self.centre);
        tensors.set(&format!("{prefix}bias"), self.bias);
    }

    pub(crate) fn apply(&self, rows: Array2<f32>) -> Array2<f32> {
        product((rows - &self.centre).view(), self.weights.t()) + &self.bias
    }

    /// Makes up for each input channel having been divided by its factor.
    fn undo_division(&mut self, factors: &[f32]) {
        let factors = Array1::from_iter(factors.iter().copied().cycle().take(self.centre.len()));
        self.weights *= &factors;
        self.centre /= &factors;
    }
}

impl Curve {
    /// Replaces each value with the function's value at its product with its gain.
    fn apply(self, values: &mut [f32], gains: &[f32]) {
        // With the choice outside the loops, they vectorize.
        match self {
            Self::Relu => simd::update(values, gains, |z, gain| *z = Self::Relu.at(*z * gain)),
            Self::Root => simd::update(values, gains, |z, gain| *z = Self::Root.at(*z * gain)),
            Self::Logistic => {
                simd::update(values, gains, |z, gain| *z = Self::Logistic.at(*z * gain))
            }
        }
    }

    /// The function's value.
    #[inline(always)]
    pub fn at(self, z: f32) -> f32 {
        match self {
            Self::Relu => z.max(0.0),
            Self::Root => z.max(0.0).sqrt(),
            Self::Logistic => logistic(z),
        }
    }
}
