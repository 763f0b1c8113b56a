//! The float model. A checkpoint is one that is not complete.

mod file;

use ndarray::Array1;
use serde::{Deserialize, Serialize};

use crate::Result;
use crate::data::{Images, Input};
use crate::features::Features;
use crate::fit::Head;
use crate::layers::Settings;
use crate::layers::rbm::Rbm;
use crate::network::{Network, Stage};
use crate::tensors::Tensors;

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

    /// How well the lowest layer models each image: its kind's [`scores`](crate::layers::Kind::scores).
    pub fn scores(&self, images: &Images) -> Result<Array1<f64>> {
        self.layers[0].settings.kind().scores(&self.layers[0], images)
    }

    /// The number of features an image has.
    pub fn feature_count(&self) -> Result<usize> {
        // An RBM's stage would be one more copy of its weights.
        match (self.layers.last().map(|layer| &layer.settings), &self.features) {
            (Some(Settings::Rbm(Rbm { hidden: Some(hidden), .. })), None) => Ok(*hidden as usize),
            _ => Ok(self.network()?.feature_shape().values()),
        }
    }
}
