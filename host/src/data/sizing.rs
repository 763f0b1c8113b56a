//! The size that images are brought to, and how.

use retinula_kernel::Shape;

use super::Input;
use crate::{Error, Result};

/// How images are resized.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Sizing {
    /// The size that they get.
    pub target: Target,
    /// Whether they keep their aspect ratio, with zeros around them. If not, they are stretched.
    pub pad: bool,
}

/// A size for images.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Target {
    /// Their own, which must be the same for all.
    #[default]
    Keep,
    /// Their median size, scaled down if it has more pixels than this.
    AtMost(usize),
    /// This height and width.
    Size(u32, u32),
    /// This shape, channels included.
    Shape(Shape),
}

impl From<Input> for Sizing {
    fn from(input: Input) -> Self {
        Self { target: Target::Shape(input.shape), pad: input.pad }
    }
}

impl Target {
    /// The shape that images of this one are brought to. A signal is never scaled down unasked.
    pub(super) fn apply(self, shape: Shape) -> Result<Shape> {
        let shape = match self {
            Self::AtMost(pixels)
                if shape.pixels() > pixels && shape.height > 1 && shape.width > 1 =>
            {
                let scale = (pixels as f64 / shape.pixels() as f64).sqrt();
                let side = |side: u32| ((f64::from(side) * scale).round() as u32).max(2);
                Shape { height: side(shape.height), width: side(shape.width), ..shape }
            }
            Self::Keep | Self::AtMost(_) => shape,
            Self::Size(height, width) => Shape { height, width, ..shape },
            Self::Shape(shape) => shape,
        };
        let problem = || {
            format!("images of {shape} must have from 1 to 16777216 values; give another --size")
        };
        shape.is_valid().then_some(shape).ok_or_else(|| Error::Setting(problem()))
    }
}
