//! How ranks share one RBM (Krizhevsky 2009, chapter 4), and what they tell each other in a step.

use std::ops::Range;

use bytemuck::Pod;
use rayon::prelude::*;

use super::Floats;
use super::values::Values;
use crate::math::fixed::ROWS;
use crate::math::simd;
use crate::ranks::{Purpose, Ranks};

/// How often the ranks hold each weight of an `rbm` layer. Both ways give the same model.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Holding {
    /// With its hidden unit. The ranks exchange partial sums, and repeat no work
    Once,
    /// With its visible unit too. The ranks exchange only the units' values
    Twice,
}

/// What each rank takes a share of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Division {
    /// The panels and the bands.
    Units(Holding),
    /// Each batch. All ranks have all weights.
    Examples,
}

#[derive(Clone, Copy)]
pub struct Team {
    pub ranks: Ranks,
    pub division: Division,
}

/// A piece of work on all panels, or on all bands.
pub enum Stage<'a, T> {
    /// For each of these parts, given its index.
    Each(Range<usize>, &'a (dyn Fn(usize, &mut T) + Sync)),
    /// Between the ranks, if the flag is set and there are several.
    Exchange(bool, &'a (dyn Fn(&mut [T]) + Sync)),
}

impl Team {
    pub const ALONE: Self = Self { ranks: Ranks::ALONE, division: Division::Units(Holding::Once) };

    pub fn holds(self, holding: Holding) -> bool {
        self.division == Division::Units(holding)
    }

    pub fn splits_examples(self) -> bool {
        self.division == Division::Examples
    }

    /// The ranks among which the units are shared out.
    pub fn owners(self) -> Ranks {
        if self.splits_examples() { Ranks::ALONE } else { self.ranks }
    }

    /// This rank's among so many panels or bands.
    pub fn own(self, parts: usize) -> Range<usize> {
        self.owners().share(parts, 1)
    }

    /// This rank's rows of a batch, which may have fewer than a `full` one.
    pub fn examples(self, full: usize, rows: usize) -> Range<usize> {
        let own = if self.splits_examples() { self.ranks.share(full, ROWS) } else { 0..rows };
        own.start.min(rows)..own.end.min(rows)
    }

    /// Does the stages in order. Between exchanges, a thread takes each part through all of them.
    pub fn run<T: Send>(self, parts: &mut [T], stages: &[Stage<T>]) {
        let is_due = |stage: &&Stage<T>| match stage {
            Stage::Each(which, _) => !which.is_empty(),
            Stage::Exchange(is_due, _) => *is_due && !self.ranks.is_alone(),
        };
        let stages = Vec::from_iter(stages.iter().filter(is_due));
        for run in stages.chunk_by(|a, b| matches!((a, b), (Stage::Each(..), Stage::Each(..)))) {
            if let Stage::Exchange(_, exchange) = run[0] {
                exchange(parts);
                continue;
            }
            parts.par_iter_mut().enumerate().for_each(|(index, part)| {
                for stage in run {
                    if let Stage::Each(which, work) = stage
                        && which.contains(&index)
                    {
                        work(index, part);
                    }
                }
            });
        }
    }

    /// Gives all ranks the binary states that each part's owner has drawn.
    pub(super) fn tell_states<'v>(
        self,
        parts: impl Iterator<Item = &'v mut Values>,
        examples: usize,
    ) {
        let read = |values: &mut Values, message: &mut &[u16]| values.read_bits(examples, message);
        self.tell(Purpose::States, parts, Values::write_bits, read);
    }

    /// Gives all ranks the bytes that each part's owner has rounded its values to.
    pub(super) fn tell_rounded<'v>(
        self,
        purpose: Purpose,
        parts: impl Iterator<Item = &'v mut Values>,
    ) {
        let write = |values: &Values, message: &mut _| values.rounded.write_to(message);
        self.tell(purpose, parts, write, |values, message| values.rounded.read_from(message));
    }

    /// Gives all ranks the parameters that each part's owner has learned.
    pub fn tell_floats<'v>(self, parts: impl Iterator<Item = &'v mut Floats>) {
        let write = |floats: &Floats, message: &mut Vec<f32>| message.extend_from_slice(floats);
        self.tell(Purpose::Sums, parts, write, |floats, message| {
            let theirs = message.split_off(..floats.len()).expect("a value for each unit");
            floats.copy_from_slice(theirs);
        });
    }

    fn tell<'v, T: 'v, W: Pod>(
        self,
        purpose: Purpose,
        parts: impl Iterator<Item = &'v mut T>,
        write: impl Fn(&T, &mut Vec<W>),
        read: impl Fn(&mut T, &mut &[W]),
    ) {
        let (ranks, mut parts) = (self.ranks.sending(purpose), Vec::from_iter(parts));
        let (count, mut own) = (parts.len(), Vec::new());
        parts[self.own(count)].iter().for_each(|values| write(values, &mut own));
        for (rank, message) in ranks.others().zip(ranks.exchange(&vec![&own; ranks.count() - 1])) {
            let mut rest = &message[..];
            parts[ranks.share_of(rank, count, 1)].iter_mut().for_each(|part| read(part, &mut rest));
        }
    }

    /// Adds all ranks' floats for each part to those of its owner.
    pub(super) fn add_at_owners<'v>(self, parts: impl Iterator<Item = &'v mut Values>) {
        let mut parts = Vec::from_iter(parts.map(|values| &mut values.floats[..]));
        let count = parts.len();
        let message = |rank| parts[self.ranks.share_of(rank, count, 1)].concat();
        for message in self.ranks.exchange(&Vec::from_iter(self.ranks.others().map(message))) {
            let mut rest = &message[..];
            for sums in &mut parts[self.own(count)] {
                let theirs = rest.split_off(..sums.len()).expect("a sum for each");
                simd::update(sums, theirs, |sum, theirs| *sum += theirs);
            }
        }
    }

    /// Gives values the scale that the whole batch would give them.
    pub(super) fn agree_on_largest<'v>(self, parts: impl Iterator<Item = &'v mut Values>) {
        let largest = parts.map(|values| std::slice::from_mut(&mut values.largest));
        // As bits, a NaN is the largest.
        self.combine(largest, |a, b| f32::from_bits(a.to_bits().max(b.to_bits())));
    }

    /// [`Ranks::combine`] for several arrays in one message.
    pub fn combine<'v, V: Pod>(
        self,
        arrays: impl Iterator<Item = &'v mut [V]>,
        rule: impl Fn(V, V) -> V,
    ) {
        let arrays = Vec::from_iter(arrays);
        let mut all = arrays.concat();
        self.ranks.combine(&mut all, rule);
        let mut rest = &all[..];
        for array in arrays {
            array.copy_from_slice(rest.split_off(..array.len()).expect("all arrays"));
        }
    }
}
