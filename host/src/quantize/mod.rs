//! Turning a float stage into one of the kernel's records.

mod matrix;
mod rbm;

use ndarray::{Array1, ArrayView1, Axis};
use retinula_kernel::format::{
    AnomalyRecord, AverageRecord, CONTRAST_LENGTH, CollectRecord, ConvRecord, DenseRecord,
    FactorRecord, LinearRecord, NormalizeRecord, Rescale, SignedRecord,
};
use zerocopy::IntoBytes;

pub use self::matrix::pack;
use self::matrix::{Inputs, Levels, Matrix, activation, rescale, sum_step};
pub(crate) use self::rbm::rbm;
use crate::math::{flat, simd};
use crate::network::{Affine, Coding, Conv, Dense, Detector, Normalize, Stage};
pub use crate::rtn::Record;
use crate::{Error, Result};

/// How far past its calibrated range a factor's weight can go.
const WEIGHT_HEADROOM: f64 = 1.5;
/// The units that such a weight's reach has for each pass, where 16 bits allow it.
const UNITS_A_PASS: u32 = 400;

/// How finely a stage's weights are rounded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Bits {
    /// To 255 levels.
    #[default]
    #[value(name = "8")]
    Eight,
    /// To 15 levels, which take half the flash. Factor coding and anomaly heads stay at 8 bits.
    #[value(name = "4")]
    Four,
}

/// Quantizes a stage, or fails if the kernel has no twin of it.
pub fn quantize(stage: &Stage, bits: Bits) -> Result<Record> {
    Ok(match stage {
        Stage::Dense(stage) if stage.windows.is_some() => rbm(stage, None, bits),
        Stage::Dense(stage) => dense(stage, bits),
        Stage::Conv(stage) => {
            stage.coding.map_or_else(|| conv(stage, bits), |coding| factor(stage, coding))
        }
        Stage::Average(stage) => {
            let record = AverageRecord { window: stage.window };
            Record::new(AverageRecord::KIND, record.as_bytes().to_vec())
        }
        Stage::Normalize(Normalize(patches)) => {
            let gain = f64::from(Normalize::LEVELS) * patches.normalized_step() * 65536.0;
            let floor = patches.contrast.unwrap_or_default().floor;
            let record =
                NormalizeRecord { window: patches.window, floor, gain: gain.round() as u32 };
            Record::new(NormalizeRecord::KIND, record.as_bytes().to_vec())
        }
        Stage::Signed(_) => Record::new(SignedRecord::KIND, Vec::new()),
        Stage::Collect(stage) => {
            let (total, grids) = (stage.total.unwrap_or(0), stage.grids.len() as u32);
            let record = CollectRecord { is_mean: stage.is_mean.into(), total, grids };
            Record::new(CollectRecord::KIND, [record.as_bytes(), stage.grids.as_bytes()].concat())
        }
        Stage::Linear(stage) => linear(stage, bits),
        Stage::Anomaly(stage) => anomaly(stage),
        Stage::Svm(_) => {
            let advice = "the SVM head runs only on the host; `retinula fit --head linear` gives a head for the chip";
            return Err(Error::Setting(advice.into()));
        }
    })
}

fn dense(Dense { affine, curve, .. }: &Dense, bits: Bits) -> Record {
    let (levels, table) = activation(*curve);
    let record = DenseRecord { units: affine.bias.len() as u32, table_bytes: table.len() as u32 };
    let matrix = Matrix::new(affine, Inputs::BYTES, &vec![levels; affine.bias.len()], bits);
    Record::new(DenseRecord::KIND, matrix.body(record.as_bytes(), &table))
}

fn conv(conv: &Conv, bits: Bits) -> Record {
    let (levels, table) = activation(conv.curve);
    let (patches, contrast) = (conv.patches, conv.patches.contrast.unwrap_or_default());
    let record = ConvRecord {
        filters: conv.affine.bias.len() as u32,
        signs: conv.signs() as u32,
        window: patches.window,
        pooling: conv.pooling,
        contrast_floor: contrast.floor,
        brightness: contrast.brightness,
        table_bytes: table.len() as u32,
    };
    let normalized =
        Inputs { step: patches.normalized_step(), largest: 2.1 * f64::from(CONTRAST_LENGTH) };
    let inputs = if patches.contrast.is_some() { normalized } else { Inputs::BYTES };
    let ranged = |&range: &f32| Levels { step: levels.step * f64::from(range), ..levels };
    let matrix = Matrix::new(
        &conv.affine,
        inputs,
        &conv.ranges.iter().map(ranged).collect::<Vec<_>>(),
        bits,
    );
    Record::new(ConvRecord::KIND, matrix.body(record.as_bytes(), &table))
}

fn factor(conv: &Conv, Coding { passes, step }: Coding) -> Record {
    let (levels, table) = activation(conv.curve);
    let Affine { weights, centre, bias } = &conv.affine;
    let (filters, input) = (bias.len(), conv.patches.input);
    // A low limit lets the tiles take all filters at once, but each pass must still move by many units.
    let threshold = -f64::from(bias[0]);
    let reach = (WEIGHT_HEADROOM * f64::from(simd::largest(&conv.ranges))).max(threshold);
    let run = (FactorRecord::MAX_LIMIT / (UNITS_A_PASS * passes)).clamp(1, 128);
    let limit = f64::from(FactorRecord::MAX_LIMIT / run.min(filters.div_ceil(2) as u32));
    // The unit divides the threshold if it can.
    let finest = reach / limit;
    let unit = if threshold >= finest { threshold / (threshold / finest).floor() } else { finest };

    let plain =
        Affine { weights: weights.clone(), centre: centre * 0.0, bias: Array1::zeros(filters) };
    let mut analysis = Matrix::new(
        &plain,
        Inputs::BYTES,
        &vec![Levels { step: unit, zero: 0.0 }; filters],
        Bits::Eight,
    );
    analysis.rescales.resize(filters.next_multiple_of(2), Rescale { bias: 0, multiplier: 0 });
    let tap = f64::from(simd::largest(flat(weights))) / 127.0;
    let round = |column: ArrayView1<f32>| {
        column.iter().map(|&value| (f64::from(value) / tap).round() as i8).collect()
    };
    let synthesis = pack(&weights.columns().into_iter().map(round).collect::<Vec<_>>());
    let peak_unit = unit / f64::from(1 << FactorRecord::PEAK_SHIFT);
    let outputs = conv.ranges.iter().map(|&range| {
        rescale(
            0.0,
            limit * unit / peak_unit,
            peak_unit / (levels.step * f64::from(range)),
            levels.zero,
        )
    });
    let mut zeros = Vec::from_iter(
        centre.iter().take(input.channels as usize).map(|zero| (255.0 * zero).round() as u8),
    );
    zeros.resize(zeros.len().next_multiple_of(4), 0);

    let record = FactorRecord {
        filters: filters as u32,
        signs: conv.signs() as u32,
        window: conv.patches.window,
        pooling: conv.pooling,
        passes,
        threshold: (threshold / unit).round() as u32,
        limit: limit as u32,
        reconstruction: rescale(0.0, 0.0, 255.0 * f64::from(step) * tap * unit, 0.0),
        table_bytes: table.len() as u32,
    };
    let outputs: Vec<Rescale> = outputs.collect();
    let start = [record.as_bytes(), &zeros, analysis.rescales.as_bytes(), outputs.as_bytes()];
    let end = [&table, analysis.quads.as_bytes(), synthesis.as_bytes()];
    Record::new(FactorRecord::KIND, [start.concat(), end.concat()].concat())
}

fn linear(affine: &Affine, bits: Bits) -> Record {
    // At twice the coarsest row's step no score can overflow.
    let rows = affine.weights.rows().into_iter().zip(&affine.bias);
    let coarsest =
        rows.map(|(row, &bias)| sum_step(row, bias.into(), Inputs::BYTES)).fold(1e-12, f64::max);
    let logit_step = (2.0 * coarsest) as f32;
    let record = LinearRecord { classes: affine.bias.len() as u32, logit_step };
    let levels = Levels { step: logit_step.into(), zero: 0.0 };
    let matrix = Matrix::new(affine, Inputs::BYTES, &vec![levels; affine.bias.len()], bits);
    Record::new(LinearRecord::KIND, matrix.body(record.as_bytes(), &[]))
}

fn anomaly(Detector { prototypes, usual, scale, .. }: &Detector) -> Record {
    let record = AnomalyRecord { prototypes: prototypes.nrows() as u32, scale: *scale };
    let squares = prototypes
        .map_axis(Axis(1), |row| row.iter().map(|&level| u32::from(level).pow(2)).sum::<u32>());
    let weights = prototypes.mapv(|level| level.wrapping_sub(AnomalyRecord::ZERO) as i8);
    let weights = pack(&Vec::from_iter(weights.outer_iter().map(|row| row.to_vec())));
    let parts =
        [record.as_bytes(), usual.as_bytes(), flat(&squares).as_bytes(), weights.as_bytes()];
    Record::new(AnomalyRecord::KIND, parts.concat())
}
