//! Training a recipe's layers in turn, without labels.

pub(crate) mod cd;
mod rbm;
mod session;
pub(crate) mod whitening;

use std::borrow::Cow;
use std::path::Path;

pub use cd::Visible;
use ndarray::Array2;
use retinula_kernel::Shape;
use retinula_kernel::format::MAX_LAYERS;
pub use session::{HeldOut, Point, Session};

use crate::data::{Images, Input, PART_BYTES, Source, ValueRange};
use crate::layers::Settings;
use crate::model::{Layer, Model};
use crate::network::Network;
use crate::recipe::Recipe;
use crate::{Error, Result, export, math};

/// The most images, and the most bytes of them, that are fetched for calibration.
const SAMPLE_IMAGES: usize = 2000;
const SAMPLE_BYTES: usize = 32 << 20;

/// How to train.
#[derive(Default)]
pub struct Options<'a> {
    /// The same images, recipe and seed give the same model.
    pub seed: u64,
    /// Where to save the state after an epoch, now and then.
    pub checkpoint: Option<&'a Path>,
    /// A checkpoint or a model to go on from. Its recipe may differ only by having fewer epochs or
    /// layers.
    pub resume: Option<Model>,
    /// Images on which to follow the reconstruction error.
    pub held_out: Option<HeldOut<'a>>,
}

/// Trains a model on `images`, which were prepared for `input`.
pub fn train(
    images: &dyn Source,
    input: Input,
    recipe: &Recipe,
    options: Options,
) -> Result<Model> {
    let layers = complete(recipe, images)?;
    let data_checksum = images.checksum()?;
    let Options { seed, checkpoint, resume, held_out } = options;
    if held_out.is_some() && !layers.iter().any(|layer| matches!(layer, Settings::Cfa(_))) {
        return Err(Error::Setting("held-out images are for recipes with a `cfa` layer".into()));
    }
    // A head stays valid only if there is nothing left to train.
    let is_unchanged = |old: &&Model| {
        old.layers.iter().map(|layer| &layer.settings).eq(&layers)
            && old.features == recipe.features
    };
    let head = resume.as_ref().filter(is_unchanged).and_then(|old| old.head.clone());
    let features = recipe.features.clone();
    let mut model = Model {
        input,
        seed,
        data_checksum,
        is_complete: false,
        layers: vec![],
        features,
        head: None,
    };
    let mut earlier =
        resume.map_or(Ok(Vec::new()), |old| resumable(old, &model, &layers))?.into_iter();

    for (index, settings) in layers.iter().enumerate() {
        let kind = settings.kind();
        let mut features = features_of(&model.layers, images, kind.streams())?;
        let (errors, ranges, tensors) =
            earlier.next().map(|old| (old.errors, old.ranges, old.tensors)).unwrap_or_default();
        model.layers.push(Layer { settings: settings.clone(), errors, ranges, tensors });
        let mut session = Session::new(&mut model, images, checkpoint, held_out);
        kind.train(features.as_deref().unwrap_or(images), &mut session)?;
        if kind.trains_those_below() {
            features = features_of(&model.layers[..index], images, true)?;
        }
        if kind.has_ranges() {
            calibrate(&mut model.layers[index], index, features.as_deref().unwrap_or(images))?;
        }
    }
    Ok(Model { is_complete: true, head, ..model })
}

/// The stages of trained layers on this input.
pub(crate) fn network(layers: &[Layer], shape: Shape) -> Result<Network> {
    let mut network = Network::new(Input { shape, range: ValueRange::BYTE, pad: false });
    for layer in layers {
        network.push(layer.settings.name(), layer.settings.kind().stages(layer, network.output())?);
    }
    Ok(network)
}

/// The bytes that the chip computes after these layers.
pub(crate) fn outputs(layers: &[Layer], images: &Images) -> Result<Images> {
    if layers.is_empty() {
        return Ok(images.clone());
    }
    export::export(&network(layers, images.shape)?)?.features(images)
}

/// What the next layer learns from: [`outputs`], or `None` if there are no layers.
fn features_of(
    layers: &[Layer],
    images: &dyn Source,
    streams: bool,
) -> Result<Option<Box<dyn Source>>> {
    let Some(first) = layers.first() else { return Ok(None) };
    let rtn = export::export(&network(layers, images.shape())?)?;
    Ok(Some(match streams || first.settings.kind().streams() {
        true => rtn.stream_features(images, PART_BYTES)?,
        false => Box::new(rtn.features(&*images.all()?)?),
    }))
}

/// Gives a layer its ranges, unless it has them from an earlier run, and checks that it is of use.
fn calibrate(layer: &mut Layer, index: usize, inputs: &dyn Source) -> Result<()> {
    let mut network = network(std::slice::from_ref(layer), inputs.shape())?;
    if layer.ranges.is_empty() {
        network.calibrate(&*calibration_sample(inputs, &layer.settings)?);
        layer.ranges = network.ranges();
    }
    if is_blind(&network, inputs)? {
        let advice = match layer.settings {
            Settings::Cfa(_) => "check its `threshold` and `size`",
            _ => "check its `threshold`, `size` and `learning_rate`",
        };
        return Err(Error::Recipe(format!(
            "layer {} ({}) gives the same features for all images; {advice}",
            index + 1,
            layer.settings.name()
        )));
    }
    Ok(())
}

/// The images to calibrate a layer on: of bounded size, unless the layer has held them all anyway.
fn calibration_sample<'a>(inputs: &'a dyn Source, settings: &Settings) -> Result<Cow<'a, Images>> {
    if !settings.kind().streams() {
        return inputs.all();
    }
    let count = (SAMPLE_BYTES / inputs.shape().values()).min(SAMPLE_IMAGES);
    inputs.fetch(&math::spread(inputs.len(), count)).map(Cow::Owned)
}

/// Whether images that differ all get the same features.
fn is_blind(network: &Network, images: &dyn Source) -> Result<bool> {
    let is_constant =
        |rows: &Array2<f32>| (rows - &rows.row(0)).iter().all(|change| change.abs() < 1e-7);
    let sample = images.fetch(&math::spread(images.len(), network.batch().max(16)))?;
    let rows = sample.bytes.mapv(Images::float);
    Ok(!is_constant(&rows) && is_constant(&network.forward(rows)))
}

/// Fills in the recipe's defaults and checks all of it, before any time is spent.
fn complete(recipe: &Recipe, images: &dyn Source) -> Result<Vec<Settings>> {
    if images.is_empty() || recipe.layers.is_empty() {
        return Err(Error::Setting("training needs at least one image and one layer".into()));
    }
    let (mut layers, mut shapes) = (recipe.layers.clone(), vec![images.shape()]);
    let mut is_online = true;
    for index in 0..layers.len() {
        let (settings, lower) = layers[..=index].split_last_mut().expect("a layer");
        let below = lower.last().map(|below| (below, shapes[index - 1]));
        settings.kind_mut().follow(below).map_err(|error| settings.blame(index, error))?;
        settings.kind_mut().complete(shapes[index], images.len());
        shapes.push(settings.output(index, shapes[index])?);
        is_online &= settings.kind().streams();
        if settings.kind().trains_those_below() && !is_online {
            let problem = "`joint` needs all layers below it to be `cfa` with online VB";
            return Err(Error::Recipe(format!("layer {}: {problem}", index + 1)));
        }
    }
    let collected = recipe.features.as_ref().map(|features| features.stages(&shapes[1..]));
    let steps = layers.iter().map(|settings| settings.kind().steps()).sum::<usize>()
        + collected.transpose()?.into_iter().flatten().flatten().count();
    let what = "steps that the layers in the recipe and a head make on the chip";
    Error::check_limit(what, steps as u64 + 1, MAX_LAYERS as u64)?;
    Ok(layers)
}

/// The layers of `old` that an unbroken run of the new recipe would pass through.
fn resumable(mut old: Model, new: &Model, recipe: &[Settings]) -> Result<Vec<Layer>> {
    let refuse = |difference: String| {
        Err(Error::Setting(format!(
            "cannot resume: {difference}; leave out --resume to start anew"
        )))
    };
    if old.input.pad != new.input.pad {
        return refuse(format!("the earlier run had pad = {}", old.input.pad));
    }
    if (old.input, old.data_checksum) != (new.input, new.data_checksum) {
        return refuse("the earlier run had other images".into());
    }
    if old.seed != new.seed {
        return refuse(format!("the earlier run had the seed {}, not {}", old.seed, new.seed));
    }
    let keys = |settings| serde_json::to_value(settings).expect("plain data");
    let mut kept = recipe.len();
    for (index, (layer, settings)) in old.layers.iter_mut().zip(recipe).enumerate() {
        let (before, now) = (keys(&layer.settings), keys(settings));
        let is_past_end = now["epochs"].as_u64().is_some_and(|end| layer.errors.len() as u64 > end);
        let mut names = now.as_object().into_iter().flat_map(|object| object.keys());
        if let Some(key) =
            names.find(|&key| before[key] != now[key] && (key != "epochs" || is_past_end))
        {
            return refuse(format!(
                "layer {} had {key} = {}, not {}",
                index + 1,
                before[key],
                now[key]
            ));
        }
        if before != now {
            // This layer trains on, so those above it must start again.
            kept = index + 1;
            layer.ranges.clear();
            break;
        }
    }
    if old.layers.iter().skip(kept).any(|layer| layer.settings.kind().trains_those_below()) {
        return refuse(format!("layer {kept} has been trained on by a `joint` layer above it"));
    }
    old.layers.truncate(kept);
    Ok(old.layers)
}
