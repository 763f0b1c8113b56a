//! RBMs on windows of an image, merged into one (Krizhevsky 2009, section 2.5).

use std::iter::zip;

use ndarray::{Array1, Array2, Axis};
use retinula_kernel::Shape;
use retinula_kernel::format::Group;

use super::Rbm;
use crate::boltzmann::Machine;
use crate::layers::require;
use crate::math::simd::logistic;
use crate::math::{flat, flat_mut, linalg};
use crate::network::Windows;
use crate::ranks::Purpose;
use crate::recipe::Size;
use crate::tensors::Tensors;
use crate::train::cd::{self, Examples, Learner, Schedule};
use crate::train::{Session, Team};
use crate::{Error, Result};

/// The examples on which the hidden units' mean activity is found.
const ACTIVITY_EXAMPLES: usize = 2000;

/// The report's 8×8, as far as it fits, or half of an input that it would cover.
pub fn default_window(input: Shape) -> Size {
    let parts = if input.height.max(input.width) > 8 { 1 } else { 2 };
    Size::Both(input.height.div_ceil(parts).min(8), input.width.div_ceil(parts).min(8))
}

fn window(settings: &Rbm, input: Shape) -> (u32, u32) {
    settings.window.unwrap_or(default_window(input)).on(input)
}

/// The corners of a grid of windows that covers the image, and of one between its windows.
fn corners(input: Shape, (height, width): (u32, u32)) -> impl Iterator<Item = (u32, u32)> {
    let starts = |side: u32, size: u32, between: u32| {
        let gaps = side.div_ceil(size.max(1)) - 1;
        let start = move |half: u32| {
            u64::from(half) * u64::from(side.saturating_sub(size)) / u64::from(2 * gaps).max(1)
        };
        // Along a side that one window covers, the second grid keeps to that window.
        (between.min(gaps)..=2 * gaps).step_by(2).map(move |half| start(half) as u32)
    };
    [0, 1].into_iter().flat_map(move |between| {
        let lefts = starts(input.width, width, between);
        starts(input.height, height, between)
            .flat_map(move |top| lefts.clone().map(move |left| (top, left)))
    })
}

/// The number of RBMs: one a window, and one for the subsampled image.
pub fn count(settings: &Rbm, input: Shape) -> u32 {
    corners(input, window(settings, input)).count() as u32 + 1
}

pub fn check(settings: &Rbm, input: Shape) -> Result<()> {
    let (height, width) = window(settings, input);
    if input.pixels() == 1 {
        return Err(Error::Recipe(format!(
            "start = \"windows\" needs an image or a signal, but the input is {input}"
        )));
    }
    let fits = (1..=input.height).contains(&height) && (1..=input.width).contains(&width);
    if !fits || (height, width) == (input.height, input.width) {
        let rule =
            format!("at least 1x1 and only a part of the {}x{} input", input.height, input.width);
        return Err(Error::Recipe(format!("`window` is {height}x{width}, but must be {rule}")));
    }
    let count = count(settings, input);
    require("hidden", settings.units(), count.., &format!("at least {count}, one for each window"))
}

/// The hidden units, shared out evenly. The last group sees the whole image.
pub fn windows(settings: &Rbm, input: Shape) -> Windows {
    let (height, width) = window(settings, input);
    let groups = corners(input, (height, width)).map(|(top, left)| Group {
        top,
        left,
        height,
        width,
        units: 0,
    });
    let mut groups = Vec::from_iter(groups.chain(Windows::whole(input, 0).groups));
    let (hidden, count) = (settings.units(), groups.len() as u32);
    for (group, index) in zip(&mut groups, 0..) {
        group.units = hidden / count + u32::from(index < hidden % count);
    }
    Windows { input, groups }
}

/// A map from an image to a window's worth of values, each the mean of some of the image's.
struct Cut {
    /// For each value under the group's window: its place in the image and in the result.
    links: Vec<(usize, usize)>,
    /// One over the number of links to each result.
    shares: Vec<f32>,
}

impl Cut {
    fn new(windows: &Windows, group: Group, (height, width): (u32, u32)) -> Self {
        let channels = windows.input.channels as usize;
        let [rows, columns, height, width] =
            [group.height, group.width, height, width].map(|side| side as usize);
        let targets = ndarray::indices((rows, columns, channels)).into_iter();
        let targets = targets.map(|(y, x, channel)| {
            (y * height / rows * width + x * width / columns) * channels + channel
        });
        let links = Vec::from_iter(zip(windows.values(group), targets));
        let mut counts = vec![0.0f32; height * width * channels];
        links.iter().for_each(|&(_, to)| counts[to] += 1.0);
        Self { links, shares: counts.into_iter().map(f32::recip).collect() }
    }

    fn apply(&self, images: &Array2<f32>) -> Array2<f32> {
        let mut rows = Array2::zeros((images.nrows(), self.shares.len()));
        for (image, mut row) in zip(images.rows(), rows.rows_mut()) {
            let (image, row) = (flat(&image), flat_mut(&mut row));
            self.links.iter().for_each(|&(from, to)| row[to] += self.shares[to] * image[from]);
        }
        rows
    }
}

/// Whether the small RBMs are among the tensors.
pub fn is_pending(tensors: &Tensors) -> bool {
    tensors.has("window0.weights")
}

/// Trains the small RBMs, from where they have got to, and gives the merged one's tensors. Its units
/// respond as they did, and its visible biases keep the mean reconstruction at the data's mean.
pub fn train(
    settings: &Rbm,
    input: Shape,
    mean: &Array1<f32>,
    examples: &impl Examples,
    team: Team,
    session: &mut Session,
) -> Result<Tensors> {
    let (windows, whole, key) =
        (windows(settings, input), settings.schedule(), session.key().named("start"));
    let cuts =
        windows.groups.iter().map(|&group| Cut::new(&windows, group, window(settings, input)));
    let cuts = Vec::from_iter(cuts);
    let learners = zip(&cuts, &windows.groups).enumerate().map(|(index, (cut, group))| {
        let boost = settings.usual_rate(group.units) / settings.usual_rate(settings.units());
        let schedule = Schedule {
            hidden: group.units as usize,
            epochs: settings.merge_after.unwrap_or(0).min(whole.epochs),
            learning_rate: boost * whole.learning_rate,
            learns_sigma: false,
            ..whole.clone()
        };
        let centre = cut.apply(&mean.clone().insert_axis(Axis(0))).remove_axis(Axis(0));
        let view: cd::View = Box::new(|images| cut.apply(images));
        Learner {
            prefix: format!("window{index}."),
            view: Some(view),
            ..Learner::sole(schedule, centre)
        }
    });
    let learners = Vec::from_iter(learners);
    for (index, Learner { prefix, schedule, centre, .. }) in learners.iter().enumerate() {
        if !session.tensors().has(&format!("{prefix}weights")) {
            session.tensors().append(prefix, schedule.random_start(centre, team, key.at(index)));
        }
    }
    cd::train(&learners, examples, team, session)?;
    session.tensors().join(team.ranks.sending(Purpose::Files))?;

    let mut weights = Array2::zeros((whole.hidden, input.values()));
    let mut hidden_bias = Array1::zeros(whole.hidden);
    for ((learner, cut), (_, units)) in zip(&learners, &cuts).zip(windows.numbered()) {
        let own = session.tensors().split_off(&learner.prefix);
        let (small, bias) = Machine::encoder(&learner.schedule, &own, cut.shares.len())?;
        for (unit, (small, &bias)) in zip(units, zip(small.rows(), &bias)) {
            hidden_bias[unit] = bias;
            for &(from, to) in &cut.links {
                weights[[unit, from]] = whole.sigma * cut.shares[to] * small[to];
            }
        }
        if settings.epochs < settings.merge_after {
            session.tensors().append(&learner.prefix, own);
        }
    }
    let mut activity = Array1::zeros(whole.hidden);
    examples.with_first(key.named("examples"), |stretch| {
        let count = stretch.examples.end.min(ACTIVITY_EXAMPLES);
        for part in stretch.first_parts(count) {
            let inputs =
                linalg::par_product((stretch.rows(part) / whole.sigma).view(), weights.t());
            activity +=
                &((inputs + &hidden_bias).mapv_into(logistic).sum_axis(Axis(0)) / count as f32);
        }
        Ok(())
    })?;
    let mut merged = Tensors::default();
    merged.set("visible_bias", whole.resting_bias(mean) - activity.dot(&weights));
    merged.set("weights", weights);
    merged.set("hidden_bias", hidden_bias);
    Ok(merged)
}
