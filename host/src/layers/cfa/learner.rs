//! What all three inference methods share: the start, the stored state, and the finish.

use std::sync::Arc;

use ndarray::{Array1, Array2, Axis, arr0, s};
use rand::RngExt;
use retinula_kernel::{Shape, Window};

use super::preparation::Preparation;
use super::{Cfa, MAX_WEIGHT_BYTES, Start};
use crate::data::{Images, Source};
use crate::factor::group::{count_images, sum_over_groups};
use crate::factor::vb::{Posterior, normalize};
use crate::factor::{Dictionary, Geometry, Group};
use crate::math::random::Key;
use crate::math::{self, flat, flat_mut};
use crate::ranks::Ranks;
use crate::tensors::Tensors;
use crate::train::Session;
use crate::{Error, Result, progress};

/// The most images in the stored matrix of switches.
const SHOWN_IMAGES: usize = 200;
/// The coding step, as a share of the longest that converges.
const STEP_SHARE: f32 = 0.75;

/// The filters' lengths over which their convolution has all but its full norm.
const NORM_SPAN: u32 = 6;

/// A mean squared residual, where that of no filters at all is 1.
const HOPELESS_ERROR: f32 = 0.8;

/// A layer's dictionary, with the way to its inputs.
pub struct Learner {
    pub settings: Cfa,
    pub preparation: Preparation,
    /// The shape of a whole input.
    pub input: Shape,
    /// On the part of an input that training sees.
    pub dictionary: Dictionary,
    /// The filters that make the layer's output, the most used first.
    pub used: Vec<usize>,
    /// The updates of the filters since the warm-up.
    pub steps: usize,
}

impl Learner {
    /// Starts the session's layer, and warms it up.
    pub(super) fn start(
        settings: &Cfa,
        inputs: &dyn Source,
        session: &mut Session,
    ) -> Result<Self> {
        let (input, key) = (inputs.shape(), session.key().named("warm-up"));
        *session.tensors() = Tensors::default();
        session.errors().clear();
        Preparation::fit(settings, inputs, session.tensors())?;
        let (filters, dictionary) =
            (settings.filters as usize, empty(settings, input, inputs.len()));
        let mut learner = Self {
            settings: settings.clone(),
            preparation: Preparation::load(settings, session.tensors(), input)?,
            input,
            dictionary: Dictionary {
                ranks: session.ranks(),
                ..dictionary.with_noise(filters, key.named("noise"))
            },
            used: Vec::new(),
            steps: 0,
        };
        let batch = settings.warm_up_batch(input);
        if settings.start == Start::Patches {
            let images = learner.examples(&Self::draw(inputs, batch, 0, key.named("images"))?, key);
            learner.dictionary.seed(
                &Vec::from_iter(0..filters),
                images.view(),
                key.named("patches"),
            );
        }
        let steps = settings.warm_up as usize;
        let bar = session.bar(steps);
        bar.describe("in the warm-up".into());
        for step in 0..steps {
            let images = learner.examples(&Self::draw(inputs, batch, step, key)?, key.at(step));
            learner.dictionary.warm_up(images.view(), step, steps, key.at(step));
            bar.advance(1);
        }
        learner.used = learner.dictionary.used();
        session.record(0, None, |images| learner.error(images))?;
        Ok(learner)
    }

    /// Reads what [`Self::store`] wrote. The dictionary is learned from this many `images`.
    pub fn load(settings: &Cfa, tensors: &Tensors, input: Shape, images: usize) -> Result<Self> {
        let mut dictionary = empty(settings, input, images);
        dictionary.restore(tensors, "", tensors.rows("filters"))?;
        let used = tensors.get("used", tensors.rows("used"))?;
        let used: Vec<usize> = used.iter().map(|&filter| filter as usize).collect();
        if used.is_empty()
            || used.len() > dictionary.len()
            || used.iter().any(|&filter| filter >= dictionary.len())
        {
            return Err(Error::Model("`used` must list some of the filters".into()));
        }
        let preparation = Preparation::load(settings, tensors, input)?;
        let steps = tensors.get("steps", ())?[()] as usize;
        Ok(Self { settings: settings.clone(), preparation, input, dictionary, used, steps })
    }

    /// The same, to learn on among these ranks.
    pub(super) fn among(mut self, ranks: Ranks) -> Self {
        self.dictionary.ranks = ranks;
        self
    }

    pub(super) fn store(&self, tensors: &mut Tensors) {
        self.dictionary.store(tensors, "");
        tensors.set("used", Array1::from_iter(self.used.iter().map(|&filter| filter as f32)));
        tensors.set("steps", arr0(self.steps as f32));
    }

    /// Stores all that a trained layer has. `switches` has one row an image.
    pub(super) fn finish(&self, switches: Array2<f32>, tensors: &mut Tensors) {
        self.store(tensors);
        self.store_coding_step(tensors);
        tensors.set("switches", switches);
    }

    pub(super) fn store_coding_step(&self, tensors: &mut Tensors) {
        let Window { height, width, .. } = self.dictionary.geometry.window;
        let (height, width) =
            (self.input.height.min(NORM_SPAN * height), self.input.width.min(NORM_SPAN * width));
        let norm = self.used_dictionary(Shape { height, width, ..self.input }).squared_norm();
        tensors.set("coding_step", arr0(2.0 * STEP_SHARE / norm));
    }

    /// Says how the layer turned out.
    pub(super) fn report(&self, session: &mut Session) {
        let (used, all) = (self.used.len(), self.dictionary.truncation);
        progress::note(format!("{} uses {used} of its {all} filters", session.name()));
        if session.errors().last().is_some_and(|&error| error > HOPELESS_ERROR) {
            let advice = "if they are not noise, try a larger `size`, or `priors.f = 0.01`";
            progress::note(format!("it explains less than a fifth of its inputs; {advice}"));
        }
    }

    /// [`Self::finish`], with switches that are inferred for some of the images.
    pub(super) fn finish_on(&self, inputs: &dyn Source, tensors: &mut Tensors) -> Result<()> {
        let count = SHOWN_IMAGES.min(2 * self.settings.batch as usize);
        let mut switches = Array2::zeros((0, self.dictionary.len()));
        for part in math::spread(inputs.len(), count).chunks(self.settings.batch as usize) {
            let groups = self.infer(&inputs.fetch(part)?, Key::new(0).at(part[0])).groups;
            switches.append(Axis(0), self.switches(&groups).view()).expect("rows of one length");
        }
        self.finish(switches, tensors);
        Ok(())
    }

    /// The first images' switches, one image a row.
    pub(super) fn switches(&self, groups: &[Group]) -> Array2<f32> {
        let filters = self.dictionary.len();
        let images = groups.iter().flat_map(|group| {
            (0..group.count).map(move |lane| group.switches.slice(s![..filters, lane]))
        });
        let own = Vec::from_iter(images.take(SHOWN_IMAGES).flatten().copied());
        let mut all = self.dictionary.ranks.gather(&own);
        all.truncate(SHOWN_IMAGES * filters);
        Array2::from_shape_vec((all.len() / filters, filters), all).expect("whole rows")
    }

    /// A step's mini-batch. The steps go through all images, in an order that is spread evenly and
    /// takes no memory, before any comes again.
    pub(super) fn draw(
        inputs: &dyn Source,
        batch: usize,
        step: usize,
        order: Key,
    ) -> Result<Images> {
        let (count, batch) = (inputs.len(), batch.min(inputs.len()));
        inputs.fetch(&Vec::from_iter(order.scattered(count, step * batch..(step + 1) * batch)))
    }

    /// What training explains of these inputs: a random part of each, prepared.
    pub(super) fn examples(&self, images: &Images, key: Key) -> Array2<f32> {
        let (whole, shape, mut stream) =
            (images.shape, self.dictionary.geometry.input, key.named("crop").stream());
        let mut bytes = Array2::zeros((images.len(), shape.values()));
        for (image, mut part) in images.bytes.rows().into_iter().zip(bytes.rows_mut()) {
            let y = stream.random_range(0..=whole.height - shape.height);
            let x = stream.random_range(0..=whole.width - shape.width);
            let lines =
                flat(&image)[whole.offset(y as usize, x as usize)..].chunks(whole.row_values());
            for (to, from) in flat_mut(&mut part).chunks_exact_mut(shape.row_values()).zip(lines) {
                to.copy_from_slice(&from[..to.len()]);
            }
        }
        let mut rows = self.preparation.apply(&Images { shape, bytes });
        if shape != whole {
            rows *= &self.fade();
        }
        rows
    }

    /// Falls to zero toward the edges that cropping has cut. Few positions reach those, so filters
    /// would otherwise move off centre to explain them.
    fn fade(&self) -> Array1<f32> {
        let Geometry { input, window, .. } = *self.dictionary.geometry;
        let ramp = |place: usize, side: u32, whole: u32, size: u32| {
            let depth = place.min(side as usize - 1 - place) as f32 + 0.5;
            if side == whole { 1.0 } else { (2.0 * depth / size as f32).min(1.0) }
        };
        Array1::from_shape_fn(input.values(), |index| {
            let (y, x) =
                (index / input.row_values(), index % input.row_values() / input.channels as usize);
            ramp(y, input.height, self.input.height, window.height)
                * ramp(x, input.width, self.input.width, window.width)
        })
    }

    /// The variational posterior of [`Self::examples`].
    pub(super) fn infer(&self, images: &Images, key: Key) -> Posterior {
        Posterior::infer(&self.dictionary, self.examples(images, key).view())
    }

    /// The used filters, at unit length, on inputs of this shape.
    pub fn used_dictionary(&self, input: Shape) -> Dictionary {
        let geometry = Arc::new(Geometry::new(input, self.dictionary.geometry.window));
        let mut dictionary =
            Dictionary { geometry, ranks: Ranks::ALONE, ..self.dictionary.select(&self.used) };
        for mut filter in dictionary.filters.rows_mut() {
            normalize(flat_mut(&mut filter));
        }
        dictionary
    }

    /// The mean squared residual of examples.
    pub(super) fn mean_squared_error(&self, groups: &[Group]) -> f32 {
        let Dictionary { ranks, geometry, .. } = &self.dictionary;
        let values = count_images(groups, *ranks) * geometry.input.values();
        (squared_error(groups, *ranks) / values as f64) as f32
    }

    /// Whole inputs as the model sees them, and their variational posterior under the used filters.
    pub fn explain(&self, images: &Images) -> Result<(Array2<f32>, Vec<Group>)> {
        let (rows, posterior) = self.posterior(&self.used_dictionary(self.input), images)?;
        Ok((rows, posterior.groups))
    }

    /// Each whole input's lower bound, under that posterior.
    pub(super) fn evidence(&self, images: &Images) -> Result<Array1<f64>> {
        let dictionary = self.used_dictionary(self.input);
        Ok(self.posterior(&dictionary, images)?.1.evidence(&dictionary))
    }

    fn posterior(&self, used: &Dictionary, images: &Images) -> Result<(Array2<f32>, Posterior)> {
        let bytes =
            self.settings.weight_bytes(self.input) * images.len().next_multiple_of(16) as u64;
        Error::check_limit("bytes of weights for whole images", bytes, MAX_WEIGHT_BYTES)?;
        let rows = self.preparation.apply(images);
        let posterior = Posterior::infer(used, rows.view());
        Ok((rows, posterior))
    }

    /// The root of the squared residuals over the squared images, under that posterior.
    pub(super) fn error(&self, images: &Images) -> Result<f32> {
        let (mut residuals, mut total) = (0.0, f64::MIN_POSITIVE);
        for part in math::split(images.len(), 32) {
            let (rows, groups) = self.explain(&images.select(&Vec::from_iter(part)))?;
            residuals += squared_error(&groups, Ranks::ALONE);
            total += f64::from(rows.pow2().sum());
        }
        Ok((residuals / total).sqrt() as f32)
    }
}

fn squared_error(groups: &[Group], ranks: Ranks) -> f64 {
    sum_over_groups(groups, ranks, |group| group.squared_errors().sum().into())
}

fn empty(settings: &Cfa, input: Shape, images: usize) -> Dictionary {
    let geometry = Arc::new(Geometry::new(settings.cropped(input), settings.window(input)));
    Dictionary::empty(
        geometry,
        settings.priors,
        settings.filters as usize,
        images,
        settings.rounds as usize,
    )
}

impl Dictionary {
    pub(super) fn store(&self, tensors: &mut Tensors, prefix: &str) {
        tensors.set(&format!("{prefix}filters"), self.filters.clone());
        tensors.set(&format!("{prefix}precisions"), self.precisions.clone());
        tensors.set(&format!("{prefix}usage"), self.usage.clone());
        tensors.set(&format!("{prefix}energy"), self.energy.clone());
    }

    pub(super) fn restore(
        &mut self,
        tensors: &Tensors,
        prefix: &str,
        filters: usize,
    ) -> Result<()> {
        let shape = (filters.min(self.truncation), self.geometry.taps.len());
        self.filters = tensors.get(&format!("{prefix}filters"), shape)?.to_owned();
        self.precisions = tensors.get(&format!("{prefix}precisions"), shape)?.to_owned();
        self.usage =
            tensors.get(&format!("{prefix}usage"), shape.0)?.mapv(|share| share.clamp(0.0, 1.0));
        self.energy = tensors.get(&format!("{prefix}energy"), shape.0)?.to_owned();
        Ok(())
    }
}
