//! The linear head: one integer score a class, all on one scale.

use super::matrix::Matrix;
use super::{Buffers, Cost, Layer, Placement, Plan, carve};
use crate::Shape;
use crate::format::{LinearRecord, Packing, Reader, Rescale};
use crate::tile::Tile;

pub struct Linear<'a> {
    inputs: usize,
    output: Shape,
    logit_step: f32,
    rescales: &'a [Rescale],
    weights: Matrix<'a>,
}

impl<'a> Layer<'a> for Linear<'a> {
    #[inline(never)]
    fn parse(body: &mut Reader<'a>, input: Shape, packing: Packing) -> Option<Self> {
        let &LinearRecord { classes, logit_step } = body.record()?;
        Some(Self {
            inputs: input.values(),
            output: Some(Shape::new(1, 1, classes)).filter(|shape| shape.is_valid())?,
            logit_step: Some(logit_step)
                .filter(|step| step.is_normal() && step.is_sign_positive())?,
            rescales: body.slice(classes as usize)?,
            weights: Matrix::parse(body, packing, classes, input.values())?,
        })
    }

    fn is_sound(&self, _packing: Packing) -> bool {
        self.weights.is_sound()
    }

    fn plan(&self, _lanes: usize) -> Plan {
        Plan {
            output: self.output,
            placement: Placement::Scores { logit_step: self.logit_step, map_bytes: 0 },
            work_bytes: self.weights.work_bytes(),
        }
    }

    fn cost(&self) -> Cost {
        Cost { macs: self.inputs as u64 * u64::from(self.output.channels), filters: 0 }
    }

    #[inline(always)]
    fn run<const L: usize, T: Tile<L>>(&self, tile: T, mut buffers: Buffers) -> Option<()> {
        let sums = self.weights.times_bytes(tile, buffers.input, buffers.work)?;
        let scores = carve::<i32>(&mut buffers.output, self.rescales.len())?;
        for ((score, &sum), rescale) in scores.iter_mut().zip(sums).zip(self.rescales) {
            *score = rescale.apply_floor(sum);
        }
        Some(())
    }
}
