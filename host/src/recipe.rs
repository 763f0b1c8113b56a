//! Recipes: the TOML files that list a model's layers.

use std::path::Path;

use retinula_kernel::Shape;
use serde::{Deserialize, Serialize};
use toml::Spanned;
use toml::de::{DeTable, DeValue, ValueDeserializer};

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
        if let Some(file) = name.metadata().ok().filter(|file| file.is_file()) {
            Error::check_limit(
                format!("bytes in the recipe {}", name.display()),
                file.len(),
                1 << 20,
            )?;
            let text = files::text(&std::fs::read(name).map_err(Error::io(name))?, name)?;
            // TOML has no lone carriage returns, with which old editors end lines.
            let text = text.replace("\r\n", "\n").replace('\r', "\n");
            return Self::parse(&text, &name.display().to_string());
        }
        match Self::built_in().find(|(built_in, _)| name == *built_in) {
            Some((name, text)) => Self::parse(text, name),
            None => {
                let names = Self::built_in().map(|(name, _)| name).collect::<Vec<_>>().join(", ");
                let name = name.display();
                Err(Error::Recipe(format!("{name}: no such file or built-in recipe ({names})")))
            }
        }
    }

    /// Reads a recipe's text. `origin` names it in errors.
    pub fn parse(text: &str, origin: &str) -> Result<Self> {
        Self::parse_toml(text).map_err(|Fault { offset, problem }| {
            let before = text.as_bytes().get(..offset).unwrap_or_default();
            let line = before.iter().filter(|&&byte| byte == b'\n').count();
            let shown = text.lines().nth(line).unwrap_or_default().trim();
            let hint = hint(&problem, shown).map(|hint| format!("\n{hint}")).unwrap_or_default();
            Error::Recipe(format!("{origin}, line {}: {problem}\n    {shown}{hint}", line + 1))
        })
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

/// What the writer of a faulty `line` may have meant.
fn hint(problem: &str, line: &str) -> Option<String> {
    // Serde's messages, and ours, quote the unknown word and then the known ones.
    let mut quoted = problem.split('`').skip(1).step_by(2);
    if let Some(word) = quoted.next().filter(|_| problem.starts_with("unknown")) {
        let word = word.to_lowercase();
        let likeness = |known| (strsim::jaro_winkler(&word, known), known);
        let (likeness, nearest) = quoted.map(likeness).max_by(|a, b| a.0.total_cmp(&b.0))?;
        return (likeness > 0.7).then(|| format!("did you mean `{nearest}`?"));
    }
    let value = line.split('#').next()?.split_once('=').map(|(_, value)| value.trim());
    let is_number = |text: &str| text.parse::<f64>().is_ok();
    let hint = match value {
        _ if line.contains(['“', '”', '„', '‘', '’']) => "use straight quotes: \"",
        _ if line.contains(['\u{A0}', '\u{200B}']) => {
            "this line has a space that is not a plain one"
        }
        Some(value) if value.contains(',') && is_number(&value.replace(',', "")) => {
            "write a number with a decimal point, and without separators"
        }
        Some("True" | "False" | "TRUE" | "FALSE" | "yes" | "no") => "write true or false",
        None if line.contains(':') => "write key = value",
        _ => return None,
    };
    Some(hint.into())
}

/// A mistake at a place in a recipe's text.
struct Fault {
    offset: usize,
    problem: String,
}

impl From<toml::de::Error> for Fault {
    fn from(error: toml::de::Error) -> Self {
        Self { offset: error.span().map_or(0, |span| span.start), problem: error.message().into() }
    }
}
