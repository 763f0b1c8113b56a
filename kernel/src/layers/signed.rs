//! One signed channel from each filter's two: the value of larger magnitude, computed in place.

use super::{Buffers, Layer, Placement, Plan};
use crate::Shape;
use crate::format::{Packing, Reader};
use crate::tile::Tile;

pub struct Signed {
    output: Shape,
}

impl<'a> Layer<'a> for Signed {
    #[inline(never)]
    fn parse(_body: &mut Reader<'a>, input: Shape, _packing: Packing) -> Option<Self> {
        let output = Shape { channels: input.channels / 2, ..input };
        input.channels.is_multiple_of(2).then_some(Self { output })
    }

    fn plan(&self, _lanes: usize) -> Plan {
        Plan { output: self.output, placement: Placement::InPlace, work_bytes: 0 }
    }

    #[inline(always)]
    fn run<const L: usize, T: Tile<L>>(&self, _tile: T, buffers: Buffers) -> Option<()> {
        for index in 0..self.output.values() {
            let &[high, low] = buffers.output.get(2 * index..)?.first_chunk()?;
            *buffers.output.get_mut(index)? =
                if high >= low { 128 + high / 2 } else { 128 - low / 2 };
        }
        Some(())
    }
}
