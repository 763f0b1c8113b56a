//! The named arrays of one layer or head.

mod shares;

use std::collections::BTreeMap;

use ndarray::{Array, ArrayD, ArrayView, Dimension, IntoDimension};

pub(crate) use self::shares::Share;
use crate::{Error, Result};

/// Arrays by name, each in row-major order.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tensors(pub BTreeMap<String, ArrayD<f32>>, BTreeMap<String, Share>);

impl Tensors {
    /// Adds or replaces an array.
    pub fn set<D: Dimension>(&mut self, name: &str, array: Array<f32, D>) {
        let array = match array.is_standard_layout() {
            true => array,
            false => array.as_standard_layout().into_owned(),
        };
        self.0.insert(name.to_owned(), array.into_dyn());
        self.1.remove(name);
    }

    /// Whether there is an array of this name.
    pub fn has(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    /// The length of the first axis of the array of this name, or 0 if there is none.
    pub fn rows(&self, name: &str) -> usize {
        self.0.get(name).and_then(|array| array.shape().first().copied()).unwrap_or(0)
    }

    /// The array of this name, which must have this shape.
    pub fn get<S: IntoDimension>(
        &self,
        name: &str,
        shape: S,
    ) -> Result<ArrayView<'_, f32, S::Dim>> {
        let shape = shape.into_dimension();
        let expected = shape.as_array_view().to_vec();
        match self.0.get(name) {
            Some(array) if array.shape() == expected => {
                Ok(array.view().into_dimensionality().expect("a shape that was just compared"))
            }
            Some(array) => {
                let found = array.shape();
                Err(Error::Model(format!("`{name}` has shape {found:?}, expected {expected:?}")))
            }
            None => Err(Error::Model(format!("`{name}` is missing"))),
        }
    }

    /// Removes and gives the array that [`Self::get`] would find.
    pub fn take<S: IntoDimension>(&mut self, name: &str, shape: S) -> Result<Array<f32, S::Dim>> {
        self.get(name, shape)?;
        self.1.remove(name);
        let array = self.0.remove(name).expect("an array that was just found");
        Ok(array.into_dimensionality().expect("a shape that was just compared"))
    }

    /// As [`Self::take`], for an array that may be missing.
    pub(crate) fn take_if_any<S: IntoDimension>(
        &mut self,
        name: &str,
        shape: S,
    ) -> Result<Option<Array<f32, S::Dim>>> {
        self.has(name).then(|| self.take(name, shape)).transpose()
    }

    /// Removes the arrays whose names start with `prefix`, and gives them without it.
    pub(crate) fn split_off(&mut self, prefix: &str) -> Self {
        fn of<T>(all: &mut BTreeMap<String, T>, prefix: &str) -> BTreeMap<String, T> {
            let found = all.extract_if(.., |name, _| name.starts_with(prefix));
            found.map(|(name, value)| (name[prefix.len()..].to_owned(), value)).collect()
        }
        Self(of(&mut self.0, prefix), of(&mut self.1, prefix))
    }

    /// Adds the arrays of `other`, with `prefix` before their names.
    pub(crate) fn append(&mut self, prefix: &str, other: Self) {
        for (name, array) in other.0 {
            let (share, name) = (other.1.get(&name), format!("{prefix}{name}"));
            self.set(&name, array);
            self.1.extend(share.map(|&share| (name, share)));
        }
    }
}
