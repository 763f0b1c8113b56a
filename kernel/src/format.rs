//! The records of a `.rtn` file, which the kernel reads in place and the host writes.
//!
//! `docs/format.md` specifies the file and the arithmetic. Every record is little-endian, and a
//! multiple of 4 bytes long.

use core::ops::Range;

use crc::{CRC_32_ISO_HDLC, Crc};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::anomaly::Scale;
pub use crate::packing::{Packing, Quad};
use crate::{Pooling, Shape, Window, wide};

/// The first four bytes of a file.
pub const MAGIC: [u8; 4] = *b"RTNL";
/// The format version that this kernel reads.
pub const VERSION: u16 = 1;
/// The most layers in a model.
pub const MAX_LAYERS: usize = 16;
/// The most values in an image, a layer's output or a row of weights.
pub const MAX_VALUES: u32 = 1 << 24;
/// The most values under a convolution's filter, and the most pixels in an average.
pub const MAX_PATCH: usize = 1 << 16;
/// The entries of an activation table.
pub const TABLE_LEN: usize = 1024;
/// The Euclidean length of a patch after contrast normalization, if its floor were zero.
pub const CONTRAST_LENGTH: u32 = 2048;

/// The bound at which a patch's brightness is as long a vector as [`CONTRAST_LENGTH`].
pub const MAX_BRIGHTNESS_SQUARED: u32 = (2 * CONTRAST_LENGTH).pow(2);

/// The checksum of files, layer outputs and frames: the CRC-32 of zlib.
pub static CRC: Crc<u32, CrcTable> = Crc::<u32, CrcTable>::new(&CRC_32_ISO_HDLC);

/// On a chip, a table's kilobyte would be a tenth of the kernel.
#[cfg(target_os = "none")]
pub type CrcTable = crc::NoTable;
/// A workstation has room for the quickest table.
#[cfg(not(target_os = "none"))]
pub type CrcTable = crc::Table<16>;

/// The start of a file. The class names, the test pattern, any [`BasisRecord`] and the layers follow.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Header {
    /// [`MAGIC`].
    pub magic: [u8; 4],
    /// [`CRC`] of all bytes after this field.
    pub checksum: u32,
    /// [`VERSION`].
    pub version: u16,
    /// Any of [`Self::PADS`] and [`Self::LEARNS`].
    pub flags: u16,
    /// The length of the whole file.
    pub file_bytes: u32,
    /// The length of the one buffer that running the model needs.
    pub scratch_bytes: u32,
    /// The image that the first layer takes.
    pub input: Shape,
    /// The sensor values that bytes 0 and 255 stand for. The kernel does not use them.
    pub input_range: [f32; 2],
    /// The length of the class names: UTF-8, each ended by a zero byte. Padded to 4 in the file.
    pub names_bytes: u32,
    /// The length of the pattern that is repeated to make the test image. Padded to 4 in the file.
    pub pattern_bytes: u32,
    /// [`CRC`] of every layer's output for the test image, in order.
    pub test_checksum: u32,
}

impl Header {
    /// The flag of a model whose frames are resized by [`resize_padded`](crate::resize_padded).
    pub const PADS: u16 = 1;
    /// The flag of a file with a [`BasisRecord`].
    pub const LEARNS: u16 = 2;
    /// The offset at which the checksummed bytes begin.
    pub const CHECKED_FROM: usize = core::mem::offset_of!(Self, version);
}

/// What learning classes needs. These follow: a [`Rescale`] a direction, the directions as weights, and
/// for each mean its features and its coordinates as `i32`. The means together are padded to 4.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct BasisRecord {
    /// The number of the model's features.
    pub features: u32,
    /// The number of directions that count for less in a distance.
    pub directions: u32,
    /// The number of means, of the head's classes.
    pub means: u32,
}

impl BasisRecord {
    /// The most directions.
    pub const MAX_DIRECTIONS: usize = 32;
    /// The units of a coordinate in one level of a byte.
    pub const LEVEL: u32 = 16;
}

/// The start of a layer's record.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct LayerHeader {
    /// The `KIND` of the record that follows.
    pub kind: u16,
    /// The number of the [`Packing`] of its weights.
    pub packing: u16,
    /// The length of what follows, up to the next layer.
    pub body_bytes: u32,
    /// The kind of the recipe's layer, or of the head, that starts with this record: ASCII, padded
    /// with zeros. All zeros if the record continues the layer before it. The kernel does not use it.
    pub origin: [u8; 12],
}

/// A fully connected layer. One [`Rescale`] a unit, the table if any, and the weights follow.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct DenseRecord {
    /// The number of outputs.
    pub units: u32,
    /// [`TABLE_LEN`], or 0 to clamp the outputs to a byte with no table.
    pub table_bytes: u32,
}

impl DenseRecord {
    /// This record's [`LayerHeader::kind`].
    pub const KIND: u16 = 1;
}

/// A convolution with max-pooling. One [`Rescale`] an output channel, the table if any, and the
/// weights follow.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct ConvRecord {
    /// The number of filters.
    pub filters: u32,
    /// 1, or 2 to follow each filter's channel with one for its negated response.
    pub signs: u32,
    /// The filters' size and stride.
    pub window: Window,
    /// The blocks of positions of which the largest response is kept.
    pub pooling: Pooling,
    /// What contrast normalization adds to a patch's sum of squares, or 0 for no normalization.
    pub contrast_floor: u32,
    /// How much of a patch's brightness is added back after normalization, in 256ths of a unit for
    /// each grey level. Its square times the patch's values is at most [`MAX_BRIGHTNESS_SQUARED`].
    pub brightness: u32,
    /// As in [`DenseRecord`].
    pub table_bytes: u32,
}

impl ConvRecord {
    /// This record's [`LayerHeader::kind`].
    pub const KIND: u16 = 2;
}

/// The mean of each channel over a sliding window. Nothing follows.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct AverageRecord {
    /// Where it overhangs the map, the mean is of the pixels inside.
    pub window: Window,
}

impl AverageRecord {
    /// This record's [`LayerHeader::kind`].
    pub const KIND: u16 = 3;
}

/// The linear head, which must come last. One [`Rescale`] a class and the weights follow.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct LinearRecord {
    /// The number of scores, and of class names in the file.
    pub classes: u32,
    /// The logit that a score of 1 stands for.
    pub logit_step: f32,
}

impl LinearRecord {
    /// This record's [`LayerHeader::kind`].
    pub const KIND: u16 = 4;
}

/// Local contrast normalization of a whole map, to bytes with their zero at 128. Nothing follows.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct NormalizeRecord {
    /// The neighbourhood of a pixel, moved as far as it takes to lie inside the map. Its stride is 1.
    pub window: Window,
    /// What is added to a neighbourhood's sum of squares. At least 1.
    pub floor: u32,
    /// The levels, in units of 2⁻¹⁶, that 1 of a [`CONTRAST_LENGTH`] becomes.
    pub gain: u32,
}

impl NormalizeRecord {
    /// This record's [`LayerHeader::kind`].
    pub const KIND: u16 = 5;
    /// The largest gain.
    pub const MAX_GAIN: u32 = 1 << 19;
}

/// Factor coding with max-pooling. These follow: the byte that stands for zero in each input channel,
/// a [`Rescale`] a filter (padded to an even count) from its correlation to its weight's change, a
/// [`Rescale`] an output channel, the table if any, the filters, and the filters transposed.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct FactorRecord {
    /// The number of filters.
    pub filters: u32,
    /// As in [`ConvRecord`].
    pub signs: u32,
    /// The filters' size. The stride is 1.
    pub window: Window,
    /// The blocks of positions of which the largest weight is kept.
    pub pooling: Pooling,
    /// How often the weights are updated.
    pub passes: u32,
    /// How far each update shrinks a weight. At most the limit.
    pub threshold: u32,
    /// The largest magnitude of a weight, from 255 to [`Self::MAX_LIMIT`].
    pub limit: u32,
    /// From the sum of all filters times their weights to the input's levels.
    pub reconstruction: Rescale,
    /// As in [`DenseRecord`].
    pub table_bytes: u32,
}

impl FactorRecord {
    /// This record's [`LayerHeader::kind`].
    pub const KIND: u16 = 6;
    /// The most passes.
    pub const MAX_PASSES: u32 = 1000;
    /// A pooled weight is shifted up by this much before it is rescaled.
    pub const PEAK_SHIFT: u32 = 8;
    /// The largest limit. Under a limit of `MAX_LIMIT / n`, a tile can sum `n` pairs of filters at a time.
    pub const MAX_LIMIT: u32 = 255 * 128;
}

/// Joins each two channels, a filter's positive and negative part, into one with its zero at 128.
/// The record is empty.
#[derive(Clone, Copy, Debug)]
pub struct SignedRecord;

impl SignedRecord {
    /// This record's [`LayerHeader::kind`].
    pub const KIND: u16 = 7;
}

/// Sets aside a value for each region and channel of a map. The [`Grid`]s follow.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct CollectRecord {
    /// 1 for each region's mean, 0 for its maximum.
    pub is_mean: u32,
    /// 0 to pass the map on. In a model's last such record, the bytes that all of them collect,
    /// which the next layer takes.
    pub total: u32,
    /// The number of grids.
    pub grids: u32,
}

impl CollectRecord {
    /// This record's [`LayerHeader::kind`].
    pub const KIND: u16 = 8;
}

/// Units in groups that each see one window, and perhaps the visible half of their RBM. These follow:
/// the [`Group`]s, a [`Rescale`] a unit, the table if any, each group's weights, and the visible half.
///
/// That half is a gain a unit, the table of `ln(1 + e^-|z|)`, a [`Rescale`] an input, their table, and
/// for Gaussian units a precision an input.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct RbmRecord {
    /// The number of groups.
    pub groups: u32,
    /// As in [`DenseRecord`].
    pub table_bytes: u32,
    /// 0 for no visible half, [`Self::BINARY`] or [`Self::GAUSSIAN`].
    pub visible: u32,
}

impl RbmRecord {
    /// This record's [`LayerHeader::kind`].
    pub const KIND: u16 = 9;
    /// Visible units whose level is their input, as a hidden unit's is.
    pub const BINARY: u32 = 1;
    /// Visible units whose level is four times their mean byte.
    pub const GAUSSIAN: u32 = 2;
    /// The level that stands for an input of 0.
    pub const ZERO_LEVEL: i32 = TABLE_LEN as i32 / 2;
    /// The levels in an input of 1.
    pub const LEVELS: i32 = 64;
    /// The most inputs of a layer that has a visible half.
    pub const MAX_VISIBLE: usize = 1 << 20;
}

/// The anomaly head, which must come last. These follow: each cell's usual distance and each
/// prototype's sum of squares, as `u32`, and the prototypes less [`Self::ZERO`] as weights.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct AnomalyRecord {
    /// The number of prototypes.
    pub prototypes: u32,
    /// The step to a score.
    pub scale: Scale,
}

impl AnomalyRecord {
    /// This record's [`LayerHeader::kind`].
    pub const KIND: u16 = 10;
    /// The level of a prototype that a weight of 0 stands for. No level is above twice this.
    pub const ZERO: u8 = 127;
}

/// Units that see the same window of a map, with all its channels.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Group {
    /// The window's first row.
    pub top: u32,
    /// Its first column.
    pub left: u32,
    /// Its rows.
    pub height: u32,
    /// Its columns.
    pub width: u32,
    /// The number of units.
    pub units: u32,
}

/// A division of a map into regions.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Grid {
    /// Regions down.
    pub rows: u32,
    /// Regions across.
    pub columns: u32,
}

impl Grid {
    /// The rows and columns of each region. A pixel that two regions share counts in both.
    pub fn regions(self, map: Shape) -> impl Iterator<Item = (Range<usize>, Range<usize>)> {
        #[inline(never)]
        fn span(index: u32, count: u32, side: u32) -> Range<usize> {
            let start = u64::from(index) * u64::from(side);
            let end = start + u64::from(side + count - 1);
            wide::divide(start, count.into()) as usize..wide::divide(end, count.into()) as usize
        }
        (0..self.rows * self.columns).map(move |region| {
            let (row, column) = (region / self.columns.max(1), region % self.columns.max(1));
            (span(row, self.rows, map.height), span(column, self.columns, map.width))
        })
    }
}

/// The step from one channel's sum of products to its output.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Rescale {
    /// Added to the sum. It includes the half step that makes the result round to nearest.
    pub bias: i32,
    /// The scale in units of 2⁻²⁸.
    pub multiplier: i32,
}

impl Rescale {
    /// The fractional bits of the multiplier.
    pub const SHIFT: u32 = 28;

    /// `(sum + bias) * multiplier / 2²⁸`, rounded down. The addition and the result wrap at 32 bits.
    #[inline(always)]
    pub fn apply_floor(self, sum: i32) -> i32 {
        wide::product_over_2_28(sum.wrapping_add(self.bias), self.multiplier)
    }

    /// [`Self::apply_floor`], clamped to between 0 and `top`.
    #[inline(always)]
    pub(crate) fn apply_within(self, sum: i32, top: i32) -> i32 {
        // Most features are zero, and on this core the product is slow.
        if cfg!(tile = "thumb1")
            && sum.wrapping_add(self.bias) < 0
            && self.multiplier >> Self::SHIFT == 0
        {
            return 0;
        }
        self.apply_floor(sum).max(0).min(top)
    }
}

/// Takes records off the front of a slice. Each method gives `None` if too few bytes are left.
pub(crate) struct Reader<'a>(pub &'a [u8]);

impl<'a> Reader<'a> {
    #[inline(always)]
    pub fn record<T: FromBytes + Immutable + KnownLayout>(&mut self) -> Option<&'a T> {
        self.slice(1)?.first()
    }

    #[inline(always)]
    pub fn slice<T: FromBytes + Immutable>(&mut self, count: usize) -> Option<&'a [T]> {
        let slice;
        (slice, self.0) = <[T]>::ref_from_prefix_with_elems(self.0, count).ok()?;
        Some(slice)
    }

    /// `count` bytes, skipping their padding.
    #[inline(never)]
    pub fn padded(&mut self, count: u32) -> Option<&'a [u8]> {
        self.slice(count.checked_next_multiple_of(4)? as usize)?.get(..count as usize)
    }
}
