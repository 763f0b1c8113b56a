//! Python's keywords, as the library's options.

use std::path::PathBuf;

use clap::ValueEnum;
use numpy::PyReadonlyArray1;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use retinula::budget::Budget;
use retinula::data::{Augmentation, Labels};
use retinula::recipe::Recipe;
use retinula::{export, fit};

use crate::array::Data;

/// A recipe's name and text, or its file or built-in name.
#[derive(FromPyObject)]
pub enum RecipeSource {
    Text(String, String),
    Name(PathBuf),
}

impl RecipeSource {
    pub fn read(&self) -> retinula::Result<Recipe> {
        match self {
            Self::Text(origin, text) => Recipe::parse(text, origin),
            Self::Name(name) => Recipe::find(name),
        }
    }
}

/// The classes' names, and an index into them for each image.
#[derive(FromPyObject)]
pub struct Classes<'py>(Vec<String>, PyReadonlyArray1<'py, usize>);

impl Classes<'_> {
    pub fn of(self, data: &Data) -> PyResult<Labels> {
        let (each, images) = (self.1.as_slice()?, data.count);
        if each.len() != images {
            return Err(PyValueError::new_err(format!(
                "{} labels for {images} images",
                each.len()
            )));
        }
        Ok(Labels::from_names(self.0).select(each))
    }
}

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct Fitting {
    head: String,
    seed: u64,
    penalty: Option<f32>,
    cost: Option<f32>,
    gamma: Option<f32>,
    false_alarms: Option<f64>,
    prototypes: Option<usize>,
    flip: bool,
    shift: u32,
    fine_tune: bool,
}

impl Fitting {
    pub fn options(self) -> PyResult<fit::Options<'static>> {
        let Self { seed, penalty, cost, gamma, false_alarms, prototypes, flip, shift, .. } = self;
        if false_alarms.is_some_and(|rate| !(0.0 < rate && rate < 1.0)) || prototypes == Some(0) {
            let rule = "false_alarms must be between 0 and 1, and prototypes at least 1";
            return Err(PyValueError::new_err(rule));
        }
        Ok(fit::Options {
            head: choice("head", Some(&self.head))?.unwrap_or_default(),
            seed,
            penalty,
            cost,
            gamma,
            augmentation: Augmentation { flip, shift },
            tuning: self.fine_tune.then(fit::Tuning::default),
            unlabelled: None,
            false_alarms,
            prototypes,
        })
    }
}

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct Exporting {
    target: Option<String>,
    flash: Option<String>,
    ram: Option<String>,
    bits: Option<String>,
    generative: bool,
    pub seed: u64,
}

impl Exporting {
    pub fn budget(&self) -> PyResult<Budget> {
        let size = |name, text: Option<&str>| {
            let refuse = |problem| format!("{name} is {}: {problem}", text.unwrap_or_default());
            let size = text.map(retinula::budget::byte_count).transpose();
            size.map_err(|problem| PyValueError::new_err(refuse(problem)))
        };
        Ok(Budget {
            flash: size("flash", self.flash.as_deref())?,
            ram: size("ram", self.ram.as_deref())?,
            bits: choice("bits", self.bits.as_deref())?,
        })
    }

    pub fn options(&self) -> PyResult<export::Options> {
        let target = choice("target", self.target.as_deref())?;
        Ok(export::Options { target, generative: self.generative, coarse: Vec::new() })
    }
}

/// A keyword's value, by the name that the command line has for it.
pub fn choice<T: ValueEnum>(keyword: &str, name: Option<&str>) -> PyResult<Option<T>> {
    let Some(name) = name else { return Ok(None) };
    T::from_str(name, false).map(Some).map_err(|_| {
        let known = T::value_variants().iter().filter_map(T::to_possible_value);
        let known = Vec::from_iter(known.map(|value| value.get_name().to_owned())).join(", ");
        PyValueError::new_err(format!("{keyword} is `{name}`, but must be one of {known}"))
    })
}
