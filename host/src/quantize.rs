//! Turning a float stage into one of the kernel's records.
//!
//! Each row of weights gets its own step, which puts its largest weight at 127. The step is coarser
//! where a sum could otherwise overflow 32 bits.

use ndarray::{Array1, ArrayView1, Zip};
use retinula_kernel::format::{
    AverageRecord, CONTRAST_LENGTH, CollectRecord, ConvRecord, DenseRecord, FactorRecord,
    LinearRecord, NormalizeRecord, Quad, Rescale, SignedRecord, TABLE_LEN,
};
use zerocopy::IntoBytes;

use crate::math::{flat, simd};
use crate::network::{Affine, Coding, Conv, Curve, Dense, Normalize, Stage};
use crate::{Error, Result};

/// The logistic function's table covers -8 to 8, beyond which it rounds to 0 and 255 anyway.
const LOGISTIC_REACH: f64 = 8.0;
/// A bound for each of a row's sum and bias. Rounding can double a small weight, and 2³¹ holds both.
const SUM_LIMIT: f64 = (1u32 << 29) as f64;
/// The least scale that a multiplier holds to 8 significant bits.
const LEAST_SCALE: f64 = 1.0 / (1 << (Rescale::SHIFT - 8)) as f64;

/// How far past its calibrated range a factor's weight can go.
const WEIGHT_HEADROOM: f64 = 1.5;
/// The units that such a weight's reach has for each pass, where 16 bits allow it.
const UNITS_A_PASS: u32 = 400;

/// One layer of a `.rtn` file, without its header.
pub struct Record {
    /// The record's `KIND`.
    pub kind: u32,
    /// Its bytes.
    pub body: Vec<u8>,
}

/// Quantizes a stage, or fails if the kernel has no twin of it.
pub fn quantize(stage: &Stage) -> Result<Record> {
    Ok(match stage {
        Stage::Dense(stage) => dense(stage),
        Stage::Conv(stage) => {
            stage.coding.map_or_else(|| conv(stage), |coding| factor(stage, coding))
        }
        Stage::Average(stage) => {
            let record = AverageRecord { window: stage.window };
            Record { kind: AverageRecord::KIND, body: record.as_bytes().to_vec() }
        }
        Stage::Normalize(Normalize(patches)) => {
            let gain = f64::from(Normalize::LEVELS) * patches.normalized_step() * 65536.0;
            let floor = patches.contrast.unwrap_or_default().floor;
            let record =
                NormalizeRecord { window: patches.window, floor, gain: gain.round() as u32 };
            Record { kind: NormalizeRecord::KIND, body: record.as_bytes().to_vec() }
        }
        Stage::Signed(_) => Record { kind: SignedRecord::KIND, body: Vec::new() },
        Stage::Collect(stage) => {
            let (total, grids) = (stage.total.unwrap_or(0), stage.grids.len() as u32);
            let record = CollectRecord { is_mean: stage.is_mean.into(), total, grids };
            Record {
                kind: CollectRecord::KIND,
                body: [record.as_bytes(), stage.grids.as_bytes()].concat(),
            }
        }
        Stage::Linear(stage) => linear(stage),
        Stage::Svm(_) => {
            let advice = "the SVM head runs only on the host; `retinula fit --head linear` gives a head for the chip";
            return Err(Error::Setting(advice.into()));
        }
    })
}

fn dense(Dense { affine, .. }: &Dense) -> Record {
    let (levels, table) = activation(Curve::Logistic);
    let record = DenseRecord { units: affine.bias.len() as u32, table_bytes: table.len() as u32 };
    let matrix = Matrix::new(affine, Inputs::BYTES, &vec![levels; affine.bias.len()]);
    Record { kind: DenseRecord::KIND, body: matrix.body(record.as_bytes(), &table) }
}

fn conv(conv: &Conv) -> Record {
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
    let matrix =
        Matrix::new(&conv.affine, inputs, &conv.ranges.iter().map(ranged).collect::<Vec<_>>());
    Record { kind: ConvRecord::KIND, body: matrix.body(record.as_bytes(), &table) }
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
    let mut analysis =
        Matrix::new(&plain, Inputs::BYTES, &vec![Levels { step: unit, zero: 0.0 }; filters]);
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
    Record { kind: FactorRecord::KIND, body: [start.concat(), end.concat()].concat() }
}

fn linear(Dense { affine, .. }: &Dense) -> Record {
    // At twice the coarsest row's step no score can overflow.
    let rows = affine.weights.rows().into_iter().zip(&affine.bias);
    let coarsest =
        rows.map(|(row, &bias)| sum_step(row, bias.into(), Inputs::BYTES)).fold(1e-12, f64::max);
    let logit_step = (2.0 * coarsest) as f32;
    let record = LinearRecord { classes: affine.bias.len() as u32, logit_step };
    let levels = Levels { step: logit_step.into(), zero: 0.0 };
    let matrix = Matrix::new(affine, Inputs::BYTES, &vec![levels; affine.bias.len()]);
    Record { kind: LinearRecord::KIND, body: matrix.body(record.as_bytes(), &[]) }
}

/// The integers that a matrix multiplies.
#[derive(Clone, Copy)]
struct Inputs {
    /// The float that 1 stands for.
    step: f64,
    largest: f64,
}

impl Inputs {
    const BYTES: Self = Self { step: 1.0 / 255.0, largest: 255.0 };
}

/// The integers that a channel's response is rounded to: `response / step + zero`.
#[derive(Clone, Copy)]
struct Levels {
    step: f64,
    zero: f64,
}

/// A curve's levels, and its table over them if it needs one.
fn activation(curve: Curve) -> (Levels, Vec<u8>) {
    let entries = TABLE_LEN as f64;
    let levels = match curve {
        Curve::Relu => return (Levels { step: 1.0 / 255.0, zero: 0.0 }, Vec::new()),
        Curve::Root => Levels { step: 1.0 / (entries - 1.0), zero: 0.0 },
        Curve::Logistic => Levels { step: 2.0 * LOGISTIC_REACH / entries, zero: entries / 2.0 },
    };
    let entry = |level| {
        (255.0 * curve.at(((level as f64 - levels.zero) * levels.step) as f32)).round() as u8
    };
    (levels, (0..TABLE_LEN).map(entry).collect())
}

/// The finest step that a row's integer sum can stand for.
fn sum_step(row: ArrayView1<f32>, bias: f64, inputs: Inputs) -> f64 {
    let sizes = row.iter().map(|weight| f64::from(weight.abs()) * inputs.step);
    let (largest, total) =
        sizes.fold((0.0, 0.0), |(largest, total), size| (size.max(largest), total + size));
    // Where fewer than 127 levels fit, the largest weight still falls exactly on one.
    let finest = (total * inputs.largest).max(bias.abs()) / SUM_LIMIT;
    let levels = (largest / finest).floor().min(127.0);
    if levels >= 1.0 && largest > 0.0 { largest / levels } else { finest }
}

/// Packed weights, and one rescaling an output channel.
struct Matrix {
    quads: Vec<Quad>,
    rescales: Vec<Rescale>,
}

impl Matrix {
    /// With two `channels` a row, the second has the row negated.
    fn new(affine: &Affine, inputs: Inputs, channels: &[Levels]) -> Self {
        let mut rows = Vec::new();
        let mut rescales = Vec::new();
        let channels = channels.chunks(channels.len() / affine.bias.len());
        for ((row, &bias), channels) in
            affine.weights.rows().into_iter().zip(&affine.bias).zip(channels)
        {
            let least = channels.iter().map(|levels| levels.step * LEAST_SCALE).fold(0.0, f64::max);
            let step = sum_step(row, bias.into(), inputs).max(least);
            let row = row.mapv(|weight| (f64::from(weight) * inputs.step / step).round() as i8);
            let products = Zip::from(&row).and(&affine.centre);
            let at_centre =
                products.fold(0.0, |sum, &q, &x| sum + f64::from(q) * f64::from(x) / inputs.step);
            let largest_sum = row.iter().map(|q| f64::from(q.abs())).sum::<f64>() * inputs.largest;
            for (levels, sign) in channels.iter().zip([1.0, -1.0]) {
                let bias = f64::from(bias) / step - sign * at_centre;
                rescales.push(rescale(bias, largest_sum, step / levels.step, levels.zero));
            }
            rows.push(row.to_vec());
        }
        Self { quads: pack(&rows), rescales }
    }

    fn body(&self, record: &[u8], table: &[u8]) -> Vec<u8> {
        [record, self.rescales.as_bytes(), table, self.quads.as_bytes()].concat()
    }
}

/// `(sum + bias) * scale + zero`, rounded to nearest. A scale too steep for the multiplier, or one
/// that could overflow the result, is lowered; the output is then all but a step function anyway.
fn rescale(bias: f64, largest_sum: f64, scale: f64, zero: f64) -> Rescale {
    let unit = f64::from(1 << Rescale::SHIFT);
    let steepest = f64::from(i32::MAX - TABLE_LEN as i32) / (largest_sum + bias.abs() + 1.0);
    let multiplier = (scale.min(steepest) * unit) as i32;
    let bias = bias + (zero + 0.5) * unit / f64::from(multiplier);
    Rescale { bias: bias.round() as i64 as i32, multiplier }
}

/// Lays rows of weights out as the kernel reads them.
pub fn pack(rows: &[Vec<i8>]) -> Vec<Quad> {
    let steps = rows.first().map_or(0, |row| row.len().div_ceil(2));
    let pair = |row: usize, step: usize| {
        [0, 1].map(|i| rows.get(row).and_then(|row| row.get(2 * step + i)).copied().unwrap_or(0))
    };
    let quads = |row| (0..steps).map(move |step| Quad::new(pair(row, step), pair(row + 1, step)));
    (0..rows.len()).step_by(2).flat_map(quads).collect()
}
