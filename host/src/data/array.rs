//! Arrays of numbers, as IDX and NumPy files hold them, and their reading as images.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use flate2::bufread::MultiGzDecoder;
use ndarray::{ArrayD, Axis, IxDyn, ShapeBuilder, Slice};
use retinula_kernel::Shape;

use super::{Dataset, Options, check_size};
use crate::{Error, Result, progress};

/// Numbers in the narrowest of three types that holds those of a file.
#[derive(Clone, Debug, PartialEq)]
pub enum Values {
    /// From pictures, unsigned bytes and booleans.
    Bytes(ArrayD<u8>),
    /// From floats of up to 32 bits and integers of up to 16.
    Floats(ArrayD<f32>),
    /// From anything wider.
    Doubles(ArrayD<f64>),
}

/// Evaluates an expression on the array, whatever its type.
macro_rules! with_array {
    ($values:expr, $array:ident => $body:expr) => {
        match $values {
            Values::Bytes($array) => $body,
            Values::Floats($array) => $body,
            Values::Doubles($array) => $body,
        }
    };
}
pub(super) use with_array;

impl Values {
    /// The same numbers as 64-bit floats.
    pub fn to_doubles(&self) -> ArrayD<f64> {
        with_array!(self, array => array.mapv(Into::into))
    }
}

/// Where the channels are in an array of four axes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum ChannelOrder {
    /// (N, channels, height, width), as in PyTorch.
    First,
    /// (N, height, width, channels), as in Keras.
    Last,
}

/// What a file's header says of the numbers after it.
pub struct Layout {
    /// NumPy's letter: `b` for booleans, `u`, `i` or `f`.
    pub kind: char,
    pub bytes: usize,
    pub is_big_endian: bool,
    pub is_fortran: bool,
    pub shape: Vec<usize>,
}

impl Layout {
    /// Reads the array, or only the start of its first axis.
    pub fn read(&self, reader: impl Read, path: &Path, limit: Option<usize>) -> Result<Values> {
        let mut shape = self.shape.clone();
        if let (Some(count), Some(limit), false) = (shape.first_mut(), limit, self.is_fortran) {
            *count = limit.min(*count);
        }
        let claimed = shape.iter().fold(1usize, |count, &side| count.saturating_mul(side.max(1)));
        check_size(format!("{} (shape {:?})", path.display(), self.shape), claimed, self.bytes)?;

        let source = Source { layout: self, shape, reader, path };
        let mut values = match (self.kind, self.bytes) {
            ('b' | 'u', 1) => Values::Bytes(source.decode(|[byte]| byte)?),
            ('i', 1) => Values::Floats(source.decode(|b| i8::from_le_bytes(b).into())?),
            ('u', 2) => Values::Floats(source.decode(|b| u16::from_le_bytes(b).into())?),
            ('i', 2) => Values::Floats(source.decode(|b| i16::from_le_bytes(b).into())?),
            ('f', 2) => Values::Floats(source.decode(|b| half::f16::from_le_bytes(b).into())?),
            ('f', 4) => Values::Floats(source.decode(f32::from_le_bytes)?),
            ('u', 4) => Values::Doubles(source.decode(|b| u32::from_le_bytes(b).into())?),
            ('i', 4) => Values::Doubles(source.decode(|b| i32::from_le_bytes(b).into())?),
            ('u', 8) => Values::Doubles(source.decode(|b| u64::from_le_bytes(b) as f64)?),
            ('i', 8) => Values::Doubles(source.decode(|b| i64::from_le_bytes(b) as f64)?),
            ('f', 8) => Values::Doubles(source.decode(f64::from_le_bytes)?),
            (kind, bytes) => {
                let problem = format!(
                    "the array's type is {kind}{bytes}; expected integers, floats or booleans"
                );
                return Err(Error::data(path, problem));
            }
        };
        if let (Some(&count), Some(limit)) = (self.shape.first(), limit) {
            with_array!(&mut values, array => array.slice_axis_inplace(Axis(0), Slice::from(..limit.min(count))));
        }
        Ok(values)
    }

    /// Reads the array as images.
    pub fn read_images(
        &self,
        reader: impl Read,
        path: &Path,
        options: &Options,
    ) -> Result<Dataset> {
        let (stored, order) = self.image_axes(path, options)?;
        let mut values = self.read(reader, path, options.limit)?;
        with_array!(&mut values, array => *array = arrange(std::mem::take(array), stored, order));
        let flaw = with_array!(&values, array => first_non_finite(array));
        if let Some(flaw) = flaw {
            return Err(Error::data(path, flaw));
        }
        Ok(Dataset::new(path, values, self.shape[0]))
    }

    /// One image's three axes in the order that they are stored, and which order that is.
    fn image_axes(&self, path: &Path, options: &Options) -> Result<([usize; 3], ChannelOrder)> {
        let refuse = |problem: &str| {
            Err(Error::data(path, format!("the array has shape {:?}{problem}", self.shape)))
        };
        let (axes, order) = match (&self.shape[..], options.shape) {
            ([0, ..], _) => return refuse(": there are no images"),
            ([_, image @ ..], Some(shape)) if !image.is_empty() => {
                if image.iter().fold(1usize, |count, &side| count.saturating_mul(side))
                    != shape.values()
                {
                    return refuse(&format!(", so its images cannot be {shape}"));
                }
                let [height, width, channels] =
                    [shape.height, shape.width, shape.channels].map(|side| side as usize);
                match options.channels {
                    Some(ChannelOrder::First) => ([channels, height, width], ChannelOrder::First),
                    _ => ([height, width, channels], ChannelOrder::Last),
                }
            }
            (&[_, length], _) => ([1, length, 1], ChannelOrder::Last),
            (&[_, a, b], _) => match options.channels {
                None => ([a, b, 1], ChannelOrder::Last),
                Some(ChannelOrder::First) => ([a, 1, b], ChannelOrder::First),
                Some(ChannelOrder::Last) => ([1, a, b], ChannelOrder::Last),
            },
            (&[_, a, b, c], _) => match options.channels {
                Some(order) => ([a, b, c], order),
                None if a > 4 || c <= 4 => ([a, b, c], ChannelOrder::Last),
                None if b == c || c >= 16 => {
                    progress::note(format!("{}: reading axis 1 as the channels", path.display()));
                    ([a, b, c], ChannelOrder::First)
                }
                None => {
                    return refuse("; say where its channels are with --channels first or last");
                }
            },
            _ => {
                return refuse(
                    "; expected (N, values), (N, height, width) or (N, height, width, channels)",
                );
            }
        };
        let [a, b, c] = axes.map(|side| u32::try_from(side).unwrap_or(u32::MAX));
        if !Shape::new(a, b, c).is_valid() {
            return refuse("; an image must have from 1 to 16777216 values");
        }
        Ok((axes, order))
    }
}

struct Source<'a, R> {
    layout: &'a Layout,
    shape: Vec<usize>,
    reader: R,
    path: &'a Path,
}

impl<R: Read> Source<'_, R> {
    /// Memory grows only as bytes really arrive, whatever the header claims.
    fn decode<T, const N: usize>(
        mut self,
        from_le_bytes: impl Fn([u8; N]) -> T,
    ) -> Result<ArrayD<T>> {
        let count: usize = self.shape.iter().product();
        let (mut values, mut chunk) = (Vec::new(), vec![[0; N]; count.min(1 << 16)]);
        while values.len() < count {
            let chunk = &mut chunk[..(count - values.len()).min(1 << 16)];
            self.reader.read_exact(chunk.as_flattened_mut()).map_err(|error| {
                match error.kind() {
                    io::ErrorKind::UnexpectedEof => {
                        let problem =
                            format!("the file is too short for its shape {:?}", self.layout.shape);
                        Error::data(self.path, problem)
                    }
                    _ => Error::io(self.path)(error),
                }
            })?;
            if self.layout.is_big_endian && N > 1 {
                chunk.iter_mut().for_each(|bytes| bytes.reverse());
            }
            if values.capacity() - values.len() < chunk.len() {
                let more = values.len().max(chunk.len()).min(count - values.len());
                values.try_reserve_exact(more).map_err(|error| Error::data(self.path, error))?;
            }
            values.extend(chunk.iter().map(|&bytes| from_le_bytes(bytes)));
        }
        if self.shape == self.layout.shape {
            // Gzip and zip compare their checksums only when read past the end.
            self.reader.read(&mut [0]).map_err(Error::io(self.path))?;
        }
        let shape = IxDyn(&self.shape).set_f(self.layout.is_fortran);
        Ok(ArrayD::from_shape_vec(shape, values).expect("as many values as the shape has"))
    }
}

/// Brings an array to (N, height, width, channels), in row-major order.
pub fn arrange<T: Clone>(
    array: ArrayD<T>,
    [a, b, c]: [usize; 3],
    order: ChannelOrder,
) -> ArrayD<T> {
    let row_major = |array: ArrayD<T>| match array.is_standard_layout() {
        true => array,
        false => array.as_standard_layout().into_owned(),
    };
    let shape = vec![array.len_of(Axis(0)), a, b, c];
    let array = row_major(array).into_shape_with_order(shape).expect("the same number of values");
    match order {
        ChannelOrder::First => row_major(array.permuted_axes(vec![0, 2, 3, 1])),
        ChannelOrder::Last => array,
    }
}

fn first_non_finite<T: Copy + Into<f64>>(images: &ArrayD<T>) -> Option<String> {
    let values = crate::math::flat(images);
    let index = values.iter().position(|&value| !(value.into() as f32).is_finite())?;
    let &[_, height, width, channels] = images.shape() else { return None };
    let (pixel, value): (usize, f64) = (index / channels, values[index].into());
    let (image, row, column) = (pixel / width / height, pixel / width % height, pixel % width);
    Some(format!("image {image} holds {value} at row {row}, column {column} (counted from 0)"))
}

/// Opens a file, through gzip if it is compressed.
pub fn open(path: &Path) -> Result<Box<dyn Read>> {
    let mut file = BufReader::with_capacity(1 << 16, File::open(path).map_err(Error::io(path))?);
    match file.fill_buf().map_err(Error::io(path))?.starts_with(&[0x1f, 0x8b]) {
        true => Ok(Box::new(MultiGzDecoder::new(file))),
        false => Ok(Box::new(file)),
    }
}

/// Enough of what [`open`] gives to tell the file's kind.
pub fn first_bytes(path: &Path) -> Result<Vec<u8>> {
    let mut start = Vec::new();
    open(path)?.take(8).read_to_end(&mut start).map_err(Error::io(path))?;
    Ok(start)
}
