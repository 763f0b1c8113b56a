//! Training a recipe's layers in turn, without labels.

pub(crate) mod cd;
mod rbm;
mod session;
mod update;
pub(crate) mod whitening;

use std::path::Path;

pub use cd::Visible;
use ndarray::Array2;
pub use rbm::Holding;
pub(crate) use rbm::{Division, Team};
use retinula_kernel::Shape;
use retinula_kernel::format::MAX_LAYERS;
pub use session::{HeldOut, Point, Session};
pub use update::update;

use crate::data::{Images, Input, PART_BYTES, Source, ValueRange, pools};
use crate::layers::Settings;
use crate::math::fixed::Rounding;
use crate::model::{Layer, Model};
use crate::network::Network;
use crate::ranks::{Purpose, Ranks};
use crate::recipe::Recipe;
use crate::{Error, Result, export, math, progress};

/// The most images that are fetched for calibration.
const SAMPLE_IMAGES: usize = 2000;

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
    /// Whether training starts anew if `resume` is of another job. If not, that is an error.
    pub may_restart: bool,
    /// Images on which to follow the reconstruction error.
    pub held_out: Option<HeldOut<'a>>,
    /// The most bytes of a layer's inputs that stay in memory. If unset, it is [`default_memory`].
    pub memory: Option<usize>,
    /// The processes that share the work, which must all be given the same. If there are several, each
    /// gets a part of the model, for [`Model::save_together`].
    pub ranks: Ranks,
    /// How they hold an `rbm` layer's weights. If unset, it is the way that looks faster.
    pub holding: Option<Holding>,
}

/// The bytes of inputs that a layer keeps in memory unasked. One that only fetches mini-batches needs few.
pub fn default_memory(streams: bool) -> usize {
    if streams { crate::data::HELD_PARTS * PART_BYTES } else { pools::WHOLE_BYTES }
}

/// Trains a model on `images`, which were prepared for `input`.
pub fn train(
    images: &dyn Source,
    input: Input,
    recipe: &Recipe,
    mut options: Options,
) -> Result<Model> {
    let layers = complete(recipe, images)?;
    let data_checksum = images.checksum()?;
    let (resume, Options { seed, held_out, memory, ranks, .. }) = (options.resume.take(), &options);
    let (seed, ranks) = (*seed, *ranks);
    check_alike(ranks, (input, data_checksum), (&layers, recipe), &options)?;
    if held_out.is_some() && !layers.iter().any(|layer| matches!(layer, Settings::Cfa(_))) {
        return Err(Error::Setting("held-out images are for recipes with a `cfa` layer".into()));
    }
    // A head stays valid only if there is nothing left to train.
    let is_unchanged = |old: &&Model| {
        old.layers.iter().map(|layer| &layer.settings).eq(&layers)
            && old.features == recipe.features
    };
    let head = resume.as_ref().filter(is_unchanged).and_then(|old| old.head.clone());
    let head = head.filter(|_| !options.may_restart);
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
    let mut earlier = match resume.map(|old| resumable(old, &model, &layers)).transpose() {
        Err(_) if options.may_restart => {
            progress::note("the checkpoint is of another job, so training starts anew");
            None
        }
        earlier => earlier?,
    }
    .into_iter()
    .flatten();

    for (index, settings) in layers.iter().enumerate() {
        let kind = settings.kind();
        let memory = memory.unwrap_or(default_memory(kind.streams()));
        let mut features = features_of(&model.layers, images, memory)?;
        let (errors, ranges, tensors) =
            earlier.next().map(|old| (old.errors, old.ranges, old.tensors)).unwrap_or_default();
        model.layers.push(Layer { settings: settings.clone(), errors, ranges, tensors });
        let mut session = Session::new(&mut model, images, &options);
        kind.train(features.as_deref().unwrap_or(images), &mut session)?;
        if kind.trains_those_below() {
            features = features_of(&model.layers[..index], images, memory)?;
        }
        // Only a last `rbm` layer is never run here, and can stay shared out.
        if kind.has_ranges() || index + 1 < layers.len() || recipe.features.is_some() {
            model.layers[index].tensors.join(ranks.sending(Purpose::Files))?;
        }
        if kind.has_ranges() {
            calibrate(&mut model.layers[index], index, features.as_deref().unwrap_or(images))?;
        }
    }
    Ok(Model { is_complete: true, head, ..model })
}

/// Fails unless all ranks have the same job, and will round alike.
fn check_alike(
    ranks: Ranks,
    images: (Input, u32),
    (layers, recipe): (&[Settings], &Recipe),
    options: &Options,
) -> Result<()> {
    let vectors = (math::simd::lanes(), Rounding::left(1.0, 0).levels());
    for (what, own) in [
        ("versions of Retinula", format!("{:?}", env!("CARGO_PKG_VERSION"))),
        ("vector instructions; use machines of one kind", format!("{vectors:?}")),
        ("images", format!("{images:?}")),
        ("recipes", format!("{layers:?} {:?}", recipe.features)),
        ("seeds", options.seed.to_string()),
        ("--weights", format!("{:?}", options.holding)),
        ("checkpoints", options.checkpoint.is_some().to_string()),
    ] {
        let all = ranks.gather(&[crc32fast::hash(own.as_bytes())]);
        if let Some(other) = all.iter().position(|&other| other != all[0]) {
            return Err(Error::Setting(format!("ranks 0 and {other} have different {what}")));
        }
    }
    Ok(())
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
    memory: usize,
) -> Result<Option<Box<dyn Source>>> {
    if layers.is_empty() {
        return Ok(None);
    }
    let rtn = export::export(&network(layers, images.shape())?)?;
    rtn.spool_features(images, PART_BYTES, memory).map(Some)
}

/// Gives a layer its ranges, unless it has them from an earlier run, and checks that it is of use.
fn calibrate(layer: &mut Layer, index: usize, inputs: &dyn Source) -> Result<()> {
    let mut network = network(std::slice::from_ref(layer), inputs.shape())?;
    if layer.ranges.is_empty() {
        let bytes = default_memory(layer.settings.kind().streams());
        let count = bytes.div_ceil(inputs.shape().values()).min(SAMPLE_IMAGES);
        network.calibrate(&inputs.fetch(&math::spread(inputs.len(), count))?);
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
            return Err(layers[index].blame(index, Error::Recipe(problem.into())));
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
        let mut names = [&now, &before]
            .into_iter()
            .flat_map(|keys| keys.as_object())
            .flat_map(|object| object.keys());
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
