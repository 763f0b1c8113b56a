//! Recipes: the TOML files that list a model's layers.

mod fault;

use std::path::Path;

use retinula_kernel::Shape;
use serde::{Deserialize, Serialize};
use toml::Spanned;
use toml::de::{DeTable, DeValue, ValueDeserializer};

use self::fault::{Fault, quoted};
use crate::data::{Sizing, Target};
use crate::features::Features;
use crate::layers::{Settings, patch_rbm, rbm};
use crate::{Error, Result, bundle, files};

/// How images are resized for the default recipe, which works on at most 96×96 pixels.
pub const DEFAULT_SIZING: Sizing = Sizing { target: Target::AtMost(96 * 96), pad: false };

/// What to train.
#[derive(Clone, Debug, PartialEq)]
pub struct Recipe {
    /// The size of the tiles that training cuts images into, if the recipe states one.
    pub tile: Option<Size>,
    /// The size that images are brought to, if the recipe states one.
    pub size: Option<Size>,
    /// Whether images are padded to their size, and not stretched.
    pub pad: bool,
    /// The layers, bottom first.
    pub layers: Vec<Settings>,
    /// The features, if they are not the last layer's output as it is.
    pub features: Option<Features>,
}

/// A height and a width, written as `6` or `[5, 7]`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged, expecting = "expected a whole number, or two as [height, width]")]
pub enum Size {
    /// The same both ways, except along a side of the input that is one pixel long.
    Square(u32),
    /// Height and width.
    Both(u32, u32),
}

impl Size {
    /// The height and width on this input.
    pub fn on(self, input: Shape) -> (u32, u32) {
        match self {
            Self::Square(side) => {
                let along = |length| if length == 1 { side.min(1) } else { side };
                (along(input.height), along(input.width))
            }
            Self::Both(height, width) => (height, width),
        }
    }
}

impl Recipe {
    /// The recipe that `train` uses when none is given.
    pub fn default_for(input: Shape) -> Self {
        let patches = patch_rbm::PatchRbm::default_for(input).map(Settings::PatchRbm);
        let layer = patches.unwrap_or_else(|| Settings::Rbm(rbm::Rbm::for_few_values()));
        Self { tile: None, size: None, pad: false, layers: vec![layer], features: None }
    }

    /// The size that training brings images to, unless the user gives one.
    pub fn sizing(&self) -> Sizing {
        let target = match self.size {
            None => Target::AtMost(usize::MAX),
            Some(Size::Square(side)) => Target::Size(side, side),
            Some(Size::Both(height, width)) => Target::Size(height, width),
        };
        Sizing { target, pad: self.pad }
    }

    /// Whether the first layer only fetches mini-batches.
    pub fn streams(&self) -> bool {
        self.layers.first().is_some_and(|layer| layer.kind().streams())
    }

    /// The built-in recipes' names and texts.
    pub fn built_in() -> impl Iterator<Item = (&'static str, &'static str)> {
        bundle::FILES.iter().filter_map(|&(path, text)| {
            Some((path.strip_prefix("models/recipes/")?.strip_suffix(".toml")?, text))
        })
    }

    /// Reads a file or, if there is none of that name, a built-in recipe.
    pub fn find(name: &Path) -> Result<Self> {
        Self::parse(&text_of(name)?, &name.display().to_string())
    }

    /// Reads a recipe's text. `origin` names it in errors.
    pub fn parse(text: &str, origin: &str) -> Result<Self> {
        Self::parse_toml(text).map_err(|fault| fault.shown_in(text, origin))
    }

    /// Adds its line to an error that training found in a layer of the recipe of this name.
    pub fn locate(error: Error, name: &Path) -> Error {
        let (Error::Layer { index, problem, .. }, Ok(text)) = (&error, text_of(name)) else {
            return error;
        };
        let find = || {
            let recipe = DeTable::parse(&text).ok()?.into_inner();
            let layer = recipe.get("layer")?.get_ref().get(*index)?;
            let key =
                |path: &str| path.split('.').try_fold(layer, |table, key| table.get_ref().get(key));
            Some(quoted(problem).find_map(key).unwrap_or(layer).span().start)
        };
        let Some(offset) = find() else { return error };
        Fault { offset, problem: error.to_string() }.shown_in(&text, &name.display().to_string())
    }

    // Serde's tagged enums forget where a key was, so `kind` is dispatched on by hand.
    fn parse_toml(text: &str) -> Result<Self, Fault> {
        let mut recipe =
            Self { tile: None, size: None, pad: false, layers: Vec::new(), features: None };
        for (key, value) in DeTable::parse(text)?.into_inner() {
            let fault = |problem: String| Fault { offset: key.span().start, problem };
            match (key.get_ref().as_ref(), value.get_ref()) {
                ("size", _) => {
                    recipe.size = Some(Size::deserialize(ValueDeserializer::from(value))?)
                }
                ("tile", _) => {
                    recipe.tile = Some(Size::deserialize(ValueDeserializer::from(value))?)
                }
                ("pad", _) => recipe.pad = bool::deserialize(ValueDeserializer::from(value))?,
                ("features", _) => {
                    recipe.features = Some(Features::deserialize(ValueDeserializer::from(value))?)
                }
                ("layer", DeValue::Array(layers)) => {
                    recipe.layers =
                        layers.iter().cloned().map(parse_layer).collect::<Result<_, _>>()?;
                }
                ("layer", _) => return Err(fault("start each layer with [[layer]]".into())),
                (key, _) => {
                    return Err(fault(format!(
                        "unknown key `{key}`, expected `tile`, `size`, `pad`, `layer` or `features`"
                    )));
                }
            }
        }
        if recipe.layers.is_empty() {
            return Err(Fault { offset: 0, problem: "the recipe has no [[layer]]".into() });
        }
        Ok(recipe)
    }
}

fn text_of(name: &Path) -> Result<String> {
    if let Some(file) = name.metadata().ok().filter(|file| file.is_file()) {
        Error::check_limit(format!("bytes in the recipe {}", name.display()), file.len(), 1 << 20)?;
        let text = files::text(&std::fs::read(name).map_err(Error::io(name))?, name)?;
        // TOML has no lone carriage returns, with which old editors end lines.
        return Ok(text.replace("\r\n", "\n").replace('\r', "\n"));
    }
    let found = Recipe::built_in().find(|(built_in, _)| name == *built_in);
    found.map(|(_, text)| text.to_owned()).ok_or_else(|| {
        let names = Vec::from_iter(Recipe::built_in().map(|(name, _)| name)).join(", ");
        Error::Recipe(format!("{}: no such file or built-in recipe ({names})", name.display()))
    })
}

fn parse_layer(mut layer: Spanned<DeValue>) -> Result<Settings, Fault> {
    let kinds = Settings::NAMES.join("`, `");
    let kind = match layer.get_mut() {
        DeValue::Table(table) => table.remove("kind"),
        _ => None,
    };
    let missing = format!("this layer needs a `kind`, one of `{kinds}`");
    let kind = kind.ok_or(Fault { offset: layer.span().start, problem: missing })?;
    let offset = kind.span().start;
    let kind = String::deserialize(ValueDeserializer::from(kind))?;
    let settings = Settings::of_kind(&kind, ValueDeserializer::from(layer))?;
    settings.ok_or(Fault {
        offset,
        problem: format!("unknown kind `{kind}`, expected one of `{kinds}`"),
    })
}
