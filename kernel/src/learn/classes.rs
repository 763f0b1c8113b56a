//! New classes, each kept as the mean of its examples' features.

use core::iter::zip;

use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::basis::{Basis, Point};
use super::{Layout, MOST_WEIGHT, State, blend};
use crate::{Error, Model, Output};

/// Classes that are learned from a few examples, beside those of the model's head.
///
/// The model must come from `retinula export --learning`.
pub struct Classes<'a> {
    model: &'a Model<'a>,
    basis: Basis<'a>,
    state: State<'a>,
}

/// The class that an image is taken for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Match<'a> {
    /// The name of a learned class, or of one of the head's.
    pub name: &'a str,
    /// The squared distance from the nearest class's mean. Lower is more alike.
    pub distance: u32,
}

/// What follows a class's mean and its coordinates.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Class {
    /// The number of examples that the mean counts for.
    weight: U32,
    /// The mean squared distance of an example from the class's true mean.
    variance: U32,
    /// Padded with zeros.
    name: [u8; Classes::MAX_NAME],
}

impl Class {
    fn name(&self) -> &str {
        crate::model::text(&self.name)
    }
}

impl<'a> Classes<'a> {
    /// The most bytes in a name.
    pub const MAX_NAME: usize = 32;
    pub(super) const KIND: u16 = 1;

    /// The length of a buffer that holds this many classes.
    pub fn buffer_bytes(model: &Model, classes: usize) -> Result<usize, Error> {
        Ok(layout(model)?.0.bytes(classes))
    }

    /// Starts with no learned classes. The buffer may start at any address and hold anything.
    pub fn new(model: &'a Model, buffer: &'a mut [u8]) -> Result<Self, Error> {
        let (layout, basis) = layout(model)?;
        Ok(Self { model, basis, state: State::new(model, layout, buffer)? })
    }

    /// Goes on from a buffer that starts with what [`Self::save`] gave. Its length may have changed.
    pub fn restore(model: &'a Model, buffer: &'a mut [u8]) -> Result<Self, Error> {
        // Only a model with a basis can have saved classes.
        let (layout, basis) = layout(model).map_err(|error| match super::kind(buffer) {
            Some(Self::KIND) => Error::OtherModel,
            _ => error,
        })?;
        Ok(Self { model, basis, state: State::restore(model, layout, buffer)? })
    }

    /// All that has been learned, with a checksum: the start of the buffer.
    pub fn save(&mut self) -> &[u8] {
        self.state.save()
    }

    /// The number of examples so far.
    pub fn examples(&self) -> u32 {
        self.state.examples
    }

    /// The names of the learned classes.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.classes().map(|(_, class)| class.name())
    }

    /// Learns from the model's output for one example. The name may be new, learned before, or the head's.
    /// After an error, nothing has changed.
    pub fn learn(&mut self, output: &Output, name: &str) -> Result<(), Error> {
        if !(1..=Self::MAX_NAME).contains(&name.len()) || name.bytes().any(|byte| byte == 0) {
            return Err(Error::BadName);
        }
        let features = self.state.features(output)?;
        let known = self.names().position(|known| known == name);
        let index = known.map_or_else(|| self.state.grow(), Ok)?;
        self.update(index, features, name).ok_or(Error::DamagedState)
    }

    fn update(&mut self, index: usize, features: &[u8], name: &str) -> Option<()> {
        let example = Point { features, coordinates: &self.basis.coordinates(features) };
        let distance = example.distance(self.classes().nth(index)?.0);
        let number = self.state.examples;
        self.state.examples = number.wrapping_add(1);

        let (mean, tail) = self.state.slot(index)?;
        let (coordinates, class) = Class::mut_from_suffix(tail).ok()?;
        let weight = class.weight.get().min(MOST_WEIGHT);
        blend(mean, features, [weight, 1], number);
        zip(coordinates, self.basis.coordinates(mean).as_bytes())
            .for_each(|(to, from)| *to = *from);
        // Welford's update, which the first example has no part in.
        if let Some(share) = class.variance.get().checked_div(weight) {
            class.variance.set(share * (weight - 1) + distance / (weight + 1).max(1));
        }
        class.weight.set((weight + 1).min(MOST_WEIGHT));
        class.name.get_mut(..name.len())?.copy_from_slice(name.as_bytes());
        Some(())
    }

    /// Drops a learned class, and tells whether there was one of that name.
    pub fn forget(&mut self, name: &str) -> bool {
        let Some(index) = self.names().position(|known| known == name) else { return false };
        let size = self.state.layout.slot();
        let later = self.state.parts().1.get_mut(index * size..).unwrap_or_default();
        if size <= later.len() {
            later.copy_within(size.., 0);
        }
        self.state.slots -= 1;
        true
    }

    /// The learned class with the nearest mean. If the mean of one of the head's classes is nearer
    /// still, the head decides.
    pub fn classify(&self, output: &Output) -> Result<Match<'_>, Error> {
        let features = self.state.features(output)?;
        let image = Point { features, coordinates: &self.basis.coordinates(features) };
        let own = output.class().and_then(|class| self.model.class_names().nth(class));
        let own = own.zip(self.basis.means().map(|mean| image.distance(mean)).min());
        let learned = self.classes().map(|(mean, class)| {
            // The mean of a few examples is off the true one, and so seems farther from every image.
            let excess = class.variance.get() / class.weight.get().max(1);
            (class.name(), image.distance(mean).saturating_sub(excess))
        });
        let nearest = own.into_iter().chain(learned).min_by_key(|&(_, distance)| distance);
        nearest.map(|(name, distance)| Match { name, distance }).ok_or(Error::TooFewExamples)
    }

    fn classes(&self) -> impl Iterator<Item = (Point<'_>, &Class)> {
        self.state.view().1.chunks_exact(self.state.layout.slot()).filter_map(|slot| {
            let (mean, rest) = self.basis.point(slot)?;
            Some((mean, Class::ref_from_bytes(rest).ok()?))
        })
    }
}

fn layout<'a>(model: &Model<'a>) -> Result<(Layout, Basis<'a>), Error> {
    let basis = model.basis().ok_or(Error::NoBasis)?;
    let tail = basis.coordinate_bytes() + size_of::<Class>();
    Ok((Layout { kind: Classes::KIND, fixed: 0, tail, features: model.features() }, basis))
}
