//! The kinds of layer that a recipe can name. Each is one module that implements [`Kind`].

pub mod cfa;
pub mod patch_rbm;
pub mod pixels;
pub mod rbm;
mod sliding;

use std::fmt::{Debug, Display};
use std::ops::RangeBounds;

use ndarray::Array1;
use rayon::prelude::*;
use retinula_kernel::Shape;
use retinula_kernel::format::MAX_VALUES;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize};

use crate::data::{Images, Source};
use crate::model::Layer;
use crate::network::Stage;
use crate::progress::Bar;
use crate::train::Session;
use crate::{Error, Result, math};

/// The most weights in a layer.
pub const MAX_WEIGHTS: u64 = 1 << 30;

/// A kind of layer. The implementing type holds the recipe's keys.
pub trait Kind {
    /// Fills in and checks the keys that depend on the layer below, which comes with its input.
    fn follow(&mut self, _below: Option<(&Settings, Shape)>) -> Result<()> {
        Ok(())
    }

    /// Fills in the defaults that depend on the data or on other keys.
    fn complete(&mut self, input: Shape, images: usize);

    /// Checks the keys against their ranges and the input, and gives the output's shape.
    fn check(&self, input: Shape) -> Result<Shape>;

    /// The most of the kernel's layers that this one makes.
    fn steps(&self) -> usize {
        2
    }

    /// Whether its outputs have no natural bound, so that they need calibration.
    fn has_ranges(&self) -> bool {
        true
    }

    /// Whether training changes the layers below too.
    fn trains_those_below(&self) -> bool {
        false
    }

    /// Whether training only fetches mini-batches, so that little is gained by holding its inputs in memory.
    fn streams(&self) -> bool {
        false
    }

    /// Trains the session's layer on the outputs of the layer below, from where it has got to.
    fn train(&self, inputs: &dyn Source, session: &mut Session) -> Result<()>;

    /// Takes the session's trained layer through one pass over new inputs.
    fn update(&self, _inputs: &Images, session: &mut Session) -> Result<()> {
        Err(Error::Setting(format!("{} cannot learn on", session.name())))
    }

    /// What the trained layer computes.
    fn stages(&self, layer: &Layer, input: Shape) -> Result<Vec<Stage>>;

    /// How well the trained layer models each input, whatever the others are. Higher is likelier.
    fn scores(&self, layer: &Layer, _inputs: &Images) -> Result<Array1<f64>> {
        Err(Error::Setting(format!("a `{}` layer gives no scores", layer.settings.name())))
    }
}

/// Lists the kinds, each with its name in recipes.
macro_rules! kinds {
    ($($name:literal => $module:ident::$kind:ident,)*) => {
        /// The keys of one `[[layer]]`.
        #[derive(Clone, Debug, PartialEq, Serialize)]
        #[serde(tag = "kind")]
        pub enum Settings {
            $(
                #[doc = concat!("`kind = \"", $name, "\"`")]
                #[serde(rename = $name)]
                $kind($module::$kind),
            )*
        }

        impl Settings {
            /// Every value of `kind`.
            pub const NAMES: &[&str] = &[$($name),*];

            /// The value of `kind`.
            pub fn name(&self) -> &'static str {
                match self { $(Self::$kind(_) => $name,)* }
            }

            /// The layer's behaviour.
            pub fn kind(&self) -> &dyn Kind {
                match self { $(Self::$kind(kind) => kind,)* }
            }

            pub(crate) fn kind_mut(&mut self) -> &mut dyn Kind {
                match self { $(Self::$kind(kind) => kind,)* }
            }

            /// Reads the other keys of a layer, or gives `None` if the kind is unknown.
            pub(crate) fn of_kind<'de, D: Deserializer<'de>>(
                name: &str,
                keys: D,
            ) -> Result<Option<Self>, D::Error> {
                Ok(match name {
                    $($name => Some(Self::$kind(Deserialize::deserialize(keys)?)),)*
                    _ => None,
                })
            }
        }
    };
}

kinds! {
    "rbm" => rbm::Rbm,
    "patch-rbm" => patch_rbm::PatchRbm,
    "cfa" => cfa::Cfa,
    "pixels" => pixels::Pixels,
}

/// From a model's JSON. Serde's tagged enums would take a number with an exponent for a map, since a
/// dependency turns on `serde_json`'s arbitrary precision.
impl<'de> Deserialize<'de> for Settings {
    fn deserialize<D: Deserializer<'de>>(keys: D) -> Result<Self, D::Error> {
        let mut keys = serde_json::Map::deserialize(keys)?;
        let kind = keys.shift_remove("kind").ok_or(D::Error::missing_field("kind"))?;
        let kind = kind.as_str().unwrap_or_default();
        let settings = Self::of_kind(kind, keys).map_err(D::Error::custom)?;
        settings.ok_or(D::Error::unknown_variant(kind, Self::NAMES))
    }
}

impl Settings {
    /// [`Kind::check`] for the layer at `index`, which errors name.
    pub(crate) fn output(&self, index: usize, input: Shape) -> Result<Shape> {
        let checked = self.kind().check(input).and_then(|output| {
            let values = output.pixels() as u64 * u64::from(output.channels);
            Error::check_limit("outputs", values, MAX_VALUES.into()).map(|()| output)
        });
        checked.map_err(|error| self.blame(index, error))
    }

    /// An error in the keys of the layer at `index`.
    pub(crate) fn blame(&self, index: usize, error: Error) -> Error {
        Error::Layer { index, kind: self.name(), problem: error.to_string() }
    }
}

/// The scores of all inputs, from tasks that each take this many.
fn score_in_parts(
    inputs: &Images,
    size: usize,
    score: impl Fn(&Images) -> Result<Array1<f64>> + Sync,
) -> Result<Array1<f64>> {
    let bar = Bar::new("scoring", inputs.len());
    let parts = math::split(inputs.len(), size).into_par_iter().map(|part| {
        bar.advance(part.len());
        score(&inputs.select(&Vec::from_iter(part)))
    });
    Ok(parts.collect::<Result<Vec<_>>>()?.into_iter().flatten().collect())
}

/// Fails unless a key's value lies in a range, which `expected` puts into words.
pub(crate) fn require<T: PartialOrd + Display + Debug>(
    key: &str,
    value: T,
    range: impl RangeBounds<T>,
    expected: &str,
) -> Result<()> {
    if range.contains(&value) {
        return Ok(());
    }
    Err(Error::Recipe(format!("`{key}` is {value}, but must be {expected}")))
}

/// [`require`] for a finite number above zero.
pub(crate) fn require_positive(key: &str, value: f32) -> Result<()> {
    require(key, value, f32::MIN_POSITIVE..=f32::MAX, "above 0")
}
