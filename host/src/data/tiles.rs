//! Cutting images into tiles that do not overlap.

use std::path::Path;

use ndarray::{ArrayD, s};
use retinula_kernel::Shape;

use super::array::with_array;
use super::{Dataset, Options, Values};
use crate::recipe::Size;
use crate::{Error, Result};

/// Where an image came from.
#[derive(Clone, Copy, Debug)]
pub struct Tile {
    /// The index of the array's image, or of the picture's file.
    pub image: usize,
    /// Set if it is a tile of that.
    pub corner: Option<Corner>,
}

/// A tile's top left pixel.
#[derive(Clone, Copy, Debug)]
pub struct Corner {
    pub row: u32,
    pub column: u32,
}

/// The size of the tiles. They start at an image's top left, and what remains is left out.
#[derive(Clone, Copy)]
pub struct Grid {
    pub height: u32,
    pub width: u32,
}

impl Grid {
    /// `image` says whether the data are signals, along which a single number applies.
    pub fn new(size: Size, image: Shape) -> Result<Self> {
        let (height, width) = size.on(image);
        if height == 0 || width == 0 {
            return Err(Error::Setting(format!(
                "`tile` is {height}x{width}, but must be at least 1x1"
            )));
        }
        Ok(Self { height, width })
    }

    pub fn count(self, image: Shape) -> usize {
        (image.height / self.height) as usize * (image.width / self.width) as usize
    }

    /// The tiles of an image, row by row.
    pub fn corners(self, image: Shape) -> impl Iterator<Item = Corner> {
        (0..image.height / self.height).flat_map(move |y| {
            (0..image.width / self.width)
                .map(move |x| Corner { row: y * self.height, column: x * self.width })
        })
    }

    /// The error for data that gives no tile.
    pub fn misfit(self, path: &Path, image: Shape) -> Error {
        let (height, width) = (image.height, image.width);
        Error::data(
            path,
            format!("no tile of {self} fits in images of {height}x{width}; give a smaller --tile"),
        )
    }
}

impl std::fmt::Display for Grid {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}x{}", self.height, self.width)
    }
}

/// Cuts the parts of an array in turn. Pictures pass through, since they are cut as they are decoded.
pub struct Cutter {
    size: Option<Size>,
    /// The tiles that the limit still allows.
    left: usize,
}

impl Cutter {
    pub fn new(options: &Options) -> Self {
        Self { size: options.tile, left: options.limit.unwrap_or(usize::MAX) }
    }

    pub fn cut(&mut self, mut part: Dataset) -> Result<Dataset> {
        let is_array = part.files.is_empty() && part.previews.is_empty();
        let Some(size) = self.size.filter(|_| is_array) else {
            return Ok(part);
        };
        let shape = part.shape();
        let grid = Grid::new(size, shape)?;
        if grid.count(shape) == 0 {
            return Err(grid.misfit(&part.path, shape));
        }
        let tiles = (0..part.len()).flat_map(|image| {
            grid.corners(shape).map(move |corner| Tile { image, corner: Some(corner) })
        });
        part.tiles = tiles.take(self.left).collect();
        (self.left, part.place) = (self.left - part.tiles.len(), None);
        part.total = part.total.saturating_mul(grid.count(shape));
        with_array!(&mut part.values, array => *array = gather(array, grid, &part.tiles));
        let images = || part.tiles.iter().map(|tile| tile.image).collect::<Vec<_>>();
        part.labels = part.labels.as_ref().map(|labels| labels.select(&images()));
        Ok(part)
    }
}

fn gather<T: Clone>(images: &ArrayD<T>, grid: Grid, tiles: &[Tile]) -> ArrayD<T> {
    let (height, width) = (grid.height as usize, grid.width as usize);
    let axes = vec![tiles.len(), height, width, images.shape()[3]];
    let mut values = Vec::with_capacity(axes.iter().product());
    for &Tile { image, corner } in tiles {
        let (y, x) = corner.map_or((0, 0), |corner| (corner.row as usize, corner.column as usize));
        values.extend(images.slice(s![image, y..y + height, x..x + width, ..]).iter().cloned());
    }
    ArrayD::from_shape_vec(axes, values).expect("whole tiles")
}
