//! The shapes of a layer whose filters slide over its input, and errors that name its keys.

use retinula_kernel::{Pooling, Shape, Window};

use crate::network::Average;
use crate::recipe::Size;
use crate::{Error, Result};

/// The grid of blocks after the max-pool.
pub fn blocks(input: Shape, window: Window, pooling: Pooling) -> Result<Shape> {
    let positions = window.positions(input);
    let positions =
        positions.ok_or(misfit("size", window.height, window.width, input, "of the input"))?;
    let blocks = pooling.blocks(positions);
    blocks.ok_or(misfit("pool", pooling.height, pooling.width, positions, "filter positions"))
}

fn misfit(key: &str, height: u32, width: u32, on: Shape, what: &str) -> Error {
    let problem = format!("must be from 1x1 to the {}x{} {what}", on.height, on.width);
    Error::Recipe(format!("`{key}` is {height}x{width}, but {problem}"))
}

/// Half of the average's shorter side, rounded up.
pub fn default_average_stride(average: Size, input: Shape) -> u32 {
    let (height, width) = average.on(input);
    let sides = [(height, input.height), (width, input.width)];
    let shortest = sides.iter().filter(|(_, length)| *length > 1).map(|(side, _)| *side).min();
    shortest.unwrap_or(1).div_ceil(2).max(1)
}

/// The stage after the max-pool, if there is one. Its window is cut to the map's size.
pub fn average(size: Size, stride: u32, pooled: Shape) -> Result<Option<Average>> {
    let (height, width) = size.on(pooled);
    if (height, width, stride) == (1, 1, 1) {
        return Ok(None);
    }
    let window =
        Window { height: height.min(pooled.height), width: width.min(pooled.width), stride };
    Average::new(pooled, window).map(Some).ok_or_else(|| {
        let rule =
            "both must be at least 1, the stride at most the size, and the area at most 65536";
        Error::Recipe(format!(
            "`average` is {height}x{width} and `average_stride` {stride}: {rule}"
        ))
    })
}
