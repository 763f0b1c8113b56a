//! The layer in training, and the means to save and to watch it.

use std::path::Path;
use std::time::{Duration, Instant};

use serde::Serialize;

use super::cd::Schedule;
use super::{Division, Holding, Options, Team};
use crate::Result;
use crate::data::{Images, Source};
use crate::math::random::Key;
use crate::model::{Layer, Model};
use crate::progress::{self, Bar};
use crate::ranks::Ranks;
use crate::tensors::Tensors;

/// A cautious rate at which a checkpoint is written, for as long as none has been timed.
const BYTES_A_MILLISECOND: usize = 200_000;

/// Images that training does not learn from, and what to tell of them.
#[derive(Clone, Copy)]
pub struct HeldOut<'a> {
    /// Prepared as the training images are.
    pub images: &'a Images,
    /// Called after each `cfa` layer's warm-up and epochs.
    pub report: &'a (dyn Fn(Point) + Sync),
}

/// How far a layer has got.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Point {
    /// Counted from 1.
    pub layer: usize,
    /// The finished epochs.
    pub epoch: usize,
    /// The time spent on the layer in this run, without that for the held-out images.
    pub seconds: f64,
    /// The root of their squared residuals over their squared values.
    pub rmse: f32,
    /// For each training image, batch VB's lower bound or a Gibbs sample's log-likelihood.
    pub objective: Option<f32>,
}

/// What a layer trains in.
pub struct Session<'a> {
    model: &'a mut Model,
    images: &'a dyn Source,
    checkpoint: Option<&'a Path>,
    held_out: Option<HeldOut<'a>>,
    ranks: Ranks,
    holding: Option<Holding>,
    start: Instant,
    next_save: Instant,
    /// Whether the layer's statistics come from other images than those that it now learns from.
    pub(super) is_update: bool,
}

impl<'a> Session<'a> {
    /// For the model's last layer.
    pub(super) fn new(
        model: &'a mut Model,
        images: &'a dyn Source,
        &Options { checkpoint, held_out, ranks, holding, .. }: &Options<'a>,
    ) -> Self {
        Self {
            model,
            images,
            checkpoint,
            held_out: held_out.filter(|_| ranks.is_first()),
            ranks,
            holding,
            start: Instant::now(),
            next_save: Self::after(0),
            is_update: false,
        }
    }

    pub(crate) fn layer(&mut self) -> &mut Layer {
        self.model.layers.last_mut().expect("the layer in training")
    }

    pub(crate) fn ranks(&self) -> Ranks {
        self.ranks
    }

    /// The ranks, for an RBM whose units they share out.
    pub(crate) fn team_by_units(&mut self, schedule: &Schedule, visible: usize) -> Team {
        if self.ranks.is_alone() {
            return Team::ALONE;
        }
        let holding =
            self.holding.unwrap_or_else(|| Holding::fastest(self.ranks, schedule, visible));
        let times = if holding == Holding::Once { "once" } else { "twice" };
        progress::note(format!("the ranks hold the weights of {} {times}", self.name()));
        Team { ranks: self.ranks, division: Division::Units(holding) }
    }

    /// The images that the lowest layer takes.
    pub(crate) fn images(&self) -> &'a dyn Source {
        self.images
    }

    pub(crate) fn layers_below(&mut self) -> &mut [Layer] {
        self.model.layers.split_last_mut().expect("the layer in training").1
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

    /// What messages call the layer.
    pub(crate) fn name(&mut self) -> String {
        let kind = self.layer().settings.name();
        format!("layer {} ({kind})", self.model.layers.len())
    }

    pub(crate) fn bar(&mut self, steps: usize) -> Bar {
        Bar::new(format!("training {}", self.name()), steps)
    }

    /// Reports on any held-out images. `rmse` takes them as inputs of this layer.
    pub(crate) fn record(
        &mut self,
        epoch: usize,
        objective: Option<f32>,
        rmse: impl FnOnce(&Images) -> Result<f32>,
    ) -> Result<()> {
        if let Some(HeldOut { images, report }) = self.held_out {
            let (layer, spent) = (self.model.layers.len(), self.start.elapsed());
            let rmse = rmse(&super::outputs(self.layers_below(), images)?)?;
            report(Point { layer, epoch, seconds: spent.as_secs_f64(), rmse, objective });
            self.start = Instant::now() - spent;
        }
        Ok(())
    }

    /// Puts the first checkpoint off, as befits one of this size.
    pub(crate) fn expect_checkpoints_of(&mut self, bytes: usize) {
        self.next_save = Self::after((bytes / BYTES_A_MILLISECOND) as u64);
    }

    /// Saves a checkpoint if one is due, for which `store` adds the state that the layer holds elsewhere.
    pub(crate) fn checkpoint(&mut self, store: impl FnOnce(&mut Tensors)) -> Result<()> {
        let mut without_state = None;
        self.checkpoint_in_place(|tensors| {
            without_state = Some(tensors.clone());
            store(tensors);
        })?;
        if let Some(tensors) = without_state {
            *self.tensors() = tensors;
        }
        Ok(())
    }

    /// As [`Self::checkpoint`], but what was stored stays.
    pub(crate) fn checkpoint_in_place(&mut self, store: impl FnOnce(&mut Tensors)) -> Result<()> {
        if let Some(path) = self.checkpoint
            && self.ranks.ask_first(|| Ok::<_, crate::Error>(Instant::now() >= self.next_save))?
        {
            let start = Instant::now();
            store(self.tensors());
            self.model.save_together(path, self.ranks)?;
            self.next_save = Self::after(start.elapsed().as_millis() as u64);
        }
        Ok(())
    }

    /// When the next checkpoint is due: late enough that saving takes at most 2% of the time.
    fn after(saving_milliseconds: u64) -> Instant {
        Instant::now() + Duration::from_millis((50 * saving_milliseconds).max(1000))
    }
}
