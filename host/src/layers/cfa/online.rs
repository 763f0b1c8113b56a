//! Online VB: each mini-batch moves the filters by a falling rate (algorithm 1 of the paper).

use ndarray::arr0;

use super::learner::Learner;
use super::{Cfa, MAX_STEPS};
use crate::data::{Images, Source};
use crate::layers::Settings;
use crate::math::random::Key;
use crate::model::Layer;
use crate::train::{self, Session};
use crate::{Error, Result};

pub fn train(settings: &Cfa, inputs: &dyn Source, session: &mut Session) -> Result<()> {
    let (epoch_steps, key) = (settings.epoch_steps(), session.key().named("online"));
    let steps = settings.epochs() * epoch_steps;
    let mut learner = match session.is_new() {
        true => Learner::start(settings, inputs, session)?,
        false => Learner::load(settings, session.tensors(), inputs.shape(), inputs.len())?
            .among(session.ranks()),
    };
    if learner.steps >= steps && session.tensors().has("switches") {
        return Ok(());
    }
    session.tensors().0.remove("switches");
    let mut below = if settings.joint { Below::all(session)? } else { Vec::new() };
    let source = if settings.joint { session.images() } else { inputs };
    let mut error = session.tensors().take("error_so_far", ()).map_or(0.0, |error| error[()]);

    let bar = session.bar(steps.saturating_sub(learner.steps));
    while learner.steps < steps {
        let mut images = Learner::draw(source, settings.batch as usize, learner.steps, key)?;
        let key = key.at(learner.steps);
        for (lower, layer) in below.iter_mut().zip(session.layers_below()) {
            images = lower.step(layer, &images, key)?;
        }
        error += learner.step(&images, key) / epoch_steps as f32;
        learner.used = learner.dictionary.used();
        if learner.steps.is_multiple_of(epoch_steps) {
            for (Below(lower), layer) in below.iter().zip(session.layers_below()) {
                lower.store_coding_step(&mut layer.tensors);
            }
            bar.describe(format!("error {error:.4}"));
            session.errors().push(std::mem::take(&mut error));
            session.record(learner.steps / epoch_steps, None, |images| learner.error(images))?;
        }
        bar.advance(1);
        session.checkpoint(|tensors| {
            learner.store(tensors);
            tensors.set("error_so_far", arr0(error));
        })?;
    }
    learner.report(session);
    learner.finish_on(inputs, session.tensors())
}

/// One pass over new inputs, at the rates that come next. The choice of used filters stays.
pub fn update(settings: &Cfa, inputs: &Images, session: &mut Session) -> Result<()> {
    let seen = settings.images_seen(session.tensors()).saturating_add(inputs.len());
    let mut learner = Learner::load(settings, session.tensors(), inputs.shape, seen)?;
    let (batch, key) = (settings.batch as usize, session.key().named("update").at(learner.steps));
    let (steps, mut error) = (inputs.len().div_ceil(batch), 0.0);
    Error::check_limit(
        "updates of the filters",
        learner.steps.saturating_add(steps) as u64,
        MAX_STEPS,
    )?;
    let bar = session.bar(steps);
    for step in 0..steps {
        error += learner.step(&Learner::draw(inputs, batch, step, key)?, key.at(step));
        bar.advance(1);
    }
    session.errors().push(error / steps as f32);
    learner.store(session.tensors());
    learner.store_coding_step(session.tensors());
    session.tensors().set("images_seen", arr0(seen as f32));
    Ok(())
}

impl Learner {
    /// Learns from a mini-batch, and gives its mean squared residual.
    fn step(&mut self, images: &Images, key: Key) -> f32 {
        let posterior = self.infer(images, key);
        let error = self.mean_squared_error(&posterior.groups);
        let rate = (self.settings.tau + self.steps as f32).powf(-self.settings.kappa);
        posterior.learn_online(&mut self.dictionary, rate);
        self.steps += 1;
        error
    }
}

/// A lower layer that learns on with the one in training. It keeps its choice of used filters and its
/// ranges, so that its outputs keep their meaning.
struct Below(Learner);

impl Below {
    fn all(session: &mut Session) -> Result<Vec<Self>> {
        let (mut input, images) = (session.images().shape(), session.images().len());
        let ranks = session.ranks();
        let load = |layer: &mut Layer| {
            let Settings::Cfa(settings) = &layer.settings else {
                return Err(Error::Recipe("`joint` needs `cfa` layers below it".into()));
            };
            let learner = Learner::load(settings, &layer.tensors, input, images)?.among(ranks);
            input = train::network(std::slice::from_ref(layer), input)?.output();
            Ok(Self(learner))
        };
        session.layers_below().iter_mut().map(load).collect()
    }

    /// Learns from a mini-batch, and gives the layer's new outputs for it.
    fn step(&mut self, layer: &mut Layer, images: &Images, key: Key) -> Result<Images> {
        self.0.step(images, key);
        self.0.store(&mut layer.tensors);
        train::outputs(std::slice::from_ref(layer), images)
    }
}
