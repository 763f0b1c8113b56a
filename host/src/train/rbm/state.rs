//! From an RBM's tensors to its panels and bands, and back.

use std::ops::Range;

use ndarray::{Array1, Array2};

use super::matrix::{Held, Matrix};
use super::team::{Holding, Team};
use super::{Band, Bias, Floats, Panel, Rbm, parts};
use crate::Result;
use crate::math::fixed::COLUMNS;
use crate::math::{flat, flat_mut};
use crate::network::Windows;
use crate::ranks::Purpose;
use crate::tensors::{Share, Tensors};
use crate::train::cd::{Schedule, Visible};

/// A bias that keeps a padding unit off.
const OFF: f32 = -1e5;

impl Team {
    /// This rank's among so many hidden or visible units.
    pub fn own_units(self, units: usize) -> Range<usize> {
        let parts = parts(units);
        let (own, start) =
            (self.own(parts.len()), |at| parts.get(at).map_or(units, |p: &Range<_>| p.start));
        start(own.start)..start(own.end)
    }

    /// The visible units to which this rank holds a panel's weights.
    fn held(self, panel: &Range<usize>, (hidden, visible): (usize, usize)) -> Range<usize> {
        match self.own_units(hidden).contains(&panel.start) {
            true => 0..visible,
            false if self.holds(Holding::Twice) => self.own_units(visible),
            false => 0..0,
        }
    }

    /// Takes what this rank holds of a matrix out of `tensors`. Only the velocity may be missing.
    fn matrix<T: Held>(
        self,
        name: &str,
        shape: (usize, usize),
        tensors: &mut Tensors,
    ) -> Result<Matrix<T>> {
        let (panels, (hidden, visible)) = (parts(shape.0), shape);
        let (own, units) = (self.own(panels.len()), self.own_units(hidden));
        let mut matrix =
            Matrix::zeros(Vec::from_iter(panels.iter().map(|p| (p.clone(), self.held(p, shape)))));
        if name != "weights" && !tensors.has(name) {
            return Ok(matrix);
        }
        if self.holds(Holding::Twice) {
            let (columns, ranks) = (self.own_units(visible), self.ranks.sending(Purpose::Weights));
            let copies = tensors.block(name, shape, (0..hidden, columns), ranks)?;
            matrix.fill(|panel| !own.contains(&panel), 0, &copies);
        }
        let rows =
            tensors.take_rows(name, shape, units.clone(), self.ranks.sending(Purpose::Files))?;
        matrix.fill(|panel| own.contains(&panel), units.start, &rows);
        Ok(matrix)
    }

    /// Completes values of which each rank has filled in its own, and left the rest zero.
    fn merge(self, values: &mut [f32]) {
        let ranks = self.ranks.sending(Purpose::Files);
        ranks.combine(bytemuck::cast_slice_mut(values), |a: u32, b| a | b);
    }

    /// A value for each unit, from the units and values of all parts.
    fn vector<'v>(
        self,
        parts: impl Iterator<Item = (&'v Range<usize>, &'v Floats)>,
    ) -> Array1<f32> {
        let parts = Vec::from_iter(parts);
        let mut all = vec![0.0; parts[parts.len() - 1].0.end];
        for &(units, values) in &parts[self.own(parts.len())] {
            all[units.clone()].copy_from_slice(&values[..units.len()]);
        }
        self.merge(&mut all);
        all.into()
    }
}

impl<'a> Rbm<'a> {
    /// Takes its state out of `tensors`. `centre` is what has been taken off the data. Weights
    /// outside any `windows` stay zero. [`Self::round`] must come next.
    pub fn take(
        schedule: &'a Schedule,
        team: Team,
        centre: &[f32],
        windows: Option<&Windows>,
        tensors: &mut Tensors,
    ) -> Result<Self> {
        let shape @ (hidden, visible) = (schedule.hidden, centre.len());
        let mut vector = |name, length, default| {
            tensors
                .take_if_any(name, length)
                .map(|all| all.unwrap_or(Array1::from_elem(length, default)))
        };
        let sigma = vector("sigma", visible, schedule.sigma)?;
        let visible_bias =
            [vector("visible_bias", visible, 0.0)?, vector("velocity.visible_bias", visible, 0.0)?];
        let hidden_bias =
            [vector("hidden_bias", hidden, 0.0)?, vector("velocity.hidden_bias", hidden, 0.0)?];
        let hidden_centre = vector("hidden_centre", hidden, 0.0)?;
        let chains = tensors.take_if_any("chains", (tensors.rows("chains"), hidden))?;
        let chains = chains.unwrap_or(Array2::zeros((0, hidden)));

        let is_binary = schedule.visible == Visible::Binary;
        let bands = parts(visible).into_iter().map(|units| Band {
            bias: bias(&visible_bias, &units, if is_binary { OFF } else { 0.0 }),
            centre: padded(if is_binary { &centre[units.clone()] } else { &[] }, &units, 0.0),
            sigma: padded(&flat(&sigma)[units.clone()], &units, 1.0),
            ..Band::new(units)
        });
        let bands = Vec::from_iter(bands);
        let panels = parts(hidden).into_iter().map(|units| {
            let chains = chains.rows().into_iter();
            let chains =
                chains.flat_map(|row| padded(&flat(&row)[units.clone()], &units, 0.0).to_vec());
            Panel {
                bias: bias(&hidden_bias, &units, OFF),
                centre: padded(&flat(&hidden_centre)[units.clone()], &units, 0.0),
                chains: Floats::from_iter(0, chains),
                ..Panel::new(units.clone(), team.held(&units, shape), &bands, windows)
            }
        });
        let panels = Vec::from_iter(panels);

        // One at a time, so that at most one matrix is held twice.
        let velocity = team.matrix("velocity.weights", shape, tensors)?;
        let weights = team.matrix("weights", shape, tensors)?;
        Ok(Self { schedule, team, weights, velocity, panels, bands })
    }

    /// Puts back what [`Self::take`] took. Of the two matrices, a rank keeps only its own rows.
    pub fn store(self, tensors: &mut Tensors) {
        if self.schedule.persistent {
            tensors.set("chains", self.chains());
        }
        let Self { schedule, team, weights, velocity, panels, bands } = self;
        let of_bands = |pick: fn(&Band) -> &Floats| {
            team.vector(bands.iter().map(|band| (&band.units, pick(band))))
        };
        let of_panels = |pick: fn(&Panel) -> &Floats| {
            team.vector(panels.iter().map(|panel| (&panel.units, pick(panel))))
        };
        tensors.set("visible_bias", of_bands(|band| &band.bias.now));
        tensors.set("velocity.visible_bias", of_bands(|band| &band.bias.velocity));
        tensors.set("hidden_bias", of_panels(|panel| &panel.bias.now));
        tensors.set("velocity.hidden_bias", of_panels(|panel| &panel.bias.velocity));
        if schedule.learns_sigma {
            tensors.set("sigma", of_bands(|band| &band.sigma));
        }
        if schedule.centering {
            tensors.set("hidden_centre", of_panels(|panel| &panel.centre));
        }
        let (own, visible) = (team.own(panels.len()), bands[bands.len() - 1].units.end);
        let share = Share { first: team.own_units(schedule.hidden).start, total: schedule.hidden };
        drop(panels);
        tensors.set_share("weights", weights.into_rows(own.clone(), visible), share, team.owners());
        tensors.set_share(
            "velocity.weights",
            velocity.into_rows(own, visible),
            share,
            team.owners(),
        );
    }

    /// One row a chain.
    fn chains(&self) -> Array2<f32> {
        let Self { schedule, team, panels, .. } = self;
        let own = &panels[team.own(panels.len())];
        let mut count = [own.first().map_or(0, |panel| panel.chains.len() / panel.width())];
        team.ranks.combine(&mut count, usize::max);
        let mut chains = Array2::zeros((count[0], schedule.hidden));
        for row in team.examples(schedule.batch, count[0]) {
            for Panel { units, chains: states, data, .. } in own {
                let states = &states[row * data.width..][..units.len()];
                flat_mut(&mut chains.row_mut(row))[units.clone()].copy_from_slice(states);
            }
        }
        team.merge(flat_mut(&mut chains));
        chains
    }
}

fn bias([now, velocity]: &[Array1<f32>; 2], units: &Range<usize>, padding: f32) -> Bias {
    let part = |all: &Array1<f32>, padding| padded(&flat(all)[units.clone()], units, padding);
    Bias { now: part(now, padding), velocity: part(velocity, 0.0) }
}

/// Values for some units, padded to whole vectors.
fn padded(values: &[f32], units: &Range<usize>, padding: f32) -> Floats {
    let mut padded = Floats::from_slice(0, values);
    padded.resize(units.len().next_multiple_of(COLUMNS), padding);
    padded
}
