//! Fine-tuning: backpropagation through the head and the `rbm` layers under it (Krizhevsky 2009,
//! section 3.2). The result is a running average of the weights, so any epoch is a good one to stop at.

mod net;

use ndarray::{Array1, Array2, Axis};

use self::net::{Descent, Net};
use super::directions::SAMPLE_ROWS;
use super::folds::Split;
use super::softmax::Score;
use crate::data::{Augmentation, Images, Labels};
use crate::layers::{Settings, require};
use crate::math::random::Key;
use crate::model::Model;
use crate::network::{Affine, Stage, Windows};
use crate::progress::{self, Bar};
use crate::rtn::Rtn;
use crate::train::{self, cd};
use crate::{Error, Result, export, math};

const BATCH: usize = 256;
/// An epoch on few images goes through them until it has made this many updates.
const LEAST_UPDATES: usize = 32;
/// The running average takes in the weights after this many updates.
const AVERAGING: usize = 8;
/// The search for the number of epochs stops this many after the best, or at the most.
const PATIENCE: u32 = 4;
const MOST_EPOCHS: u32 = 200;
/// The head moves more slowly than the hidden layers, as nothing bounds its sums.
const HEAD_RATE: f32 = 0.1;

/// How to fine-tune.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tuning {
    /// How many layers under the head are changed. If unset, all `rbm` layers at the top are.
    pub layers: Option<usize>,
    /// If unset, held-out labels choose their number.
    pub epochs: Option<u32>,
    /// About how far one update moves a hidden unit's input for an example. If unset, it is 0.05,
    /// or 0.3 from a random start.
    pub learning_rate: Option<f32>,
    /// Whether those layers and the head start from random weights.
    pub random_start: bool,
}

impl Tuning {
    fn rate(self) -> f32 {
        self.learning_rate.unwrap_or(if self.random_start { 0.3 } else { 0.05 })
    }
}

/// The layers to change, and what they learn from.
pub struct Tuner<'a> {
    /// The index of the lowest.
    pub first: usize,
    hidden: Vec<Affine>,
    windows: Vec<Option<Windows>>,
    /// The layers under those, which stay as they are.
    fixed: Option<Rtn>,
    /// Their outputs for the images as they are.
    fixed_outputs: Option<Images>,
    images: &'a Images,
    labels: &'a Labels,
    tuning: Tuning,
    augmentation: Augmentation,
    key: Key,
}

impl<'a> Tuner<'a> {
    pub fn new(
        model: &Model,
        images: &'a Images,
        labels: &'a Labels,
        tuning: Tuning,
        augmentation: Augmentation,
        key: Key,
    ) -> Result<Self> {
        let is_rbm = |layer: &&crate::model::Layer| matches!(layer.settings, Settings::Rbm(_));
        let most = model.layers.iter().rev().take_while(is_rbm).count();
        if most == 0 || model.features.is_some() {
            let needs = "a recipe that ends with an `rbm` layer, such as `rbm` or `dbn`, and has no [features]";
            return Err(Error::Setting(format!("--fine-tune needs {needs}")));
        }
        let count = tuning.layers.unwrap_or(most);
        require(
            "--tune-layers",
            count,
            1..=most,
            &format!("from 1 to the {most} `rbm` layers at the top"),
        )?;
        require("--epochs", tuning.epochs.unwrap_or(0), ..=1_000_000, "at most 1000000")?;
        // Logistic units saturate, so a higher rate spoils them and yet leaves all finite.
        require(
            "--learning-rate",
            tuning.rate(),
            f32::MIN_POSITIVE..=2.0,
            "above 0 and at most 2",
        )?;

        let (first, mut network) =
            (model.layers.len() - count, train::network(&model.layers, images.shape)?);
        let stages = network.stages.split_off(network.stages.len() - count).into_iter();
        let (hidden, windows) = stages
            .map(|(_, stage)| match stage {
                Stage::Dense(dense) => (dense.affine, dense.windows),
                _ => unreachable!("an `rbm` layer is one dense stage"),
            })
            .unzip();
        let fixed = (first > 0).then(|| export::export(&network)).transpose()?;
        let fixed_outputs = fixed.as_ref().map(|fixed| fixed.features(images)).transpose()?;
        Ok(Self {
            first,
            hidden,
            windows,
            fixed,
            fixed_outputs,
            images,
            labels,
            tuning,
            augmentation,
            key,
        })
    }

    /// The number of epochs after which the held-out images do best, and their accuracy then.
    pub fn search(&self, head: Option<Affine>, split: &Split) -> Result<(u32, f64)> {
        let mut best = (0, Score { loss: f64::INFINITY, ..Score::default() });
        self.run(head, &split.kept, MOST_EPOCHS, |epoch, net| {
            let mut score = Score::default();
            for images in split.held_out.chunks(BATCH) {
                let logits = net.forward(self.inputs(images)).pop().expect("a head");
                score += net::errors(logits, &self.labels.select(images).classes).0;
            }
            let accuracy = 100.0 * score.right as f64 / score.count as f64;
            progress::note(format!("fine-tuning, epoch {epoch}: held-out accuracy {accuracy:.2}%"));
            if (score.right, -score.loss) > (best.1.right, -best.1.loss * 0.99) {
                best = (epoch, score);
            }
            epoch < best.0 + PATIENCE
        })?;
        Ok((best.0, best.1.right as f64 / best.1.count as f64))
    }

    /// The hidden layers and then the head, after this many epochs on all images. With no `head` to
    /// start from, all start at random.
    pub fn tune(&self, head: Option<Affine>, epochs: u32) -> Result<Vec<Affine>> {
        self.run(head, &Vec::from_iter(0..self.images.len()), epochs, |_, _| true)
    }

    /// `go_on` sees the result after each number of epochs from 0.
    fn run(
        &self,
        head: Option<Affine>,
        images: &[usize],
        epochs: u32,
        mut go_on: impl FnMut(u32, &Net) -> bool,
    ) -> Result<Vec<Affine>> {
        let sample = Vec::from_iter(
            math::spread(images.len(), SAMPLE_ROWS / 4).into_iter().map(|place| images[place]),
        );
        let mut net = match head {
            Some(head) => Net(self.hidden.iter().cloned().chain([head]).collect()),
            None => self.random_start(self.inputs(&sample)),
        };
        let mut average = net.clone();
        let batch = BATCH.min(images.len());
        let updates = (images.len() / batch).max(LEAST_UPDATES).next_multiple_of(AVERAGING);
        for epoch in 0..=epochs {
            if !go_on(epoch, &average) || epoch == epochs {
                break;
            }
            let (key, bar) = (
                self.key.at(epoch as usize),
                Bar::new(format!("fine-tuning, epoch {}", epoch + 1), updates),
            );
            let values = net.forward(self.inputs(&sample));
            net.recentre(&values);
            average.recentre(&values);
            let descents =
                net.0.iter().zip(&values).map(|(layer, inputs)| Descent::new(layer, inputs, key));
            let mut descents = Vec::from_iter(descents);
            let mut order =
                (0..).flat_map(|round| key.named("order").at(round).shuffled(images.len()));
            for update in 1..=updates {
                let chosen = Vec::from_iter(order.by_ref().take(batch).map(|place| images[place]));
                let inputs = self.changed_inputs(&chosen, key.at(update))?;
                // Inside the pool, forking is far cheaper than from outside.
                rayon::scope(|_| self.update(&mut net, &mut descents, inputs, &chosen))?;
                if update.is_multiple_of(AVERAGING) {
                    let taken = (epoch as usize * updates + update) / AVERAGING;
                    average.approach(&net, 4.0 / (taken + 3) as f32);
                }
                bar.advance(1);
            }
        }
        Ok(average.0)
    }

    fn update(
        &self,
        net: &mut Net,
        descents: &mut [Descent],
        inputs: Array2<f32>,
        images: &[usize],
    ) -> Result<()> {
        let values = net.forward(inputs);
        let (score, slopes) = net.backward(&values, &self.labels.select(images).classes);
        if !score.loss.is_finite() || score.loss > 1e4 * score.count as f64 {
            return Err(Error::Setting("fine-tuning diverged; lower --learning-rate".into()));
        }
        for (index, ((layer, descent), slopes)) in
            net.0.iter_mut().zip(descents).zip(slopes).enumerate()
        {
            let share = if index == self.hidden.len() { HEAD_RATE } else { 1.0 };
            descent.step(layer, &values[index], slopes, share * self.tuning.rate());
            if let Some(Some(windows)) = self.windows.get(index) {
                windows.confine(&mut layer.weights);
            }
        }
        Ok(())
    }

    /// Hidden units whose inputs vary by about 1 over these examples, under a head of zeros.
    fn random_start(&self, mut rows: Array2<f32>) -> Net {
        let mut layers = Vec::new();
        let sizes = self.hidden.iter().map(|layer| layer.bias.len());
        for (index, units) in sizes.chain([self.labels.names.len()]).enumerate() {
            let centre = rows.mean_axis(Axis(0)).expect("some examples");
            let length = rows.var_axis(Axis(0), 0.0).sum().sqrt().max(1e-3);
            let deviation = if index < self.hidden.len() { length.recip() } else { 0.0 };
            let mut weights = cd::random_weights(
                units,
                rows.ncols(),
                deviation,
                self.key.named("start").at(index),
            );
            if let Some(Some(windows)) = self.windows.get(index) {
                windows.confine(&mut weights);
            }
            let layer = Affine { weights, centre, bias: Array1::zeros(units) };
            rows = layer.apply(rows).mapv_into(math::simd::logistic);
            layers.push(layer);
        }
        Net(layers)
    }

    /// What the lowest changed layer takes for these images.
    fn inputs(&self, images: &[usize]) -> Array2<f32> {
        self.fixed_outputs.as_ref().unwrap_or(self.images).floats(images)
    }

    /// As [`Self::inputs`], with each image changed at random.
    fn changed_inputs(&self, images: &[usize], key: Key) -> Result<Array2<f32>> {
        let Some(moved) = self.augmentation.moved(self.images, images, key) else {
            return Ok(self.inputs(images));
        };
        Ok(match &self.fixed {
            Some(fixed) => fixed.features(&moved)?.bytes.mapv(Images::float),
            None => moved.bytes.mapv(Images::float),
        })
    }
}
