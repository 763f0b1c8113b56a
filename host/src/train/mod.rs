//! Training a recipe's layers in turn, without labels.

pub(crate) mod cd;
mod parameters;
mod rbm;
pub(crate) mod whitening;

use std::borrow::Cow;
use std::path::Path;
use std::time::{Duration, Instant};

pub use cd::Visible;
use ndarray::Array2;
use retinula_kernel::format::MAX_LAYERS;

use crate::data::{Images, Input, PART_BYTES, Source};
use crate::layers::Settings;
use crate::math::random::Key;
use crate::model::{Layer, Model};
use crate::network::Network;
use crate::progress::Bar;
use crate::recipe::Recipe;
use crate::tensors::Tensors;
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
    let Options { seed, checkpoint, resume } = options;
    // A head stays valid only if there is nothing left to train.
    let is_unchanged = |old: &&Model| old.layers.iter().map(|layer| &layer.settings).eq(&layers);
    let head = resume.as_ref().filter(is_unchanged).and_then(|old| old.head.clone());
    let mut model =
        Model { input, seed, data_checksum, is_complete: false, layers: vec![], head: None };
    let mut earlier =
        resume.map_or(Ok(Vec::new()), |old| resumable(old, &model, &layers))?.into_iter();

    let mut features: Option<Box<dyn Source>> = None;
    for (index, settings) in layers.iter().enumerate() {
        let inputs = features.as_deref().unwrap_or(images);
        let (errors, tensors) =
            earlier.next().map(|old| (old.errors, old.tensors)).unwrap_or_default();
        model.layers.push(Layer {
            settings: settings.clone(),
            errors,
            ranges: Vec::new(),
            tensors,
        });
        let task = format!("training layer {} ({})", index + 1, settings.name());
        let mut session =
            Session { model: &mut model, task, checkpoint, next_save: Session::after(0) };
        settings.kind().train(inputs, &mut session)?;

        let layer = &mut model.layers[index];
        let mut network = Network::new(Input { shape: inputs.shape(), ..input });
        network.push(settings.name(), settings.kind().stages(layer, inputs.shape())?);
        network.calibrate(&*calibration_sample(inputs, settings)?);
        layer.ranges = network.ranges();
        if is_blind(&network, inputs)? {
            let advice = "check its `threshold`, `size` and `learning_rate`";
            return Err(Error::Recipe(format!(
                "layer {} ({}) gives the same features for all images; {advice}",
                index + 1,
                settings.name()
            )));
        }
        if let Some(next) = layers.get(index + 1) {
            // The next layer learns from the bytes that the chip will hand it.
            let rtn = export::export(&network)?;
            features = Some(match settings.kind().streams() || next.kind().streams() {
                true => rtn.stream_features(inputs, PART_BYTES)?,
                false => Box::new(rtn.features(&*inputs.all()?)?),
            });
        }
    }
    Ok(Model { is_complete: true, head, ..model })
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
    // A layer makes up to two of the kernel's, and the head makes one.
    Error::check_limit(
        "layers in the recipe",
        recipe.layers.len() as u64,
        (MAX_LAYERS as u64 - 1) / 2,
    )?;
    let mut layers = recipe.layers.clone();
    let mut shape = images.shape();
    for (index, settings) in layers.iter_mut().enumerate() {
        settings.kind_mut().complete(shape, images.len());
        shape = settings.output(index, shape)?;
    }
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
    for (index, (layer, settings)) in old.layers.iter().zip(recipe).enumerate() {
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
            break;
        }
    }
    old.layers.truncate(kept);
    Ok(old.layers)
}

/// The layer in training, and the means to save it.
pub struct Session<'a> {
    model: &'a mut Model,
    task: String,
    checkpoint: Option<&'a Path>,
    next_save: Instant,
}

impl Session<'_> {
    fn layer(&mut self) -> &mut Layer {
        self.model.layers.last_mut().expect("the layer in training")
    }

    /// Whether the layer has nothing stored yet.
    pub(crate) fn is_new(&mut self) -> bool {
        self.layer().tensors.0.is_empty()
    }

    /// What the layer has stored.
    pub(crate) fn tensors(&mut self) -> &mut Tensors {
        &mut self.layer().tensors
    }

    /// The reconstruction error of each finished epoch.
    pub(crate) fn errors(&mut self) -> &mut Vec<f32> {
        &mut self.layer().errors
    }

    /// The root of this layer's random streams.
    pub(crate) fn key(&self) -> Key {
        Key::new(self.model.seed).named("layer").at(self.model.layers.len())
    }

    pub(crate) fn bar(&self, steps: usize) -> Bar {
        Bar::new(&self.task, steps)
    }

    /// Saves a checkpoint if one is due, for which `store` adds the state that the layer holds elsewhere.
    pub(crate) fn checkpoint(&mut self, store: impl FnOnce(&mut Tensors)) -> Result<()> {
        if let Some(path) = self.checkpoint
            && Instant::now() >= self.next_save
        {
            let (start, without_state) = (Instant::now(), self.tensors().clone());
            store(self.tensors());
            self.model.save(path)?;
            *self.tensors() = without_state;
            self.next_save = Self::after(start.elapsed().as_millis() as u64);
        }
        Ok(())
    }

    /// When the next checkpoint is due: late enough that saving takes at most 2% of the time.
    fn after(saving_milliseconds: u64) -> Instant {
        Instant::now() + Duration::from_millis((50 * saving_milliseconds).max(1000))
    }
}
