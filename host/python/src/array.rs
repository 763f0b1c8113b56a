//! NumPy's memory, lent to jobs that may outlive their call.

#![allow(unsafe_code)]

use std::path::PathBuf;
use std::ptr::NonNull;
use std::sync::Arc;

use numpy::prelude::*;
use numpy::{Element, PyArray2, PyUntypedArray};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use retinula::data::{self, Images, Input, Layout, PART_BYTES, Source, ValueRange};
use retinula::recipe::{DEFAULT_SIZING, Recipe};
use retinula::{Result, Shape};

use crate::options::choice;

/// What each thread gets of a part that is read and then run, at most.
const THREAD_IMAGES: usize = 4096;
const THREAD_BYTES: usize = 4 << 20;
/// Up to this many images, of this many values in all, are work for one thread and a moment.
const FEW_IMAGES: usize = 8;
const FEW_VALUES: usize = 1 << 16;

/// An array's values. NumPy neither frees nor moves them while the array has a reference.
#[derive(Debug)]
pub struct Memory<T> {
    values: NonNull<[T]>,
    _array: Py<PyAny>,
}

// SAFETY: it is as a slice of `T`, with a reference that any thread may drop.
unsafe impl<T: Send> Send for Memory<T> {}
// SAFETY: as above.
unsafe impl<T: Sync> Sync for Memory<T> {}

impl<T> Memory<T> {
    fn of(array: &Bound<PyUntypedArray>) -> Self {
        // SAFETY: the pointer is to a live array object.
        let start = unsafe { (*numpy::npyffi::_PyArray_GET_ITEM_DATA(array.as_array_ptr())).data };
        let start = NonNull::new(start.cast()).unwrap_or(NonNull::dangling());
        let length = array.len() * array.dtype().itemsize() / size_of::<T>();
        let values = NonNull::slice_from_raw_parts(start, length);
        Self { values, _array: array.clone().into_any().unbind() }
    }
}

/// The values of a new matrix, which Python does not see before they are written.
pub struct Output<T>(Memory<T>);

impl<T: Element> Output<T> {
    /// NumPy asks for huge pages, and raises `MemoryError` where Rust would abort.
    pub fn new(py: Python, shape: [usize; 2]) -> PyResult<(Bound<PyAny>, Self)> {
        let array = py.import("numpy")?.call_method1("zeros", (shape, T::get_dtype(py)))?;
        let memory = Memory::of(array.cast::<PyArray2<T>>()?.as_untyped());
        Ok((array, Self(memory)))
    }

    pub fn values(&mut self) -> &mut [T] {
        // SAFETY: they are aligned and zeroed values of `T`, which nothing else uses yet.
        unsafe { self.0.values.as_mut() }
    }
}

#[derive(Debug)]
struct Lent(Layout, Memory<u8>);

impl data::Array for Lent {
    fn layout(&self) -> &Layout {
        &self.0
    }

    fn bytes(&self) -> &[u8] {
        // SAFETY: the array is contiguous. As with NumPy's own functions, the user must not write to it
        // from another thread during a call.
        unsafe { self.1.values.as_ref() }
    }
}

/// An array of images, and how to read it.
#[pyclass(frozen, from_py_object, module = "retinula._native")]
#[derive(Clone)]
pub struct Data {
    name: PathBuf,
    options: data::Options,
    range: Option<ValueRange>,
    pub count: usize,
    values: usize,
}

#[pymethods]
impl Data {
    #[new]
    fn new(
        name: PathBuf,
        array: &Bound<PyUntypedArray>,
        shape: Option<Vec<u32>>,
        channels: Option<&str>,
        range: Option<[f32; 2]>,
    ) -> PyResult<Self> {
        if !array.is_c_contiguous() {
            return Err(PyValueError::new_err("the array is not in row-major order"));
        }
        let dtype = array.dtype();
        let layout = Layout {
            kind: dtype.kind().into(),
            bytes: dtype.itemsize(),
            is_big_endian: (dtype.is_native_byteorder() == Some(false))
                != cfg!(target_endian = "big"),
            is_fortran: false,
            shape: array.shape().to_vec(),
        };
        let options = data::Options {
            shape: shape.as_deref().map(image_shape).transpose()?,
            channels: choice("channels", channels)?,
            array: Some(Arc::new(Lent(layout, Memory::of(array)))),
            ..Default::default()
        };
        let (count, values) = (array.shape().first().copied().unwrap_or(0), array.len());
        Ok(Self { name, options, range: range.map(value_range).transpose()?, count, values })
    }
}

impl Data {
    pub fn is_few(&self) -> bool {
        self.count <= FEW_IMAGES && self.values <= FEW_VALUES
    }

    /// The images as `retinula train` reads them.
    pub fn for_training(&self, recipe: Option<&Recipe>) -> Result<(Box<dyn Source>, Input)> {
        let options = data::Options {
            sizing: recipe.map_or(DEFAULT_SIZING, Recipe::sizing),
            tile: recipe.and_then(|recipe| recipe.tile),
            memory: Some(self.values.max(PART_BYTES)),
            ..self.options.clone()
        };
        data::stream(&self.name, &options, self.range, PART_BYTES)
    }

    /// Shows `visit` some images at a time, with the number of the first. It may start again from 0.
    pub fn each(
        &self,
        input: Input,
        mut visit: impl FnMut(usize, Images) -> Result<()>,
    ) -> Result<()> {
        let options = data::Options { sizing: input.into(), ..self.options.clone() };
        let bytes =
            rayon::current_num_threads() * THREAD_BYTES.min(input.shape.values() * THREAD_IMAGES);
        let visit = |part: data::Part| visit(part.first, part.images);
        data::each_input_in_turn(&self.name, &options, (input, self.range), bytes, visit).map(drop)
    }

    /// What `read` gives for all images.
    pub fn collect<T>(
        &self,
        input: Input,
        read: impl Fn(Images) -> Result<Vec<T>>,
    ) -> Result<Vec<T>> {
        let mut all = Vec::new();
        self.each(input, |first, images| {
            all.truncate(if first == 0 { 0 } else { all.len() });
            read(images).map(|part| all.extend(part))
        })?;
        Ok(all)
    }

    /// All images, as a model takes them.
    pub fn images(&self, input: Input) -> Result<Images> {
        let values = input.shape.values();
        let total = self.count.saturating_mul(values) as u64;
        retinula::Error::check_limit("bytes in the images", total, data::MAX_BYTES)?;
        let bytes = self.collect(input, |images| Ok(images.bytes.into_raw_vec_and_offset().0))?;
        let bytes = numpy::ndarray::Array2::from_shape_vec((self.count, values), bytes);
        Ok(Images { shape: input.shape, bytes: bytes.expect("a row an image") })
    }
}

fn image_shape(sides: &[u32]) -> PyResult<Shape> {
    let shape = match *sides {
        [height, width] => Some(Shape::new(height, width, 1)),
        [height, width, channels] => Some(Shape::new(height, width, channels)),
        _ => None,
    };
    let problem = || format!("shape is {sides:?}, but must be such as (28, 28) or (32, 32, 3)");
    shape.filter(|shape| shape.is_valid()).ok_or_else(|| PyValueError::new_err(problem()))
}

fn value_range([low, high]: [f32; 2]) -> PyResult<ValueRange> {
    let problem = || format!("range is ({low}, {high}), but must be two rising numbers");
    (low < high && (high - low).is_finite())
        .then_some(ValueRange { low, high })
        .ok_or_else(|| PyValueError::new_err(problem()))
}
