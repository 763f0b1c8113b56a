//! A fully connected layer. With the logistic function as its table, it is an RBM's hidden layer.

use super::activation::Activation;
use super::matrix::Matrix;
use super::{Buffers, Cost, Layer, Placement, Plan};
use crate::Shape;
use crate::format::{DenseRecord, Packing, Reader};
use crate::tile::Tile;

pub struct Dense<'a> {
    inputs: usize,
    output: Shape,
    activation: Activation<'a>,
    weights: Matrix<'a>,
}

impl<'a> Layer<'a> for Dense<'a> {
    #[inline(never)]
    fn parse(body: &mut Reader<'a>, input: Shape, packing: Packing) -> Option<Self> {
        let &DenseRecord { units, table_bytes } = body.record()?;
        Some(Self {
            inputs: input.values(),
            output: Some(Shape::new(1, 1, units)).filter(|shape| shape.is_valid())?,
            activation: Activation::parse(body, units, table_bytes)?,
            weights: Matrix::parse(body, packing, units, input.values())?,
        })
    }

    fn is_sound(&self, _packing: Packing) -> bool {
        self.weights.is_sound()
    }

    fn plan(&self, _lanes: usize) -> Plan {
        Plan {
            output: self.output,
            placement: Placement::Beside,
            work_bytes: self.weights.work_bytes(),
        }
    }

    fn cost(&self) -> Cost {
        Cost { macs: self.inputs as u64 * u64::from(self.output.channels), filters: 0 }
    }

    #[inline(always)]
    fn run<const L: usize, T: Tile<L>>(&self, tile: T, buffers: Buffers) -> Option<()> {
        let sums = self.weights.times_bytes(tile, buffers.input, buffers.work)?;
        self.activation.apply(sums, buffers.output)
    }
}
