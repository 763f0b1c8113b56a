//! Variational Bayes, batch and online (sections IV-B and IV-C).
//!
//! The posterior is taken to be a product of one factor a variable, with three restrictions:
//!
//! - A filter's mean has unit length. Left free, it shrinks to nothing, since the bound charges for
//!   the uncertainty of each of its many weights.
//! - A switch is certain. Its log-odds add up over a whole map, so they are rarely near zero.
//! - The weights of a filter that is off have a factor of their own, which ignores the image.
//!
//! A weight's variance and the factor of its precision are not stored. They are at their joint
//! optimum, which its mean determines.

use ndarray::{Array1, Array2, ArrayView1, ArrayView2, Axis, Zip, s};
use rayon::prelude::*;
use special::{Beta, Gamma};

use super::convolve::Bank;
use super::group::{Lags, Quadratic, add_up, count_images, update_filters};
use super::spectra::Spectra;
use super::{Dictionary, Group, Priors};
use crate::math::linalg::product;
use crate::math::{flat, flat_mut, simd};

/// The steps toward a filter's optimum on the sphere.
const FILTER_STEPS: usize = 8;

/// Sums over each map of weights, with one row a slot and one column a lane.
pub struct Moments {
    /// Of the squared means.
    squares: Array2<f32>,
    variances: Array2<f32>,
    /// Of the weights' own terms in the bound, less what those are with the filter off.
    priors: Array2<f32>,
}

/// The factors that belong to the images of a batch.
pub struct Posterior {
    pub groups: Vec<Group>,
    /// One a group.
    moments: Vec<Moments>,
}

impl Posterior {
    /// Infers the factors of this rank's share of new images, one a row. Each filter is on until it has
    /// its weights, and is then judged with those.
    pub fn infer(dictionary: &Dictionary, images: ArrayView2<f32>) -> Self {
        Self::infer_all(dictionary, images.slice(s![dictionary.own_images(images.nrows()), ..]))
    }

    /// As [`Self::infer`], for images that are all this rank's.
    pub fn infer_all(dictionary: &Dictionary, images: ArrayView2<f32>) -> Self {
        let bank = Bank::new(dictionary.filters.view());
        let spectra = Spectra::pay_off(&dictionary.geometry, dictionary.len())
            .then(|| Spectra::new(&dictionary.geometry, dictionary.filters.view()));
        let parts = images.axis_chunks_iter(Axis(0), simd::lanes()).into_par_iter();
        let groups = parts.map(|images| {
            crate::workers::check();
            let mut group = Group::new(dictionary, &bank, images);
            (0..dictionary.rounds)
                .find(|&round| group.pursue(dictionary, &bank, spectra.as_ref(), round) == 0);
            group.update_weights(dictionary, &bank);
            let moments = group.update(dictionary, &bank);
            (group, moments)
        });
        let (groups, moments) = groups.unzip();
        Self { groups, moments }
    }

    /// Updates each weight, switch and noise precision of these groups once.
    pub fn refine(dictionary: &Dictionary, mut groups: Vec<Group>) -> Self {
        let bank = Bank::new(dictionary.filters.view());
        let moments = groups.par_iter_mut().map(|group| group.update(dictionary, &bank)).collect();
        Self { groups, moments }
    }

    /// Updates the filters one after another, and their chances, as if all the dictionary's images were
    /// like these. With all images this is the coordinate update of batch VB.
    pub fn learn(&mut self, dictionary: &mut Dictionary) {
        let (prior, precisions) = self.learn_usage(dictionary, 1.0);
        dictionary.precisions = precisions;
        update_filters(dictionary, &mut self.groups, |dictionary, filter, likelihood| {
            let best = best_on_sphere(dictionary.filters.row(filter), likelihood, &prior);
            dictionary.filters.row_mut(filter).assign(&best);
        });
    }

    /// Moves the natural parameters of the filters and their chances by `rate` toward what
    /// [`Self::learn`] would make of each alone: a step along the natural gradient.
    pub fn learn_online(self, dictionary: &mut Dictionary, rate: f32) {
        let (prior, precisions) = self.learn_usage(dictionary, rate);
        let (geometry, lags) = (&*dictionary.geometry, Lags::new(&dictionary.geometry));
        let statistics = lags.statistics(dictionary, &self.groups, 0..dictionary.len());
        let mut targets = dictionary.filters.clone();
        targets.outer_iter_mut().into_par_iter().enumerate().for_each(|(filter, mut target)| {
            let likelihood = lags.likelihood(geometry, flat(&statistics.row(filter)));
            let best = best_on_sphere(target.view(), likelihood, &prior);
            target.assign(&best);
        });
        let (kept, added) = (&dictionary.precisions * (1.0 - rate), precisions * rate);
        dictionary.precisions = &kept + &added;
        targets = (kept * &dictionary.filters + added * targets) / &dictionary.precisions;
        for (mut filter, mut target) in
            dictionary.filters.rows_mut().into_iter().zip(targets.rows_mut())
        {
            if normalize(flat_mut(&mut target)) {
                filter.assign(&target);
            }
        }
    }

    /// Moves the filters' usage and energy by `rate`. Gives these images' share of each tap's prior
    /// precision, and the best precisions for the filters.
    fn learn_usage(&self, dictionary: &mut Dictionary, rate: f32) -> (Array1<f32>, Array2<f32>) {
        let images = count_images(&self.groups, dictionary.ranks) as f32;
        let parts = self.groups.iter().zip(&self.moments).map(
            |(Group { switches, precision, .. }, moments)| {
                let seen = (&moments.squares + &moments.variances) * precision;
                let sums = [switches, &moments.squares, &seen]
                    .map(|values| (values * switches).sum_axis(Axis(1)));
                Vec::from_iter(sums.into_iter().flatten())
            },
        );
        let (parts, mut sums) =
            (Vec::from_iter(parts), Array2::<f32>::zeros((3, dictionary.slots())));
        add_up(flat_mut(&mut sums), &parts, dictionary.ranks);
        let means = sums.slice_move(s![.., ..dictionary.len()]) / images;
        dictionary.usage = &dictionary.usage * (1.0 - rate) + &means.row(0) * rate;
        dictionary.energy = &dictionary.energy * (1.0 - rate) + &means.row(1) * rate;

        let (shape, rates) = dictionary.tap_precisions(dictionary.expected_squares());
        let (prior, all) = (shape / rates, dictionary.images as f32);
        let precisions = Array2::from_shape_fn(dictionary.filters.dim(), |(filter, tap)| {
            all * means[[2, filter]] + prior[tap]
        });
        (prior * (images / all), precisions)
    }

    /// The lower bound on the log-evidence (equation 7), were all the dictionary's images like these.
    pub fn bound(&self, dictionary: &Dictionary) -> f64 {
        let mean = self.image_bounds(dictionary).mean().unwrap_or(0.0);
        mean * dictionary.images as f64 + dictionary.bound()
    }

    /// A lower bound on each image's log-density, given what is known of the filters.
    pub fn evidence(&self, dictionary: &Dictionary) -> Array1<f64> {
        let weights = (dictionary.len() * dictionary.geometry.corners.len()) as f64;
        self.image_bounds(dictionary) + weights * dictionary.idle_bound()
    }

    /// Each image's terms in the bound.
    pub(super) fn image_bounds(&self, dictionary: &Dictionary) -> Array1<f64> {
        let parts = self.groups.iter().zip(&self.moments);
        let own = parts.flat_map(|(group, moments)| group.bounds(dictionary, moments));
        dictionary.ranks.gather(&Vec::from_iter(own)).into()
    }
}

impl Group {
    fn update(&mut self, dictionary: &Dictionary, bank: &Bank) -> Moments {
        self.update_weights(dictionary, bank);
        let moments = self.moments(dictionary);
        self.update_switches(dictionary, &moments);
        let Priors { c, d, .. } = dictionary.priors;
        let shape = c + dictionary.geometry.input.values() as f32 / 2.0;
        self.precision = shape / (self.expected_errors(dictionary, &moments) / 2.0 + d);
        moments
    }

    fn update_weights(&mut self, dictionary: &Dictionary, bank: &Bank) {
        let Priors { e, f, .. } = dictionary.priors;
        let (noise, data) = (&self.switches * &self.precision, self.data_precisions(dictionary));
        let (noise, data) = (flat(&noise), flat(&data));
        dictionary.geometry.sweep(
            bank,
            &mut self.weights,
            &mut self.residual,
            #[inline(always)]
            |means, gains, offsets| {
                let inputs = means.iter().zip(noise).zip(data);
                for ((gain, offset), ((&mean, noise), &data)) in
                    gains.iter_mut().zip(offsets).zip(inputs)
                {
                    *gain = noise * variance(mean, data, e, f);
                    *offset = (*gain - 1.0) * mean;
                }
            },
        );
    }

    fn update_switches(&mut self, dictionary: &Dictionary, moments: &Moments) {
        let rest = &moments.priors - moments.uncertainty(dictionary) * &self.precision / 2.0;
        for filter in 0..dictionary.len() {
            if self.uses(filter) {
                let [on, off] = dictionary.log_chances(filter);
                let was_on = self.switches.row(filter).to_owned();
                self.switch(dictionary, filter, &self.plane(filter), |lane, gain| {
                    was_on[lane] > 0.0 && (on - off) as f32 + gain + rest[[filter, lane]] > 0.0
                });
            }
        }
    }

    /// What the image adds to the precision of each filter's weights.
    fn data_precisions(&self, dictionary: &Dictionary) -> Array2<f32> {
        (dictionary.variances(self.switches.nrows()) + 1.0) * &self.precision
    }

    fn moments(&self, dictionary: &Dictionary) -> Moments {
        let Priors { e, f, .. } = dictionary.priors;
        let data = self.data_precisions(dictionary);
        let [mut variances, mut priors] = [(); 2].map(|()| Array2::zeros(data.dim()));
        let (per_variance, per_rate) = (e / f, (f + f / e / 2.0).recip());
        let sums = (flat_mut(&mut variances), flat_mut(&mut priors));
        simd::vectorize(
            #[inline(always)]
            || {
                for means in self.weights.chunks_exact(data.len()) {
                    let inputs = means.iter().zip(flat(&data));
                    for ((variances, priors), (&mean, &data)) in
                        sums.0.iter_mut().zip(&mut *sums.1).zip(inputs)
                    {
                        let variance = variance(mean, data, e, f);
                        let rate = f + (mean * mean + variance) / 2.0;
                        *variances += variance;
                        *priors += simd::ln(variance * per_variance) / 2.0
                            - (e + 0.5) * simd::ln(rate * per_rate);
                    }
                }
            },
        );
        Moments { squares: self.energies(), variances, priors }
    }

    fn expected_errors(&self, dictionary: &Dictionary, moments: &Moments) -> Array1<f32> {
        self.squared_errors() + (moments.uncertainty(dictionary) * &self.switches).sum_axis(Axis(0))
    }

    fn bounds(&self, dictionary: &Dictionary, moments: &Moments) -> Vec<f64> {
        let Priors { c, d, .. } = dictionary.priors;
        let [c, d, values] = [c.into(), d.into(), dictionary.geometry.input.values() as f64];
        let (shape, errors) = (c + values / 2.0, self.expected_errors(dictionary, moments));
        let log_chances: Vec<_> =
            (0..dictionary.len()).map(|filter| dictionary.log_chances(filter)).collect();
        let of_lane = |lane: usize| {
            let precision = f64::from(self.precision[lane]);
            let noise = gamma_evidence([c, d], [shape, shape / precision]) + shape
                - precision * (d + f64::from(errors[lane]) / 2.0)
                - values / 2.0 * std::f64::consts::TAU.ln();
            let filters = log_chances.iter().enumerate().map(|(filter, &[on, off])| {
                let is_on = self.switches[[filter, lane]] > 0.0;
                if is_on { on + f64::from(moments.priors[[filter, lane]]) } else { off }
            });
            noise + filters.sum::<f64>()
        };
        (0..self.count).map(of_lane).collect()
    }
}

impl Moments {
    /// What the variances of each filter and its weights add to the expected squared residual.
    fn uncertainty(&self, dictionary: &Dictionary) -> Array2<f32> {
        (&self.squares + &self.variances) * dictionary.variances(self.squares.nrows())
            + &self.variances
    }
}

impl Dictionary {
    fn expected_squares(&self) -> Array2<f32> {
        self.filters.pow2() + self.precisions.recip()
    }

    /// The expected logarithms of a filter's chances of being on and off.
    fn log_chances(&self, filter: usize) -> [f64; 2] {
        let [on, off] = self.chance(filter);
        [on, off].map(|count| count.digamma() - (on + off).digamma())
    }

    /// Each slot's summed variances, as a column.
    fn variances(&self, slots: usize) -> Array2<f32> {
        let mut sums = Array2::zeros((slots, 1));
        for (sum, precisions) in sums.iter_mut().zip(self.precisions.rows()) {
            *sum = simd::sum_pairs(flat(&precisions), flat(&precisions), |precision, _| {
                precision.recip()
            });
        }
        sums
    }

    /// The terms of the bound that do not depend on the images.
    pub(super) fn bound(&self) -> f64 {
        let [b, g, h] = [self.priors.b, self.priors.g, self.priors.h].map(f64::from);
        let (shape, rates) = self.tap_precisions(self.expected_squares());
        let taps = rates.iter().map(|&rate| gamma_evidence([g, h], [shape.into(), rate.into()]));
        let entropy =
            self.precisions.iter().map(|&precision| (1.0 - f64::from(precision).ln()) / 2.0);

        let prior = [1.0 / self.truncation as f64, b];
        let chances = (0..self.len()).map(|filter| {
            let ([on, off], logs) = (self.chance(filter), self.log_chances(filter));
            on.ln_beta(off) - (on - prior[0]) * logs[0] - (off - b) * logs[1]
        });
        let dropped =
            (self.truncation - self.len()) as f64 * prior[0].ln_beta(b + self.images as f64);
        let chances = chances.sum::<f64>() + dropped - self.truncation as f64 * prior[0].ln_beta(b);

        let weights = (self.images * self.truncation * self.geometry.corners.len()) as f64;
        taps.sum::<f64>() + entropy.sum::<f64>() + chances + weights * self.idle_bound()
    }

    /// The terms of one weight whose filter is off.
    fn idle_bound(&self) -> f64 {
        let [e, f] = [self.priors.e, self.priors.f].map(f64::from);
        gamma_evidence([e, f], [e + 0.5, f + f / e / 2.0]) + (1.0 + (f / e).ln()) / 2.0
    }
}

/// The variance `v` of a weight for which `1 / v = data + (e + 1/2) / (f + (mean² + v) / 2)`.
#[inline(always)]
fn variance(mean: f32, data: f32, e: f32, f: f32) -> f32 {
    let rate = f + mean * mean / 2.0;
    let linear = data * rate + e;
    2.0 * rate / (linear + (linear * linear + 2.0 * data * rate).sqrt())
}

/// The logarithm of one gamma distribution's normalizer over another's, each a shape and a rate.
fn gamma_evidence(prior: [f64; 2], posterior: [f64; 2]) -> f64 {
    let log_normalizer = |[shape, rate]: [f64; 2]| Gamma::ln_gamma(shape).0 - shape * rate.ln();
    log_normalizer(posterior) - log_normalizer(prior)
}

/// Climbs the likelihood times a prior with these precisions, at unit length. Each step goes to the
/// top of a quadratic that lies below them, so none falls.
fn best_on_sphere(
    start: ArrayView1<f32>,
    likelihood: Quadratic,
    prior: &Array1<f32>,
) -> Array1<f32> {
    let Quadratic { gradient, curvature } = likelihood;
    let rows = curvature
        .rows()
        .into_iter()
        .map(|row| simd::sum_pairs(flat(&row), flat(&row), |a, _| a.abs()));
    let steepest = rows.fold(0.0, f32::max) + simd::largest(flat(prior));
    let mut filter = start.to_owned();
    if curvature[[0, 0]] == 0.0 {
        // No image uses the filter. The prior alone would pull it onto a single tap.
        return filter;
    }
    for _ in 0..FILTER_STEPS {
        let change = (&filter - &start).into_shape_with_order(gradient.dim()).expect("one filter");
        let slope = &gradient - product(curvature.view(), change.view());
        Zip::from(&mut filter).and(flat(&slope)).and(prior).for_each(|value, slope, prior| {
            *value += (slope - prior * *value) / steepest;
        });
        if !normalize(flat_mut(&mut filter)) {
            return start.to_owned();
        }
    }
    filter
}

/// Brings a filter to unit length, unless it has none to speak of.
pub fn normalize(filter: &mut [f32]) -> bool {
    let length = simd::sum_pairs(filter, filter, |a, b| a * b).sqrt();
    let is_possible = length > 1e-6;
    if is_possible {
        simd::change(filter, move |value| value / length);
    }
    is_possible
}
