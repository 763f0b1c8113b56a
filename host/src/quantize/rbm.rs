//! An RBM whose units keep to windows, or that has its visible half.

use ndarray::{Axis, s};
use retinula_kernel::format::{RbmRecord, TABLE_LEN};
use zerocopy::IntoBytes;

use super::matrix::{Inputs, Matrix, SUM_LIMIT, activation, rescale};
use super::{Bits, Record};
use crate::math::simd::softplus;
use crate::network::{Affine, Curve, Dense, VisibleUnits, Windows};

/// The most that a visible unit's sum may be finer than its levels, which leaves its multiplier 14 bits.
const FINENESS: f64 = (1 << 14) as f64;
/// The levels in a Gaussian unit's range from 0 to 1.
const GAUSSIAN_LEVELS: f64 = 4.0 * 255.0;

pub fn rbm(dense: &Dense, visible: Option<&VisibleUnits>, bits: Bits) -> Record {
    let (Affine { weights, centre, bias }, (levels, table)) =
        (&dense.affine, activation(dense.curve));
    let windows =
        dense.windows.clone().unwrap_or_else(|| Windows::whole(dense.input, bias.len() as u32));
    let (mut rescales, mut quads, mut steps) = (Vec::new(), Vec::new(), Vec::new());
    for (group, units) in windows.numbered() {
        let values = windows.values(group);
        let own = Affine {
            weights: weights.slice(s![units.clone(), ..]).select(Axis(1), &values),
            centre: centre.select(Axis(0), &values),
            bias: bias.slice(s![units.clone()]).to_owned(),
        };
        let matrix = Matrix::new(&own, Inputs::BYTES, &vec![levels; units.len()], bits);
        rescales.extend(matrix.rescales);
        quads.extend(matrix.quads);
        steps.extend(matrix.steps);
    }
    let (kind, half) = visible.map_or((0, Vec::new()), |visible| visible_half(visible, &steps));
    let record = RbmRecord {
        groups: windows.groups.len() as u32,
        table_bytes: table.len() as u32,
        visible: kind,
    };
    let parts = [
        record.as_bytes(),
        windows.groups.as_bytes(),
        rescales.as_bytes(),
        &table,
        quads.as_bytes(),
        &half,
    ];
    Record::new(RbmRecord::KIND, parts.concat())
}

/// The units' kind and their bytes. `steps` are those of the hidden units' sums.
fn visible_half(VisibleUnits { bias, variance }: &VisibleUnits, steps: &[f64]) -> (u32, Vec<u8>) {
    let input_levels = f64::from(RbmRecord::LEVELS);
    // The levels that each unit moves by for 1 of the transposed weights times the hidden states.
    let slopes = match variance {
        None => vec![input_levels; bias.len()],
        Some(variance) => {
            variance.iter().map(|&variance| GAUSSIAN_LEVELS * f64::from(variance)).collect()
        }
    };
    let largest_gain = (SUM_LIMIT / (127.0 * steps.len() as f64)).clamp(1.0, 32768.0);
    let coarsest = steps.iter().copied().fold(0.0, f64::max);
    let least_slope = slopes.iter().copied().fold(f64::MAX, f64::min);
    let unit = (256.0 * coarsest / largest_gain).max(1.0 / (FINENESS * least_slope));
    let gains = Vec::from_iter(steps.iter().map(|step| (256.0 * step / unit).round() as u32));

    let (kind, bias_levels, zero, table) = match variance {
        None => {
            (RbmRecord::BINARY, input_levels, RbmRecord::ZERO_LEVEL, activation(Curve::Logistic).1)
        }
        Some(_) => {
            let quarters = (0..TABLE_LEN).map(|level| ((level + 2) / 4).min(255) as u8);
            (RbmRecord::GAUSSIAN, GAUSSIAN_LEVELS, 0, quarters.collect())
        }
    };
    let largest_sum = 127.0 * gains.iter().copied().map(f64::from).sum::<f64>();
    let rescales = bias.iter().zip(slopes).map(|(&bias, slope)| {
        rescale(
            f64::from(bias) * bias_levels / (unit * slope),
            largest_sum,
            unit * slope,
            zero.into(),
        )
    });
    let rests = (0..TABLE_LEN / 2)
        .map(|level| (65536.0 * softplus(-(level as f32) / input_levels as f32)).round() as u16);
    let precision = |&variance: &f32| {
        (2f64.powi(31) / (GAUSSIAN_LEVELS.powi(2) * f64::from(variance))).round() as u32
    };
    let (rests, rescales) = (Vec::from_iter(rests), Vec::from_iter(rescales));
    let precisions = Vec::from_iter(variance.iter().flatten().map(precision));
    (
        kind,
        [gains.as_bytes(), rests.as_bytes(), rescales.as_bytes(), &table, precisions.as_bytes()]
            .concat(),
    )
}
