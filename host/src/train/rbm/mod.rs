//! One step of contrastive divergence (Krizhevsky 2009, section 1.4), on all threads and ranks.
//!
//! Gaussian units work on `v / σ`, for which equation 1.8 has unit variance. Binary units reach the
//! hidden ones less their mean, without which a bright, steady background makes the steps overshoot.
//!
//! The hidden units are split into panels and the visible ones into bands, by their numbers alone.
//! The weights between a panel and a band are a block that stays in cache from its gradient to its
//! rounding. Weights are floats, and the products run on bytes. Those are rounded at random in each
//! step, which adds a little to the noise of sampling and no bias. Padding units never turn on.
//!
//! A step is a list of stages, with the exchanges that each [`Division`] needs between them. Every sum
//! that crosses ranks is exact, and every draw is keyed by its place, so all divisions give the same bits.

mod band;
mod choice;
mod matrix;
mod panel;
mod state;
mod team;
mod values;

use std::ops::Range;

use half::bf16;
use ndarray::Array2;
use rayon::prelude::*;

use self::band::Band;
use self::matrix::Matrix;
use self::panel::Panel;
use self::team::Stage::{Each, Exchange};
pub use self::team::{Division, Holding, Team};
use self::values::Values;
use super::cd::{Schedule, Visible};
use crate::math::fixed::{COLUMNS, Rounding};
use crate::math::random::Key;
use crate::math::simd;
use crate::ranks::Purpose;

/// The most units in a panel or a band.
const MOST_UNITS: usize = 128;
/// Up to this many units, the parts are half as large, so that more threads have work.
const FEW_UNITS: usize = 512;

type Floats = simd::Buffer<f32>;

/// An RBM in training. Each rank has all panels and bands, but keeps only its own up to date.
pub struct Rbm<'a> {
    schedule: &'a Schedule,
    team: Team,
    weights: Matrix<f32>,
    /// What momentum will add to the weights' next step.
    velocity: Matrix<bf16>,
    panels: Vec<Panel>,
    bands: Vec<Band>,
}

impl<'a> Rbm<'a> {
    /// Rounds the weights afresh, so that what follows depends on nothing that is not stored.
    pub fn round(&mut self, key: Key) {
        let panels = self.panels.par_iter_mut().zip(self.weights.panels_mut());
        panels
            .enumerate()
            .for_each(|(index, (panel, weights))| panel.round(weights, &self.bands, key.at(index)));
    }

    /// Whether all parameters are of a size that training can go on from.
    pub fn is_finite(&self) -> bool {
        let biases = self.panels.iter().map(|panel| &panel.bias);
        let mut biases = biases.chain(self.bands.iter().map(|band| &band.bias));
        self.team.ranks.all(
            biases.all(|bias| simd::largest(&bias.now) < 1e6)
                && self.panels.iter().all(|panel| panel.weights_are_under(1e6)),
        )
    }

    /// Whether the error has stopped being a number.
    pub fn is_erratic(&self) -> bool {
        !self.team.ranks.all(self.bands.iter().all(|band| band.error.is_finite()))
    }

    /// The examples' squared reconstruction error since the last call.
    pub fn take_error(&mut self) -> f64 {
        let own = self.team.own(self.bands.len());
        let errors = self.bands[own].iter_mut().map(|band| std::mem::take(&mut band.error));
        self.team.owners().gather(&Vec::from_iter(errors)).iter().sum()
    }

    /// The share of hidden units that are fully on for all of these examples, or fully off. Each rank
    /// gives all the examples.
    pub fn stuck_share(&mut self, rows: &Array2<f32>, key: Key) -> f32 {
        let team = Team { ranks: self.team.owners(), ..self.team };
        self.look(rows, Step { team, ..Step::alone(self.schedule, rows.nrows()) }, key);
        let stuck = self.panels[team.own(self.panels.len())].iter().map(Panel::stuck_units);
        team.ranks.gather(&[stuck.sum::<usize>()]).iter().sum::<usize>() as f32
            / self.schedule.hidden as f32
    }

    /// Counts the hidden units' activity on this rank's rows of a batch, without learning from them.
    pub fn watch(&mut self, rows: &Array2<f32>, batch: usize, key: Key) {
        self.look(rows, self.step_on(batch, 0.0), key);
    }

    /// Moves the hidden units' centres to their mean activity since the last call. The visible biases make
    /// up for that, so the distribution stays the same.
    pub fn recentre(&mut self) {
        let Self { team, weights, panels, bands, .. } = self;
        if team.splits_examples() {
            team.combine(panels.iter_mut().map(|panel| &mut panel.activity.0[..]), |a, b| a + b);
        }
        let (own, weights) = (team.own(panels.len()), weights.panels_mut());
        let own = panels[own.clone()].par_iter_mut().zip(&weights[own]);
        let own: Vec<f32> =
            own.flat_map_iter(|(panel, weights)| panel.recentred(weights)).collect();
        let (all, visible) = (team.owners().gather(&own), bands.iter().map(Band::width).sum());
        let mut rest = &all[..];
        for panel in panels {
            let mut next = |count: usize| rest.split_off(..count).expect("the moves of each panel");
            let (centre, shifts) = (next(panel.width()), next(visible));
            panel.centre.copy_from_slice(centre);
            for band in &mut *bands {
                simd::update(&mut band.bias.now, &shifts[band.units.clone()], |bias, shift| {
                    *bias += shift
                });
            }
        }
    }

    /// Learns from a batch of so many examples, at this rate. `rows` are this rank's, in the data's units.
    pub fn step(&mut self, rows: &Array2<f32>, batch: usize, learning_rate: f32, key: Key) {
        let (step, last) = (self.step_on(batch, learning_rate), self.schedule.steps as usize);
        self.take_data(rows, step, key.at(0).at(0));
        for round in 1..=last {
            let up = if round == 1 { key.at(0).at(1) } else { key.at(2 * round - 1) };
            self.go_up(step, round == 1, up);
            let pass = Pass {
                states: |panel| &panel.states,
                compares: round == 1,
                is_last: round == last,
            };
            if round == 1 && self.schedule.persistent {
                self.come_down(step, Pass { is_last: false, ..pass }, None);
                let chains = Pass { states: |panel| &panel.chain_states, compares: false, ..pass };
                self.come_down(step, chains, Some(key.at(2)));
            } else {
                self.come_down(step, pass, Some(key.at(2 * round)));
            }
        }
        self.learn(step, key.at(usize::MAX));
    }

    fn step_on(&self, batch: usize, learning_rate: f32) -> Step<'a> {
        let (Self { schedule, team, .. }, own) =
            (self, self.team.examples(self.schedule.batch, batch));
        Step { schedule, team: *team, batch, first: own.start, examples: own.len(), learning_rate }
    }

    /// Gives this rank's hidden units their probabilities for some examples.
    fn look(&mut self, rows: &Array2<f32>, step: Step, key: Key) {
        self.take_data(rows, step, key.at(0));
        let own = step.team.own(self.panels.len());
        self.panels[own].par_iter_mut().for_each(|panel| panel.see(step, &self.bands));
    }

    fn take_data(&mut self, rows: &Array2<f32>, step: Step, key: Key) {
        let (team, all) = (step.team, 0..self.bands.len());
        team.run(
            &mut self.bands,
            &[
                Each(all.clone(), &|_, band| band.take(rows)),
                Exchange(team.splits_examples(), &|bands| {
                    team.agree_on_largest(bands.iter_mut().map(|band| &mut band.data))
                }),
                Each(all, &|index, band| {
                    band.data.round(step, Rounding::left, key.at(index));
                    band.data.lay_out();
                }),
            ],
        );
    }

    /// Draws the hidden states: first from the data, and then from where the chains are.
    fn go_up(&mut self, step: Step, is_first: bool, key: Key) {
        let Self { team, panels, bands, .. } = self;
        let (own, is_twice) = (team.own(panels.len()), team.holds(Holding::Twice));
        let holders = if is_twice { 0..panels.len() } else { own.clone() };
        team.run(
            panels,
            &[
                Each(own, &|index, panel| match is_first {
                    true => {
                        panel.see(step, bands);
                        panel.draw(step, key.at(index).at(0));
                    }
                    false => panel.go_on(step, bands, key.at(index).at(0)),
                }),
                Exchange(is_twice, &|panels| {
                    team.tell_states(
                        panels.iter_mut().map(|panel| &mut panel.states),
                        step.examples,
                    )
                }),
                Exchange(is_twice && is_first && step.schedule.persistent, &|panels| {
                    team.tell_states(
                        panels.iter_mut().map(|panel| &mut panel.chain_states),
                        step.examples,
                    )
                }),
                Each(holders, &|index, panel| panel.round_states(step, is_first, key.at(index))),
            ],
        );
    }

    /// Finds the visible units' means and, given a key, draws them.
    fn come_down(&mut self, step: Step, pass: Pass, key: Option<Key>) {
        let Self { team, panels, bands, .. } = self;
        let (all, own, by_examples) =
            (0..bands.len(), team.own(bands.len()), team.splits_examples());
        let summed = if team.holds(Holding::Once) { all.clone() } else { own.clone() };
        // From bits every rank makes the same bytes. Gaussian units travel as those.
        let rounded = if step.is_binary() { all.clone() } else { own.clone() };
        let learning = if pass.is_last { own.clone() } else { 0..0 };
        let draws = |index, branch| key.expect("a pass that draws").at(index).at(branch);
        fn models(bands: &mut [Band]) -> impl Iterator<Item = &mut Values> {
            bands.iter_mut().map(|band| &mut band.model)
        }
        let stages = [
            Each(summed, &|index, band: &mut Band| {
                band.sum_inputs(step, panels, index, pass.states)
            }),
            Exchange(team.holds(Holding::Once), &|bands| team.add_at_owners(models(bands))),
            Each(own.clone(), &|_, band| band.find_means(step)),
            Each(if pass.compares { own.clone() } else { 0..0 }, &|_, band| band.compare(step)),
            Each(own, &|index, band| band.draw(step, draws(index, 0))),
            Exchange(!by_examples && step.is_binary(), &|bands| {
                team.tell_states(models(bands), step.examples)
            }),
            Each(rounded.clone(), &|_, band| band.settle(step)),
            Exchange(by_examples, &|bands| team.agree_on_largest(models(bands))),
            Each(rounded, &|index, band| band.model.round(step, Rounding::left, draws(index, 1))),
            Exchange(!by_examples && !step.is_binary(), &|bands| {
                team.tell_rounded(Purpose::Values, models(bands))
            }),
            Each(all, &|_, band| band.model.lay_out()),
            Each(learning.clone(), &|_, band| band.sum_gradient()),
            Exchange(by_examples && pass.is_last, &|bands| {
                let sums = bands.iter_mut().flat_map(|band| &mut band.sums);
                team.combine(sums.map(|sums| &mut sums[..]), |a, b| a + b)
            }),
            Each(learning, &|_, band| band.learn(step)),
            // Every rank scales all the data.
            Exchange(!by_examples && pass.is_last && step.schedule.learns_sigma, &|bands| {
                team.tell_floats(bands.iter_mut().map(|band| &mut band.sigma))
            }),
        ];
        let (means, _) = stages.split_at(4);
        team.run(bands, if key.is_some() { &stages } else { means });
    }

    /// Moves the hidden biases, and every weight on each rank that holds it.
    fn learn(&mut self, step: Step, key: Key) {
        let Self { team, weights, velocity, panels, bands, .. } = self;
        let (own, by_examples) = (team.own(panels.len()), team.splits_examples());
        let (is_twice, as_states) = (team.holds(Holding::Twice), step.schedule.samples_hidden);
        let holders = if is_twice { 0..panels.len() } else { own.clone() };
        let rounded = if as_states { holders.clone() } else { own.clone() };
        let matrices = weights.panels_mut().into_iter().zip(velocity.panels_mut());
        team.run(
            &mut Vec::from_iter(panels.iter_mut().zip(matrices)),
            &[
                Each(own.clone(), &|index, (panel, _)| {
                    panel.see_again(step, bands, key.at(index).at(1))
                }),
                Exchange(is_twice && as_states, &|parts| {
                    team.tell_states(parts.iter_mut().map(|part| &mut part.0.model), step.examples)
                }),
                Each(rounded.clone(), &|_, (panel, _)| panel.settle(step)),
                Exchange(by_examples, &|parts| {
                    team.agree_on_largest(
                        parts.iter_mut().flat_map(|(panel, _)| [&mut panel.data, &mut panel.model]),
                    )
                }),
                Each(rounded, &|index, (panel, _)| panel.round_factors(step, key.at(index))),
                Exchange(is_twice && !as_states, &|parts| {
                    team.tell_rounded(
                        Purpose::Weights,
                        parts.iter_mut().map(|part| &mut part.0.data),
                    );
                    team.tell_rounded(
                        Purpose::Weights,
                        parts.iter_mut().map(|part| &mut part.0.model),
                    );
                }),
                Exchange(by_examples, &|parts| {
                    parts.par_iter_mut().for_each(|(panel, _)| panel.find_totals(bands));
                    team.combine(parts.iter_mut().map(|part| &mut part.0.totals[..]), |a, b| a + b);
                    team.combine(parts.iter_mut().map(|part| &mut part.0.sums[..]), |a, b| a + b);
                }),
                Each(own, &|_, (panel, _)| panel.move_biases(step)),
                Each(holders, &|index, (panel, (weights, velocity))| {
                    panel.move_weights(step, bands, (weights, velocity), key.at(index))
                }),
            ],
        );
    }
}

/// What all parts need to know of a step.
#[derive(Clone, Copy)]
struct Step<'a> {
    schedule: &'a Schedule,
    team: Team,
    /// The examples of all ranks.
    batch: usize,
    /// Where this rank's start, and how many they are.
    first: usize,
    examples: usize,
    learning_rate: f32,
}

impl<'a> Step<'a> {
    fn alone(schedule: &'a Schedule, batch: usize) -> Self {
        Self { schedule, team: Team::ALONE, batch, first: 0, examples: batch, learning_rate: 0.0 }
    }

    fn is_binary(self) -> bool {
        self.schedule.visible == Visible::Binary
    }

    /// Where this rank's examples are in a whole batch's rows of this width.
    fn own_values(self, width: usize) -> Range<usize> {
        self.first * width..(self.first + self.examples) * width
    }
}

/// A way down from the hidden units.
#[derive(Clone, Copy)]
struct Pass {
    states: fn(&Panel) -> &Values,
    /// Whether it reconstructs the data.
    compares: bool,
    /// Whether it ends the chains.
    is_last: bool,
}

/// Biases, and what momentum will add to their next step.
struct Bias {
    now: Floats,
    velocity: Floats,
}

impl Bias {
    fn empty() -> Self {
        Self { now: simd::zeros(0), velocity: simd::zeros(0) }
    }

    /// Follows a gradient that is summed over the examples.
    fn advance(&mut self, gradient: &[f64], step: Step) {
        let rate = step.learning_rate / step.batch as f32;
        for ((now, velocity), &gradient) in
            self.now.iter_mut().zip(&mut *self.velocity).zip(gradient)
        {
            let change = *velocity + rate * gradient as f32;
            (*now, *velocity) = (*now + change, kept(change, step.schedule.momentum));
        }
    }
}

/// What momentum keeps of a step. Dropping the last of it keeps it from turning subnormal and slow.
#[inline(always)]
fn kept(change: f32, momentum: f32) -> f32 {
    if change.abs() < 1e-20 { 0.0 } else { momentum * change }
}

/// Splits units into an even number of parts, of which only the last needs padding.
fn parts(units: usize) -> Vec<Range<usize>> {
    let groups = units.div_ceil(COLUMNS);
    let most = if units <= FEW_UNITS { MOST_UNITS / 2 } else { MOST_UNITS };
    let count = units.div_ceil(most).next_multiple_of(2).min(groups);
    let start = |part: usize| (part * groups / count * COLUMNS).min(units);
    (0..count).map(|part| start(part)..start(part + 1)).collect()
}

#[cfg(test)]
mod tests;
