//! Either kind of learner, for a program that is told at run time which it is to be.

use super::{Classes, Normal};
use crate::{Error, Model, Output};

/// What is learned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "protocol", derive(serde::Serialize, serde::Deserialize))]
pub enum Goal {
    /// [`Classes`].
    Classes,
    /// A [`Normal`].
    Normal {
        /// In a million normal images.
        false_alarms: u32,
    },
}

/// A learner for either [`Goal`]. Its methods are those of the two.
#[allow(missing_docs, reason = "each variant and method is explained by its namesake")]
pub enum Learner<'a> {
    Classes(Classes<'a>),
    Normal(Normal<'a>),
}

#[allow(missing_docs, reason = "each variant and method is explained by its namesake")]
impl<'a> Learner<'a> {
    pub fn new(model: &'a Model, buffer: &'a mut [u8], goal: Goal) -> Result<Self, Error> {
        match goal {
            Goal::Classes => Classes::new(model, buffer).map(Self::Classes),
            Goal::Normal { false_alarms } => {
                Normal::new(model, buffer, false_alarms).map(Self::Normal)
            }
        }
    }

    pub fn restore(model: &'a Model, buffer: &'a mut [u8]) -> Result<Self, Error> {
        match super::kind(buffer) {
            Some(Classes::KIND) => Classes::restore(model, buffer).map(Self::Classes),
            _ => Normal::restore(model, buffer).map(Self::Normal),
        }
    }

    pub fn save(&mut self) -> &[u8] {
        match self {
            Self::Classes(classes) => classes.save(),
            Self::Normal(normal) => normal.save(),
        }
    }

    pub fn examples(&self) -> u32 {
        match self {
            Self::Classes(classes) => classes.examples(),
            Self::Normal(normal) => normal.examples(),
        }
    }

    /// A normal takes no notice of the name.
    pub fn learn(&mut self, output: &Output, name: &str) -> Result<(), Error> {
        match self {
            Self::Classes(classes) => classes.learn(output, name),
            Self::Normal(normal) => normal.learn(output),
        }
    }
}
