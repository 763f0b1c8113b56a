//! Cutting units out of a network, and with them all that reads their channels.

use std::iter::{repeat_n, zip};

use ndarray::Axis;
use retinula_kernel::Shape;
use retinula_kernel::format::{Group, MAX_BRIGHTNESS_SQUARED};

use crate::data::Images;
use crate::network::{Affine, Average, Contrast, Conv, Network, Normalize, Patches, Stage};

/// The unit that a channel comes from.
#[derive(Clone, Copy)]
pub struct Source {
    pub stage: usize,
    pub unit: usize,
    /// 1 for a filter's negated response.
    pub sign: usize,
}

/// The filters or units of a stage that makes features, or an anomaly head's prototypes.
pub fn units(stage: &Stage) -> Option<usize> {
    match stage {
        Stage::Dense(dense) => Some(dense.affine.bias.len()),
        Stage::Conv(conv) => Some(conv.affine.bias.len()),
        Stage::Anomaly(detector) => Some(detector.prototypes.nrows()),
        _ => None,
    }
}

pub fn is_coded(stage: &Stage) -> bool {
    matches!(stage, Stage::Conv(Conv { coding: Some(_), .. }))
}

/// For each stage, where each channel of its input comes from. The image's come from no unit.
pub fn sources(network: &Network) -> Vec<Vec<Option<Source>>> {
    let (mut channels, mut collected) =
        (vec![None; network.input.shape.channels as usize], Vec::new());
    let input_of = |(index, (_, stage)): (usize, &(_, Stage))| {
        let count = stage.output().channels as usize;
        let output = match stage {
            Stage::Dense(_) | Stage::Conv(_) => {
                let signs = count / units(stage).expect("units");
                let source = |at| Some(Source { stage: index, unit: at / signs, sign: at % signs });
                (0..count).map(source).collect()
            }
            Stage::Signed(_) => channels.iter().copied().step_by(2).collect(),
            Stage::Collect(collect) => {
                collected.extend(channels.iter().cycle().take(collect.values() as usize));
                if collect.total.is_some() { collected.clone() } else { channels.clone() }
            }
            _ => channels.clone(),
        };
        std::mem::replace(&mut channels, output)
    };
    network.stages.iter().enumerate().map(input_of).collect()
}

/// The network with only the units that are `kept`. A stage with an empty list keeps all.
pub fn narrowed(network: &Network, kept: &[Vec<bool>], is_one_pass: bool) -> Network {
    let is_kept = |stage: usize, unit: usize| kept[stage].get(unit).is_none_or(|&is_kept| is_kept);
    let (mut narrow, mut collected) =
        (Network { classes: network.classes.clone(), ..below(network, 0) }, 0);
    for (index, ((origin, stage), sources)) in zip(&network.stages, sources(network)).enumerate() {
        let input = narrow.output();
        let channels =
            sources.iter().map(|from| from.is_none_or(|from| is_kept(from.stage, from.unit)));
        let columns = |count| indices(channels.clone().cycle().take(count));
        let rows = |count| indices((0..count).map(|unit| is_kept(index, unit)));
        let cut = |map: &Affine| select(map, &rows(map.bias.len()), &columns(map.centre.len()));

        let mut stage = stage.clone();
        match &mut stage {
            Stage::Dense(dense) => {
                if let Some(windows) = &mut dense.windows {
                    let groups = windows.numbered().map(|(group, units)| Group {
                        units: units.filter(|&unit| is_kept(index, unit)).count() as u32,
                        ..group
                    });
                    windows.groups = groups.filter(|group| group.units > 0).collect();
                    windows.input = input;
                }
                (dense.input, dense.affine) = (input, cut(&dense.affine));
            }
            Stage::Conv(conv) => {
                let signs = conv.signs();
                let own = (0..conv.affine.bias.len())
                    .flat_map(|unit| repeat_n(is_kept(index, unit), signs));
                conv.ranges =
                    zip(own, &conv.ranges).filter(|pair| pair.0).map(|pair| *pair.1).collect();
                conv.output.channels = conv.ranges.len() as u32;
                (conv.patches, conv.affine) = (on(conv.patches, input), cut(&conv.affine));
                conv.coding = conv.coding.filter(|_| !is_one_pass);
            }
            Stage::Average(average) => {
                *average = Average::new(input, average.window).expect("the same height and width");
            }
            Stage::Normalize(Normalize(patches)) => *patches = on(*patches, input),
            Stage::Signed(output) => output.channels = input.channels / 2,
            Stage::Collect(collect) => {
                collect.input = input;
                collected += collect.values() as u32;
                collect.total = collect.total.map(|_| collected);
            }
            Stage::Linear(map) => *map = cut(map),
            Stage::Anomaly(detector) => {
                let (count, features) = detector.prototypes.dim();
                let prototypes = detector.prototypes.select(Axis(0), &rows(count));
                let prototypes = prototypes.select(Axis(1), &columns(features));
                detector.prototypes = prototypes.as_standard_layout().into_owned();
                detector.features = input;
            }
            Stage::Svm(_) => {}
        }
        narrow.stages.push((*origin, stage));
    }
    narrow
}

/// The stages before this one.
pub fn below(network: &Network, stage: usize) -> Network {
    Network { stages: network.stages[..stage].to_vec(), ..Network::new(network.input) }
}

/// Gives a stage the ranges that suit it now. With fewer filters or passes, its weights have another scale.
pub fn recalibrate(network: &mut Network, stage: usize, images: &Images) {
    let mut top = below(network, stage + 1);
    top.calibrate_stage(stage, images);
    network.stages[stage] = top.stages.swap_remove(stage);
}

fn indices(flags: impl Iterator<Item = bool>) -> Vec<usize> {
    flags.enumerate().filter(|flag| flag.1).map(|flag| flag.0).collect()
}

/// A column that is left out counts as its centre.
fn select(map: &Affine, rows: &[usize], columns: &[usize]) -> Affine {
    let weight = |(row, column): (usize, usize)| map.weights[[rows[row], columns[column]]];
    Affine {
        weights: ndarray::Array2::from_shape_fn((rows.len(), columns.len()), weight),
        centre: map.centre.select(Axis(0), columns),
        bias: map.bias.select(Axis(0), rows),
    }
}

/// The same patches, and the same normalization, on a map with fewer channels.
fn on(patches: Patches, input: Shape) -> Patches {
    let narrow = Patches { input, ..patches };
    let share = narrow.depth() as f64 / patches.depth() as f64;
    let brightest = (MAX_BRIGHTNESS_SQUARED / narrow.depth() as u32).isqrt();
    let contrast = patches.contrast.map(|Contrast { floor, brightness }| Contrast {
        floor: ((f64::from(floor) * share).round() as u32).max(1),
        brightness: ((f64::from(brightness) / share.sqrt()).round() as u32).min(brightest),
    });
    Patches { contrast, ..narrow }
}
