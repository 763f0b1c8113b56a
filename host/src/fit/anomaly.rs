//! The anomaly head: prototypes by k-means, and a threshold from images that they have not seen.

use ndarray::{Array2, ArrayView2, Axis};
use rayon::prelude::*;
use retinula_kernel::anomaly::{MILLION, MOST_USUAL, Oddness, Scale};
use zerocopy::little_endian::U32;

use super::Options;
use super::folds::FOLDS;
use crate::data::Images;
use crate::math::kmeans::Centres;
use crate::math::random::Key;
use crate::math::{flat, spread};
use crate::network::Detector;
use crate::progress::{self, Bar};
use crate::rtn::Rtn;
use crate::{Error, Result};

/// The share of normal images that may raise an alarm, unless the user says otherwise.
pub const FALSE_ALARMS: f64 = 0.01;
const LEAST_IMAGES: usize = 10;
/// The most prototypes, and by default the least and most, within this size of file.
const MAX_PROTOTYPES: u64 = 4096;
const DEFAULT_PROTOTYPES: [usize; 2] = [8, 64];
const DEFAULT_FLASH: usize = 192 << 10;
/// By default there are at least this many images for each prototype, so that their noise averages out.
const LEAST_SHARE: usize = 4;
/// The images that are enough for a prototype, and for each false alarm.
const IMAGES_A_PROTOTYPE: usize = 64;
const IMAGES_AN_ALARM: f64 = 200.0;
const ROUNDS: usize = 6;
/// The images are dealt to the folds in this many runs. Neighbouring frames are alike, and one that
/// was tested against its neighbour would make the threshold too low.
const RUNS: usize = 40;

/// A share of false alarms as the kernel takes it.
pub fn per_million(rate: f64) -> Result<u32> {
    let count = (rate * f64::from(MILLION)).round();
    if !(1.0..f64::from(MILLION)).contains(&count) {
        let rule = "a share from 0.000001 to under 1, such as 0.01 or 1%";
        return Err(Error::Setting(format!(
            "the rate of false alarms is {rate}, but must be {rule}"
        )));
    }
    Ok(count as u32)
}

/// The most prototypes that this many images can give, unless the user asks for more.
pub fn most_prototypes(images: usize) -> usize {
    images / LEAST_SHARE
}

/// Learns from images that are all normal.
pub fn fit(rtn: &Rtn, images: &Images, options: Options, key: Key) -> Result<Detector> {
    let (shape, rate) = (rtn.feature_shape(), options.false_alarms.unwrap_or(FALSE_ALARMS));
    let false_alarms = per_million(rate)?;
    Detector::check(shape)?;
    let room = DEFAULT_FLASH.saturating_sub(rtn.bytes().len()) / shape.values();
    let default =
        room.clamp(DEFAULT_PROTOTYPES[0], DEFAULT_PROTOTYPES[1]).min(most_prototypes(images.len()));
    let count = options.prototypes.unwrap_or(default).max(1);
    Error::check_limit("prototypes", count as u64, MAX_PROTOTYPES)?;
    let found = images.len();
    if found < LEAST_IMAGES {
        return Err(Error::Setting(format!(
            "an anomaly head needs {LEAST_IMAGES} normal images or more, and there are {found}"
        )));
    } else if (found + 1) as f64 * rate < 1.0 {
        let needed = (rate.recip() - 1.0).ceil();
        progress::note_once(format!(
            "the threshold is extrapolated: that rate of false alarms needs {needed} images"
        ));
    }

    let enough = (IMAGES_A_PROTOTYPE * count).max((IMAGES_AN_ALARM / rate) as usize);
    let features = rtn.features(&images.select(&spread(found, enough)))?.bytes;
    // Fewer folds will do where they leave the prototypes all the images that they can use.
    let used = features.nrows();
    let folds = used.div_ceil(used.saturating_sub(IMAGES_A_PROTOTYPE * count).max(1)).min(FOLDS);
    let (mut cells, bar) = (Vec::new(), Bar::new("fitting the head", folds + 1));
    for fold in 0..folds {
        let is_held_out = |image: &usize| image * RUNS.min(used) / used % folds == fold;
        let (held_out, kept): (Vec<_>, Vec<_>) = (0..used).partition(is_held_out);
        let prototypes = prototypes(features.view(), &kept, count, key.at(fold));
        let measure =
            |&image: &usize| Detector::cells(shape, &prototypes, flat(&features.row(image)));
        cells.par_extend(held_out.par_iter().map(measure));
        bar.advance(1);
    }
    let usual = usual(&cells);
    let oddness = Vec::from_iter(
        cells.into_iter().map(|image| Oddness::new(&mut image.into_iter(), &usual, &mut [])),
    );
    Ok(Detector {
        features: shape,
        prototypes: prototypes(features.view(), &Vec::from_iter(0..used), count, key.at(FOLDS)),
        usual,
        scale: Scale::new(oddness.into_iter(), false_alarms),
    })
}

/// Each cell's mean distance, without the images that are far from all others.
fn usual(images: &[Vec<u32>]) -> Vec<U32> {
    let total = |cells: &Vec<u32>| cells.iter().map(|&cell| u64::from(cell)).sum::<u64>();
    let mut totals = Vec::from_iter(images.iter().map(total));
    let most = u64::from(MOST_USUAL) * *totals.select_nth_unstable(images.len() * 4 / 5).1;
    let sound = Vec::from_iter(images.iter().filter(|cells| total(cells) <= most));
    if sound.len() < images.len() {
        let (strays, count) = (images.len() - sound.len(), images.len());
        progress::note_once(format!(
            "{strays} of {count} normal images are far from all others; remove any that are not normal"
        ));
    }
    let mean = |cell: usize| {
        sound.iter().map(|cells| u64::from(cells[cell])).sum::<u64>() / sound.len() as u64
    };
    (0..images[0].len()).map(|cell| U32::new(mean(cell) as u32)).collect()
}

fn prototypes(features: ArrayView2<u8>, among: &[usize], count: usize, key: Key) -> Array2<u8> {
    let sample =
        spread(among.len(), IMAGES_A_PROTOTYPE * count).into_iter().map(|place| among[place]);
    let rows = features.select(Axis(0), &Vec::from_iter(sample)).mapv(f32::from);
    Detector::rounded(Centres::fit(rows.view(), count, ROUNDS, key).rows.view())
}
