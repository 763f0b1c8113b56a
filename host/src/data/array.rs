//! Arrays of numbers, as IDX and NumPy files hold them, and their reading as images.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use flate2::bufread::MultiGzDecoder;
use ndarray::{ArrayD, Axis, IxDyn, ShapeBuilder, Slice};
use retinula_kernel::format::MAX_VALUES;

use super::{Dataset, Options, Parts, check_size};
use crate::files::DataFile;
use crate::{Error, Result, progress};

/// The most values in an image that is to be cut into tiles.
const MAX_UNCUT_VALUES: usize = 1 << 30;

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
#[derive(Debug)]
pub struct Layout {
    /// NumPy's letter: `b` for booleans, `u`, `i` or `f`.
    pub kind: char,
    /// The size of one.
    pub bytes: usize,
    /// Whether its most significant byte comes first.
    pub is_big_endian: bool,
    /// Whether the first axis runs fastest.
    pub is_fortran: bool,
    /// The length of each axis.
    pub shape: Vec<usize>,
}

impl Layout {
    /// Reads the whole array.
    pub(super) fn read(&self, mut reader: impl Read, path: &Path) -> Result<Values> {
        let values = self.decode(&mut reader, path, self.shape.clone())?;
        check_end(reader, path).map(|()| values)
    }

    /// Reads the next values, as an array of this shape.
    fn decode(&self, reader: impl Read, path: &Path, shape: Vec<usize>) -> Result<Values> {
        let claimed = shape.iter().fold(1usize, |count, &side| count.saturating_mul(side.max(1)));
        check_size(format!("{} (shape {:?})", path.display(), self.shape), claimed, self.bytes)?;

        let decoder = Decoder { layout: self, shape, reader, path };
        Ok(match (self.kind, self.bytes) {
            ('b' | 'u', 1) => Values::Bytes(decoder.decode(|[byte]| byte)?),
            ('i', 1) => Values::Floats(decoder.decode(|b| i8::from_le_bytes(b).into())?),
            ('u', 2) => Values::Floats(decoder.decode(|b| u16::from_le_bytes(b).into())?),
            ('i', 2) => Values::Floats(decoder.decode(|b| i16::from_le_bytes(b).into())?),
            ('f', 2) => Values::Floats(decoder.decode(|b| half::f16::from_le_bytes(b).into())?),
            ('f', 4) => Values::Floats(decoder.decode(f32::from_le_bytes)?),
            ('u', 4) => Values::Doubles(decoder.decode(|b| u32::from_le_bytes(b).into())?),
            ('i', 4) => Values::Doubles(decoder.decode(|b| i32::from_le_bytes(b).into())?),
            ('u', 8) => Values::Doubles(decoder.decode(|b| u64::from_le_bytes(b) as f64)?),
            ('i', 8) => Values::Doubles(decoder.decode(|b| i64::from_le_bytes(b) as f64)?),
            ('f', 8) => Values::Doubles(decoder.decode(f64::from_le_bytes)?),
            (kind, bytes) => {
                let problem = format!(
                    "the array's type is {kind}{bytes}; expected integers, floats or booleans"
                );
                return Err(Error::data(path, problem));
            }
        })
    }

    /// Reads a file of images, whose header `header` reads.
    pub(super) fn read_file(
        path: &Path,
        header: impl FnOnce(&mut dyn Read) -> Result<Self>,
        options: &Options,
        parts: &mut Parts,
    ) -> Result<Dataset> {
        let (reader, is_packed) = open_either(path)?;
        let mut reader = reader.take(u64::MAX);
        let layout = header(&mut reader)?;
        let start = (!is_packed).then_some(u64::MAX - reader.limit());
        layout.read_images(reader, start, path, options, parts)
    }

    /// Reads the array as images. `offset` is where its numbers start, if the file at `path` has them unpacked.
    pub(super) fn read_images(
        &self,
        mut reader: impl Read,
        offset: Option<u64>,
        path: &Path,
        options: &Options,
        parts: &mut Parts,
    ) -> Result<Dataset> {
        let (stored, order) = self.image_axes(path, options)?;
        let (total, size) = (self.shape[0], stored.iter().product::<usize>());
        let wanted = options.limit.map_or(total, |limit| limit.min(total));
        let is_bytes = self.kind == 'u' && self.bytes == 1;
        let step = parts.images(size * if is_bytes { 1 } else { 8 });
        let is_plain =
            is_bytes && !self.is_fortran && (order == ChannelOrder::Last || stored[0] == 1);
        let place = offset.filter(|_| is_plain).map(|offset| (path.to_owned(), offset));
        let is_scattered = self.is_fortran && step < total;
        let copy = is_scattered.then(|| self.copy(&mut reader, path, size)).transpose()?;

        let mut start = 0;
        loop {
            let count = step.min(wanted - start);
            let shape = |count: usize| [&[count], &self.shape[1..]].concat();
            let mut values = match &copy {
                Some(copy) => {
                    self.decode(&*self.gather(copy, size, start, count)?, path, shape(count))?
                }
                None => self.decode(
                    &mut reader,
                    path,
                    shape(if self.is_fortran { total } else { count }),
                )?,
            };
            let flaw = with_array!(&mut values, array => {
                array.slice_axis_inplace(Axis(0), Slice::from(..count));
                *array = arrange(std::mem::take(array), stored, order);
                first_non_finite(array, start)
            });
            if let Some(flaw) = flaw {
                return Err(Error::data(path, flaw));
            }
            start += count;
            if start == total || self.is_fortran {
                check_end(&mut reader, path)?;
            }
            let part = Dataset { place: place.clone(), ..Dataset::new(path, values, total) };
            if start == wanted {
                return Ok(part);
            }
            (parts.take)(part)?;
        }
    }

    /// Copies all images, of `size` values each, to where they can be read in any order.
    fn copy(&self, mut reader: impl Read, path: &Path, size: usize) -> Result<DataFile> {
        let (mut copy, mut chunk) = (DataFile::temporary()?, vec![0; 1 << 16]);
        let mut left = self.shape[0].saturating_mul(size).saturating_mul(self.bytes);
        while left > 0 {
            let chunk = &mut chunk[..left.min(1 << 16)];
            self.fill(&mut reader, path, chunk)?;
            copy.append(chunk)?;
            left -= chunk.len();
        }
        Ok(copy)
    }

    /// The bytes of some images in Fortran order, which stores each value of all images side by side.
    fn gather(&self, copy: &DataFile, size: usize, start: usize, count: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; size * count * self.bytes];
        for (value, run) in bytes.chunks_mut((count * self.bytes).max(1)).enumerate() {
            copy.read_at(((value * self.shape[0] + start) * self.bytes) as u64, run)?;
        }
        Ok(bytes)
    }

    fn fill(&self, mut reader: impl Read, path: &Path, bytes: &mut [u8]) -> Result<()> {
        reader.read_exact(bytes).map_err(|error| match error.kind() {
            io::ErrorKind::UnexpectedEof => {
                Error::data(path, format!("the file is too short for its shape {:?}", self.shape))
            }
            _ => Error::io(path)(error),
        })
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
                    progress::note_once(format!(
                        "{}: reading axis 1 as the channels",
                        path.display()
                    ));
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
        let most = if options.tile.is_some() { MAX_UNCUT_VALUES } else { MAX_VALUES as usize };
        if !(1..=most).contains(&axes.into_iter().fold(1, usize::saturating_mul)) {
            return refuse(&format!("; an image must have from 1 to {most} values"));
        }
        Ok((axes, order))
    }
}

struct Decoder<'a, R> {
    layout: &'a Layout,
    shape: Vec<usize>,
    reader: R,
    path: &'a Path,
}

impl<R: Read> Decoder<'_, R> {
    /// Memory grows only as bytes really arrive, whatever the header claims.
    fn decode<T, const N: usize>(
        mut self,
        from_le_bytes: impl Fn([u8; N]) -> T,
    ) -> Result<ArrayD<T>> {
        let count: usize = self.shape.iter().product();
        let (mut values, mut chunk) = (Vec::new(), vec![[0; N]; count.min(1 << 16)]);
        while values.len() < count {
            let chunk = &mut chunk[..(count - values.len()).min(1 << 16)];
            self.layout.fill(&mut self.reader, self.path, chunk.as_flattened_mut())?;
            if self.layout.is_big_endian && N > 1 {
                chunk.iter_mut().for_each(|bytes| bytes.reverse());
            }
            if values.capacity() - values.len() < chunk.len() {
                let more = values.len().max(1 << 22).min(count - values.len());
                values.try_reserve_exact(more).map_err(|error| Error::data(self.path, error))?;
            }
            crate::math::simd::vectorize(
                #[inline(always)]
                || values.extend(chunk.iter().map(|&bytes| from_le_bytes(bytes))),
            );
        }
        let shape = IxDyn(&self.shape).set_f(self.layout.is_fortran);
        Ok(ArrayD::from_shape_vec(shape, values).expect("as many values as the shape has"))
    }
}

/// Gzip and zip compare their checksums only when read past the end.
fn check_end(mut reader: impl Read, path: &Path) -> Result<()> {
    reader.read(&mut [0]).map(drop).map_err(Error::io(path))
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

/// `start` is the number of the first image.
fn first_non_finite<T: Copy + Into<f64>>(images: &ArrayD<T>, start: usize) -> Option<String> {
    let values = crate::math::flat(images);
    let is_flawed = |value: &T| !((*value).into() as f32).is_finite();
    // A search that may end early is not vectorized.
    let has_flaw = crate::math::simd::vectorize(
        #[inline(always)]
        || values.iter().fold(false, |found, value| found | is_flawed(value)),
    );
    let index = has_flaw.then(|| values.iter().position(is_flawed))??;
    let &[_, height, width, channels] = images.shape() else { return None };
    let (pixel, value): (usize, f64) = (index / channels, values[index].into());
    let (image, row, column) =
        (start + pixel / width / height, pixel / width % height, pixel % width);
    Some(format!("image {image} holds {value} at row {row}, column {column} (counted from 0)"))
}

/// Opens a file, through gzip if it is compressed.
pub fn open(path: &Path) -> Result<Box<dyn Read>> {
    Ok(open_either(path)?.0)
}

/// Also gives whether it is.
fn open_either(path: &Path) -> Result<(Box<dyn Read>, bool)> {
    let mut file = BufReader::with_capacity(1 << 16, File::open(path).map_err(Error::io(path))?);
    match file.fill_buf().map_err(Error::io(path))?.starts_with(&[0x1f, 0x8b]) {
        true => Ok((Box::new(MultiGzDecoder::new(file)), true)),
        false => Ok((Box::new(file), false)),
    }
}

/// Enough of what [`open`] gives to tell the file's kind.
pub fn first_bytes(path: &Path) -> Result<Vec<u8>> {
    let mut start = Vec::new();
    open(path)?.take(8).read_to_end(&mut start).map_err(Error::io(path))?;
    Ok(start)
}
