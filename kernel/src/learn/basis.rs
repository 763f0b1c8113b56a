//! The distance between features by which classes are learned.
//!
//! Features vary most in ways that say little of the class, such as brightness or a stroke's width.
//! So most of a difference along those directions is taken off the plain squared distance.

use zerocopy::little_endian::I32;
use zerocopy::{FromBytes, IntoBytes};

use crate::anomaly::{MAX_FEATURES, squared_distance};
use crate::format::{BasisRecord, Packing, Reader, Rescale};
use crate::layers::Matrix;
use crate::tile::Native;

const MAX_DIRECTIONS: usize = BasisRecord::MAX_DIRECTIONS;

/// What `export --learning` adds to a file.
pub struct Basis<'a> {
    pub record: &'a BasisRecord,
    rescales: &'a [Rescale],
    directions: Matrix<'a>,
    /// For each of the head's classes, its mean and then its coordinates.
    means: &'a [u8],
}

/// Features, with their coordinate along each direction.
#[derive(Clone, Copy)]
pub struct Point<'a> {
    pub features: &'a [u8],
    pub coordinates: &'a [I32],
}

impl<'a> Basis<'a> {
    #[inline(never)]
    pub fn parse(file: &mut Reader<'a>) -> Option<Self> {
        let record: &BasisRecord = file.record()?;
        let (features, count) = (record.features as usize, record.directions as usize);
        if !(1..=MAX_FEATURES).contains(&features) || !(1..=MAX_DIRECTIONS).contains(&count) {
            return None;
        }
        Some(Self {
            record,
            rescales: file.slice(count)?,
            directions: Matrix::parse(file, Packing::Quads, record.directions, features)?,
            means: file.padded(record.means.checked_mul((features + 4 * count) as u32)?)?,
        })
    }

    pub fn coordinate_bytes(&self) -> usize {
        self.rescales.len() * size_of::<I32>()
    }

    /// The point at the start of `bytes`, and the bytes after it.
    pub fn point<'p>(&self, bytes: &'p [u8]) -> Option<(Point<'p>, &'p [u8])> {
        let (features, rest) = bytes.split_at_checked(self.record.features as usize)?;
        let (coordinates, rest) =
            <[I32]>::ref_from_prefix_with_elems(rest, self.rescales.len()).ok()?;
        Some((Point { features, coordinates }, rest))
    }

    pub fn means(&self) -> impl Iterator<Item = Point<'a>> {
        let pitch = self.record.features as usize + self.coordinate_bytes();
        self.means.chunks_exact(pitch.max(1)).filter_map(|bytes| Some(self.point(bytes)?.0))
    }

    /// The coordinates of features, and zeros after them.
    #[inline(never)]
    pub fn coordinates(&self, features: &[u8]) -> [I32; MAX_DIRECTIONS] {
        let mut work = [0u32; 3 * MAX_DIRECTIONS];
        let sums = self.directions.times_bytes(Native, features, work.as_mut_bytes());
        let mut coordinates = [I32::ZERO; MAX_DIRECTIONS];
        let sums = sums.unwrap_or_default().iter().zip(self.rescales);
        for (coordinate, (&sum, rescale)) in coordinates.iter_mut().zip(sums) {
            coordinate.set(rescale.apply_floor(sum));
        }
        coordinates
    }
}

impl Point<'_> {
    /// The squared distance, in squared levels.
    #[inline(never)]
    pub fn distance(self, other: Point) -> u32 {
        let along = self.coordinates.iter().zip(other.coordinates);
        let along = along.map(|(a, b)| u64::from(a.get().abs_diff(b.get()).min(1 << 24)).pow(2));
        let along = along.sum::<u64>() / u64::from(BasisRecord::LEVEL.pow(2));
        u64::from(squared_distance(self.features, other.features)).saturating_sub(along) as u32
    }
}
