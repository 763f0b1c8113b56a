//! The float model, and its `.safetensors` file. A checkpoint is the same kind of file.

use std::collections::HashMap;
use std::fmt::Display;
use std::fs::File;
use std::io::{BufReader, Read, Write};
use std::path::Path;

use ndarray::ArrayD;
use safetensors::tensor::{Dtype, Metadata, TensorInfo};
use serde::{Deserialize, Serialize};
use zerocopy::IntoBytes;

use crate::data::Input;
use crate::features::Features;
use crate::fit::Head;
use crate::layers::Settings;
use crate::layers::rbm::Rbm;
use crate::math::{self, simd};
use crate::network::{Network, Stage};
use crate::tensors::Tensors;
use crate::{Error, Result, files};

/// The version of the description in a file's metadata. Every earlier one is read too.
const VERSION: u32 = 4;
/// The metadata key of that description.
const KEY: &str = "retinula";

/// Trained layers, and perhaps a head.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Model {
    /// The images that the model takes.
    pub input: Input,
    /// The seed of training.
    pub seed: u64,
    /// The CRC-32 of the training images, by which `--resume` recognizes them.
    pub data_checksum: u32,
    /// False in a checkpoint whose last layer is still training.
    pub is_complete: bool,
    /// The recipe's layers, bottom first.
    pub layers: Vec<Layer>,
    /// The features, if they are not the last layer's output as it is.
    #[serde(default)]
    pub features: Option<Features>,
    /// The classifier, or the anomaly head.
    pub head: Option<Head>,
}

/// One layer of a recipe, with what it has learned.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Layer {
    /// The recipe's keys, with all defaults filled in.
    #[serde(rename = "recipe")]
    pub settings: Settings,
    /// The mean squared reconstruction error in each finished epoch.
    pub errors: Vec<f32>,
    /// For each output channel with no natural bound, the response that maps to 1.
    pub ranges: Vec<f32>,
    /// The weights, and the optimizer's state.
    #[serde(skip)]
    pub tensors: Tensors,
}

#[derive(Serialize, Deserialize)]
struct Description<M> {
    version: u32,
    /// The CRC-32 of the tensors' bytes, in the order of [`Model::named_tensors`].
    checksum: u32,
    model: M,
}

impl Model {
    /// The stages that compute the features, and the head's after them.
    pub fn network(&self) -> Result<Network> {
        let (mut layers, mut outputs) = (Vec::new(), vec![self.input.shape]);
        for (index, layer) in self.layers.iter().enumerate() {
            layer.settings.output(index, outputs[index])?;
            let mut stages = layer.settings.kind().stages(layer, outputs[index])?;
            if let (Some(head), [Stage::Dense(dense)]) = (&self.head, &mut stages[..]) {
                head.retune(index, dense)?;
            }
            outputs.extend(stages.last().map(Stage::output));
            layers.push(stages);
        }
        if let Some(features) = &self.features {
            for (stages, collect) in layers.iter_mut().zip(features.stages(&outputs[1..])?) {
                stages.extend(collect.map(Stage::Collect));
            }
        }
        let mut network = Network::new(self.input);
        for (layer, stages) in self.layers.iter().zip(layers) {
            network.push(layer.settings.name(), stages);
        }
        if let Some(head) = &self.head {
            network.push(head.kind.name(), vec![head.stage(network.output())?]);
            network.classes = head.classes.clone();
        }
        Ok(network)
    }

    /// The number of features an image has.
    pub fn feature_count(&self) -> Result<usize> {
        // An RBM's stage would be one more copy of its weights.
        match (self.layers.last().map(|layer| &layer.settings), &self.features) {
            (Some(Settings::Rbm(Rbm { hidden: Some(hidden), .. })), None) => Ok(*hidden as usize),
            _ => Ok(self.network()?.feature_shape().values()),
        }
    }

    /// Writes the model, replacing any file at `path` only once the new one is whole.
    pub fn save(&self, path: &Path) -> Result<()> {
        let description = Description { version: VERSION, checksum: self.checksum(), model: self };
        let description = serde_json::to_string(&description).expect("plain data");
        let mut end = 0;
        let places = self.named_tensors().map(|(name, array)| {
            let start = end;
            end += size_of_val(math::flat(array));
            (
                name,
                TensorInfo {
                    dtype: Dtype::F32,
                    shape: array.shape().to_vec(),
                    data_offsets: (start, end),
                },
            )
        });
        let header =
            Metadata::new(Some(HashMap::from([(KEY.to_owned(), description)])), places.collect());
        let mut header =
            serde_json::to_vec(&header.expect("tensors end to end")).expect("plain data");
        header.resize(header.len().next_multiple_of(8), b' ');
        // The crate's own writers would copy all tensors, or replace the file before it is on disk.
        files::write_with(path, |file| {
            let length = (header.len() as u64).to_le_bytes();
            let tensors = self.named_tensors().map(|(_, array)| math::flat(array).as_bytes());
            let mut parts = [&length[..], &header].into_iter().chain(tensors);
            parts.try_for_each(|part| file.write_all(part)).map_err(Error::io(path))
        })
    }

    /// Reads a finished model.
    pub fn load(path: &Path) -> Result<Self> {
        let model = Self::load_checkpoint(path)?;
        if !model.is_complete {
            let advice = "this is a checkpoint of unfinished training; go on with `train --resume`";
            return Err(Error::model_file(path, advice));
        }
        model.network().map_err(|error| Error::model_file(path, error))?;
        Ok(model)
    }

    /// Reads a model, finished or not.
    pub fn load_checkpoint(path: &Path) -> Result<Self> {
        let file = File::open(path).map_err(Error::io(path))?;
        Self::read(file).map_err(|problem| Error::model_file(path, problem))
    }

    /// Reads one tensor at a time, so that none is held twice.
    fn read(mut file: File) -> Result<Self, Box<dyn std::error::Error>> {
        let unreadable =
            |cause: &dyn Display| format!("not a model file, or a damaged one ({cause})");
        let mut start = [0; 8];
        file.read_exact(&mut start).map_err(|error| unreadable(&error))?;
        if start.starts_with(&retinula_kernel::format::MAGIC) {
            return Err(
                "this is an integer model, but the float model (.safetensors) is needed".into()
            );
        }
        let length = u64::from_le_bytes(start);
        let header: Metadata = serde_json::from_reader(BufReader::new((&mut file).take(length)))
            .map_err(|error| unreadable(&error))?;
        if file.metadata()?.len().checked_sub(8 + header.data_len() as u64) != Some(length) {
            return Err(unreadable(&"its length is not the one that its header states").into());
        }
        let description = header.metadata().as_ref().and_then(|metadata| metadata.get(KEY));
        let description = description.ok_or("a safetensors file, but not a Retinula model")?;
        let Description::<serde_json::Value> { version, checksum, model } =
            serde_json::from_str(description)?;
        if !(1..=VERSION).contains(&version) {
            return Err(
                format!("format version {version}, but this program reads 1 to {VERSION}").into()
            );
        }

        let mut model: Self = serde_json::from_value(model)?;
        if !model.input.shape.is_valid() || model.layers.is_empty() {
            return Err("the model has no layers, or no valid input shape".into());
        }
        for name in header.offset_keys() {
            let TensorInfo { dtype, shape, data_offsets: (start, end) } =
                header.info(&name).expect("a listed name");
            let mut values = vec![0f32; (end - start) / size_of::<f32>()];
            file.read_exact(values.as_mut_bytes())?;
            if *dtype != Dtype::F32 || !simd::largest(&values).is_finite() {
                return Err(format!("`{name}` is not all finite 32-bit floats").into());
            }
            let (owner, key) =
                model.owner_of(&name).ok_or(format!("`{name}` belongs to no layer"))?;
            owner.set(key, ArrayD::from_shape_vec(&shape[..], values)?);
        }
        if model.checksum() != checksum {
            return Err("the model is damaged: its weights do not match their checksum".into());
        }
        Ok(model)
    }

    fn checksum(&self) -> u32 {
        let mut crc = crc32fast::Hasher::new();
        self.named_tensors().for_each(|(_, array)| crc.update(math::flat(array).as_bytes()));
        crc.finalize()
    }

    fn named_tensors(&self) -> impl Iterator<Item = (String, &ArrayD<f32>)> {
        let layers = self.layers.iter().enumerate().map(|(i, l)| (format!("layer{i}"), &l.tensors));
        let owners = layers.chain(self.head.iter().map(|head| ("head".to_owned(), &head.tensors)));
        owners.flat_map(|(owner, tensors)| {
            tensors.0.iter().map(move |(key, array)| (format!("{owner}.{key}"), array))
        })
    }

    fn owner_of<'n>(&mut self, name: &'n str) -> Option<(&mut Tensors, &'n str)> {
        let (owner, key) = name.split_once('.')?;
        let tensors = match owner.strip_prefix("layer") {
            Some(index) => &mut self.layers.get_mut(index.parse::<usize>().ok()?)?.tensors,
            None => &mut self.head.as_mut().filter(|_| owner == "head")?.tensors,
        };
        Some((tensors, key))
    }
}
