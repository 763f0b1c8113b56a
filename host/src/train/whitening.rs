//! The linear map that an RBM's inputs go through, and its folding into the weights.

use ndarray::{Array1, Array2, ArrayView2, Axis, arr0, s};
use rayon::prelude::*;

use crate::Result;
use crate::math::linalg::{eigen, par_product, product};
use crate::math::{flat, flat_mut, simd, transposed};
use crate::network::Affine;
use crate::tensors::Tensors;

/// The most values that ZCA takes. Its eigenvectors cost the cube of that.
pub const MAX_VALUES: u64 = 16_384;
/// The variance of rounding to a byte. Less than that is not signal.
const LEAST_VARIANCE: f32 = 1.0 / (12.0 * 255.0 * 255.0);

/// The rows of a large matrix that one task works on.
const BAND: usize = 256;

/// `(x - mean) · transform`.
pub struct Whitening {
    pub mean: Array1<f32>,
    transform: Transform,
}

enum Transform {
    Scale(f32),
    /// Symmetric.
    Matrix(Array2<f32>),
}

/// What is done to each principal component.
#[derive(Clone, Copy)]
pub struct Components {
    /// If set, they are whitened, with this share of the mean variance added to each one's.
    pub floor: Option<f32>,
    /// How many of the least significant are deleted.
    pub deleted: usize,
}

impl Components {
    /// Whether the map is a matrix, and not just a scale.
    pub fn are_changed(self) -> bool {
        self.floor.is_some() || self.deleted > 0
    }
}

/// Gives the examples of one part as rows, the same each time.
pub trait Rows<Part>: Fn(&Part) -> Result<Array2<f32>> + Sync {}
impl<Part, F: Fn(&Part) -> Result<Array2<f32>> + Sync> Rows<Part> for F {}

impl Whitening {
    pub fn none(values: usize) -> Self {
        Self { mean: Array1::zeros(values), transform: Transform::Scale(1.0) }
    }

    /// Stores the map that centres each value.
    pub fn store_centring<P: Sync>(
        parts: &[P],
        rows: impl Rows<P>,
        tensors: &mut Tensors,
    ) -> Result<()> {
        tensors.set("input_mean", moments(parts, rows)?.0);
        tensors.set("input_scale", arr0(1.0));
        Ok(())
    }

    /// Stores the map that centres each value, changes the components, and scales all alike to a
    /// mean variance of 1. With a floor that is ZCA (Krizhevsky 2009, appendix A and section 2.4).
    pub fn store<P: Sync>(
        parts: &[P],
        rows: impl Rows<P>,
        components: Components,
        tensors: &mut Tensors,
    ) -> Result<()> {
        let (mean, variance) = moments(parts, &rows)?;
        tensors.set("input_mean", mean.clone());
        let Components { floor, deleted } = components;
        if !components.are_changed() {
            tensors.set("input_scale", arr0(variance.max(LEAST_VARIANCE).sqrt().recip()));
            return Ok(());
        }

        let covariance = covariance(parts, rows, &mean)?;
        let (variances, directions) = eigen(covariance.view());
        let variances = variances.mapv(|variance| variance.max(0.0));
        let mut divisors = match floor {
            Some(floor) => &variances + (floor * variance).max(LEAST_VARIANCE),
            None => Array1::from_elem(mean.len(), variance.max(LEAST_VARIANCE)),
        };
        divisors.slice_mut(s![mean.len() - deleted..]).fill(f32::INFINITY);
        let kept = (&variances / &divisors).mean().unwrap_or(0.0).max(0.01);
        tensors.set("whitening", from_components(&directions, (divisors * kept).sqrt().recip()));
        tensors.set("covariance", covariance);
        tensors.set("spectrum", variances);
        Ok(())
    }

    pub fn load(tensors: &Tensors, values: usize) -> Result<Self> {
        let transform = match tensors.has("whitening") {
            true => Transform::Matrix(tensors.get("whitening", (values, values))?.to_owned()),
            false => Transform::Scale(tensors.get("input_scale", ())?[()]),
        };
        Ok(Self { mean: tensors.get("input_mean", values)?.to_owned(), transform })
    }

    /// Whitens rows that are in row-major order.
    pub fn apply(&self, mut rows: Array2<f32>) -> Array2<f32> {
        let scale = if let Transform::Scale(scale) = self.transform { scale } else { 1.0 };
        for row in flat_mut(&mut rows).chunks_exact_mut(self.mean.len()) {
            simd::update(row, flat(&self.mean), move |value, mean| {
                *value = (*value - mean) * scale
            });
        }
        match &self.transform {
            Transform::Matrix(matrix) => product(rows.view(), matrix.view()),
            Transform::Scale(_) => rows,
        }
    }

    /// The function from whitened rows back to the inputs, less any deleted components.
    pub fn inverse(&self) -> impl Fn(Array2<f32>) -> Array2<f32> + Sync {
        let transform = match &self.transform {
            Transform::Scale(scale) => Transform::Scale(scale.recip()),
            Transform::Matrix(matrix) => {
                let (gains, directions) = eigen(matrix.view());
                let inverse = |gain: f32| if gain > 1e-5 * gains[0] { gain.recip() } else { 0.0 };
                Transform::Matrix(from_components(&directions, gains.mapv(inverse)))
            }
        };
        let inverse = Self { transform, ..Self::none(self.mean.len()) };
        move |rows| inverse.apply(rows) + &self.mean
    }

    /// The map that gives, on raw inputs, what `weights` and `bias` give on whitened ones.
    pub fn fold(self, mut weights: Array2<f32>, bias: Array1<f32>) -> Affine {
        match self.transform {
            Transform::Scale(scale) => weights *= scale,
            Transform::Matrix(matrix) => {
                let parts = weights.axis_chunks_iter_mut(Axis(0), BAND).into_par_iter();
                parts.for_each(|mut rows| {
                    let folded = product(rows.view(), matrix.t());
                    rows.assign(&folded);
                });
            }
        }
        Affine { weights, centre: self.mean, bias }
    }
}

/// The symmetric matrix with these eigenvectors, as rows, and these eigenvalues.
fn from_components(directions: &Array2<f32>, gains: Array1<f32>) -> Array2<f32> {
    par_product(directions.t(), (directions * &gains.insert_axis(Axis(1))).view())
}

/// Each value's mean, and the mean of their variances.
pub fn moments<P: Sync>(parts: &[P], rows: impl Rows<P>) -> Result<(Array1<f32>, f32)> {
    let of_part = |part| {
        let rows = rows(part)?;
        let mean = rows.mean_axis(Axis(0)).expect("at least one example");
        let squares = rows.outer_iter().map(|row| {
            f64::from(simd::sum_pairs(flat(&row), flat(&mean), |a, b| (a - b) * (a - b)))
        });
        Ok((rows.nrows() as f64, squares.sum::<f64>(), mean.mapv(f64::from)))
    };
    let parts = parts.par_iter().map(of_part).collect::<Result<Vec<_>>>()?;
    let count: f64 = parts.iter().map(|part| part.0).sum();
    let mut mean = Array1::zeros(parts[0].2.len());
    parts.iter().for_each(|(rows, _, own)| mean.scaled_add(rows / count, own));
    let squares =
        parts.iter().map(|(rows, squares, own)| squares + rows * (own - &mean).pow2().sum());
    Ok((mean.mapv(|mean| mean as f32), (squares.sum::<f64>() / count / mean.len() as f64) as f32))
}

/// Summed one part at a time. Each band of rows stops at the diagonal, and the rest is mirrored.
fn covariance<P>(parts: &[P], rows: impl Rows<P>, mean: &Array1<f32>) -> Result<Array2<f32>> {
    let (mut sums, mut count) = (Array2::<f32>::zeros((mean.len(), mean.len())), 0);
    for part in parts {
        crate::workers::check();
        let columns = transposed(&(rows(part)? - mean));
        count += columns.ncols();
        let bands = sums.axis_chunks_iter_mut(Axis(0), BAND).into_par_iter().enumerate();
        bands.with_max_len(1).for_each(|(index, mut band)| {
            let end = index * BAND + band.nrows();
            let [own, earlier]: [ArrayView2<f32>; 2] =
                [index * BAND, 0].map(|start| columns.slice(s![start..end, ..]));
            band.slice_mut(s![.., ..end]).scaled_add(1.0, &product(own, earlier.t()));
        });
    }
    Ok(Array2::from_shape_fn(sums.dim(), |(i, j)| sums[[i.max(j), i.min(j)]] / count as f32))
}
