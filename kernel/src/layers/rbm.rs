//! Hidden units in groups that each see one window of the input. With its visible half, the layer
//! also gives the RBM's free energy and reconstructs its input.

use core::iter::zip;

use super::activation::Activation;
use super::matrix::Matrix;
use super::{Buffers, Cost, Layer, Placement, Plan, carve};
use crate::format::{Group, Packing, Quad, RbmRecord, Reader, Rescale, TABLE_LEN};
use crate::tile::{Runs, Tile};
use crate::{Shape, Window, wide};

/// Bounds on a unit's input, and on a Gaussian unit's distance from its mean, in levels. With them
/// a unit's terms fit 32 bits, and the energy 64.
const MAX_INPUT: i32 = 1 << 20;
const MAX_DISTANCE: i32 = 1 << 13;

pub struct Rbm<'a> {
    input: Shape,
    groups: &'a [Group],
    hidden: Activation<'a>,
    /// All groups' weights.
    weights: &'a [u8],
    packing: Packing,
    visible: Option<Visible<'a>>,
}

struct Visible<'a> {
    /// What brings each hidden unit's weights to a common scale.
    gains: &'a [u32],
    /// `ln(1 + e^-|z|)` in 2⁻¹⁶ nats, by the levels in `|z|`.
    softplus: &'a [u16; TABLE_LEN / 2],
    activation: Activation<'a>,
    /// Empty for binary units.
    precisions: &'a [u32],
}

impl<'a> Layer<'a> for Rbm<'a> {
    #[inline(never)]
    fn parse(body: &mut Reader<'a>, input: Shape, packing: Packing) -> Option<Self> {
        let &RbmRecord { groups, table_bytes, visible } = body.record()?;
        let groups: &[Group] = body.slice(groups as usize)?;
        let units = groups.iter().try_fold(0u32, |units, group| {
            let fits =
                |start: u32, length: u32, side| length > 0 && start.saturating_add(length) <= side;
            let is_valid = fits(group.top, group.height, input.height)
                && fits(group.left, group.width, input.width);
            units.checked_add(group.units).filter(|_| is_valid && group.units > 0)
        });
        let units = units.filter(|&units| Shape::new(1, 1, units).is_valid())?;
        let hidden = Activation::parse(body, units, table_bytes)?;
        let weights = body.0;
        for group in groups {
            Matrix::parse(body, packing, group.units, depth(group, input))?;
        }
        let values = input.values();
        let visible = match visible {
            0 => None,
            RbmRecord::BINARY | RbmRecord::GAUSSIAN if values <= RbmRecord::MAX_VISIBLE => {
                Some(Visible {
                    gains: body.slice(units as usize)?,
                    softplus: body.record()?,
                    activation: Activation::parse(body, values as u32, TABLE_LEN as u32)?,
                    precisions: body.slice(if visible == RbmRecord::GAUSSIAN {
                        values
                    } else {
                        0
                    })?,
                })
            }
            _ => return None,
        };
        Some(Self { input, groups, hidden, weights, packing, visible })
    }

    fn is_sound(&self, packing: Packing) -> bool {
        match self.visible {
            Some(_) => packing == Packing::Quads,
            None => self.each_group(&mut |_, weights| weights.is_sound().then_some(())).is_some(),
        }
    }

    fn plan(&self, _lanes: usize) -> Plan {
        let (placement, mut work_bytes) = match self.visible {
            Some(_) => (Placement::WithEnergy, self.input.values() * size_of::<i32>()),
            None => (Placement::Beside, 0),
        };
        self.each_group(&mut |group, weights| {
            work_bytes = work_bytes.max(self.copied(group) + weights.work_bytes());
            Some(())
        });
        Plan { output: Shape::new(1, 1, self.hidden.rescales.len() as u32), placement, work_bytes }
    }

    fn cost(&self) -> Cost {
        let macs = |group| depth(group, self.input) as u64 * u64::from(group.units);
        let ways = if self.visible.is_some() { 2 } else { 1 };
        Cost { macs: ways * self.groups.iter().map(macs).sum::<u64>(), filters: 0 }
    }

    #[inline(always)]
    fn run<const L: usize, T: Tile<L>>(&self, tile: T, buffers: Buffers) -> Option<()> {
        let Buffers { input, output, work } = buffers;
        let (hidden, trailer) = output.split_at_mut_checked(self.hidden.rescales.len())?;
        let (mut first, mut energy) = (0, 0);
        self.each_group(&mut |group, weights| {
            let (copy, work) = work.split_at_mut_checked(self.copied(group))?;
            let (corner, runs) = self.window(group);
            let mut window = input.get(corner..)?;
            if !copy.is_empty() {
                tile.copy(window, runs, copy)?;
                window = copy;
            }
            let sums = weights.times_bytes(tile, window.get(..runs.count * runs.length)?, work)?;
            let units = first..first + group.units as usize;
            let activation = self.hidden.part(units.clone())?;
            if let Some(visible) = self.visible.as_ref() {
                energy -= zip(sums, activation.rescales)
                    .map(|(&sum, &rescale)| i64::from(visible.softplus(unit_input(rescale, sum))))
                    .sum::<i64>();
            }
            first = units.end;
            activation.apply(sums, hidden.get_mut(units)?)
        })?;

        let Some(visible) = self.visible.as_ref() else { return Some(()) };
        let energy =
            ((energy + visible.energy(input)) >> 8).clamp(i32::MIN.into(), i32::MAX.into());
        let means = zip(self.visible_sums(hidden, work)?, visible.activation.rescales);
        let squares = zip(means, input).map(|((&sum, rescale), &byte)| {
            let miss = u32::from(visible.activation.byte(rescale.apply_floor(sum)).abs_diff(byte));
            u64::from(miss * miss)
        });
        let error = wide::divide(256 * squares.sum::<u64>(), input.len() as u64);
        let (low, high) = trailer.split_first_chunk_mut()?;
        (*low, *high.first_chunk_mut()?) =
            ((energy as i32).to_le_bytes(), (error as u32).to_le_bytes());
        Some(())
    }
}

impl<'a> Rbm<'a> {
    /// Writes the visible units' means, given the hidden units' bytes. `None` without a visible half.
    pub fn reconstruct(&self, buffers: Buffers) -> Option<()> {
        let sums = self.visible_sums(buffers.input, buffers.work)?;
        self.visible.as_ref()?.activation.apply(sums, buffers.output)
    }

    /// Each row of weights times its unit's state. Pairs of units that are off are skipped.
    #[inline(never)]
    fn visible_sums<'w>(&self, hidden: &[u8], mut work: &'w mut [u8]) -> Option<&'w [i32]> {
        let sums = carve::<i32>(&mut work, self.input.values())?;
        sums.fill(0);
        let states = zip(hidden, self.visible.as_ref()?.gains);
        let mut states = states
            .map(|(&byte, gain)| (gain.wrapping_mul(byte.into()).wrapping_add(128) >> 8) as i32);
        self.each_group(&mut |group, weights| {
            let (corner, runs) = self.window(group);
            for pair in 0..weights.row_pairs {
                let first = states.next()?;
                let second = if 2 * pair + 1 < group.units as usize { states.next()? } else { 0 };
                let mut columns = weights.pair(pair)?;
                for run in 0..if first | second == 0 { 0 } else { runs.count } {
                    let sums = sums.get_mut(corner + run * runs.pitch..)?;
                    for (sum, &mixed) in zip(sums, columns.split_off(..runs.length)?) {
                        let [a, b] = Quad::split(mixed);
                        let both = a.wrapping_mul(first).wrapping_add(b.wrapping_mul(second));
                        *sum = sum.wrapping_add(both);
                    }
                }
            }
            Some(())
        })?;
        Some(sums)
    }

    #[inline(never)]
    fn each_group(&self, visit: &mut dyn FnMut(&Group, &Matrix) -> Option<()>) -> Option<()> {
        let mut weights = Reader(self.weights);
        self.groups.iter().try_for_each(|group| {
            let depth = depth(group, self.input);
            visit(group, &Matrix::parse(&mut weights, self.packing, group.units, depth)?)
        })
    }

    /// Where a group's window starts in the input, and its runs from there.
    fn window(&self, group: &Group) -> (usize, Runs) {
        let window = Window { height: group.height, width: group.width, stride: 1 };
        (self.input.offset(group.top as usize, group.left as usize), Runs::new(window, self.input))
    }

    /// The work memory for a window that must be copied, as its values do not lie in one run.
    fn copied(&self, group: &Group) -> usize {
        let is_one_run = group.height == 1 || group.width == self.input.width;
        if is_one_run { 0 } else { depth(group, self.input).next_multiple_of(4) }
    }
}

impl Visible<'_> {
    /// `ln(1 + e^z)` in 2⁻¹⁶ nats.
    fn softplus(&self, input: i32) -> i32 {
        let rest = self.softplus.get(input.unsigned_abs() as usize).copied().unwrap_or(0);
        input.max(0) * ((1 << 16) / RbmRecord::LEVELS) + i32::from(rest)
    }

    /// The visible units' own part of the energy, in 2⁻¹⁶ nats.
    fn energy(&self, input: &[u8]) -> i64 {
        let units = zip(input, self.activation.rescales);
        if self.precisions.is_empty() {
            let terms = units.map(|(&byte, &rescale)| i32::from(byte) * unit_input(rescale, 0));
            // A byte is 1/255 and a level 1/64, so their product is 257/64 of the unit.
            return (-257 * terms.map(i64::from).sum::<i64>()) >> 6;
        }
        let terms = zip(units, self.precisions).map(|((&byte, rescale), &precision)| {
            let distance = (4 * i32::from(byte)).saturating_sub(rescale.apply_floor(0));
            let distance = distance.clamp(-MAX_DISTANCE, MAX_DISTANCE);
            ((u64::from((distance * distance) as u32) * u64::from(precision)) >> 16) as i64
        });
        terms.sum()
    }
}

/// A logistic unit's input, in levels.
#[inline(never)]
fn unit_input(rescale: Rescale, sum: i32) -> i32 {
    rescale.apply_floor(sum).saturating_sub(RbmRecord::ZERO_LEVEL).clamp(-MAX_INPUT, MAX_INPUT)
}

fn depth(group: &Group, input: Shape) -> usize {
    Shape { height: group.height, width: group.width, ..input }.values()
}
