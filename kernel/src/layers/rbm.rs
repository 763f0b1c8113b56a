//! Hidden units in groups that each see one window of the input. With its visible half, the layer
//! also gives the RBM's free energy and reconstructs its input.

use core::iter::zip;

use super::activation::Activation;
use super::matrix::Matrix;
use super::{Buffers, Layer, Placement, Plan, carve};
use crate::Shape;
use crate::format::{Group, RbmRecord, Reader, Rescale, TABLE_LEN};
use crate::tile::Tile;

/// Bounds on a unit's input, and on a Gaussian unit's distance from its mean, in levels. With them
/// the energy fits 64 bits.
const MAX_INPUT: i64 = 1 << 20;
const MAX_DISTANCE: i64 = 1 << 13;

pub struct Rbm<'a> {
    input: Shape,
    groups: &'a [Group],
    hidden: Activation<'a>,
    /// All groups' weights.
    weights: &'a [u8],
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
    fn parse(body: &mut Reader<'a>, input: Shape) -> Option<Self> {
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
            Matrix::parse(body, group.units, depth(group, input))?;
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
        Some(Self { input, groups, hidden, weights, visible })
    }

    fn plan(&self, _lanes: usize) -> Plan {
        let (mut work_bytes, mut macs) = (0, 0);
        for (group, weights) in self.groups() {
            let depth = depth(group, self.input);
            work_bytes =
                work_bytes.max(self.copied(group).next_multiple_of(4) + weights.work_bytes());
            macs += depth as u64 * u64::from(group.units);
        }
        let output = Shape::new(1, 1, self.hidden.rescales.len() as u32);
        let plan = Plan {
            name: "rbm",
            output,
            placement: Placement::Beside,
            work_bytes,
            macs,
            filters: 0,
        };
        if self.visible.is_none() {
            return plan;
        }
        let work_bytes = work_bytes.max(self.input.values() * size_of::<i32>());
        Plan { placement: Placement::WithEnergy, work_bytes, macs: 2 * macs, ..plan }
    }

    #[inline(always)]
    fn run<const L: usize>(&self, tile: impl Tile<L>, buffers: Buffers) -> Option<()> {
        let Buffers { input, output, work } = buffers;
        let (hidden, trailer) = output.split_at_mut_checked(self.hidden.rescales.len())?;
        let (mut first, mut energy) = (0, 0);
        for (group, weights) in self.groups() {
            let (copy, work) = work.split_at_mut_checked(self.copied(group).next_multiple_of(4))?;
            let window = if copy.is_empty() {
                input.get(group.runs(self.input).next()?.start..)?
            } else {
                let rows =
                    copy.chunks_exact_mut(group.width as usize * self.input.channels as usize);
                for (row, run) in zip(rows, group.runs(self.input)) {
                    zip(row, input.get(run)?).for_each(|(to, from)| *to = *from);
                }
                copy
            };
            let sums = weights.times_bytes(tile, window.get(..depth(group, self.input))?, work)?;
            let units = first..first + group.units as usize;
            let activation = self.hidden.part(units.clone())?;
            activation.apply(sums.iter().copied(), hidden.get_mut(units.clone())?);
            if let Some(visible) = &self.visible {
                energy -= zip(sums, activation.rescales)
                    .map(|(&sum, &rescale)| visible.softplus(unit_input(rescale, sum)))
                    .sum::<i64>();
            }
            first = units.end;
        }

        let Some(visible) = &self.visible else { return Some(()) };
        let energy =
            ((energy + visible.energy(input)) >> 8).clamp(i32::MIN.into(), i32::MAX.into());
        let means = zip(self.visible_sums(hidden, work)?, visible.activation.rescales);
        let squares = zip(means, input).map(|((&sum, rescale), &byte)| {
            u64::from(visible.activation.byte(rescale.apply_floor(sum)).abs_diff(byte)).pow(2)
        });
        let error = (256 * squares.sum::<u64>()).checked_div(input.len() as u64)?;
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
        self.visible.as_ref()?.activation.apply(sums.iter().copied(), buffers.output);
        Some(())
    }

    fn visible_sums<'w>(&self, hidden: &[u8], mut work: &'w mut [u8]) -> Option<&'w [i32]> {
        let sums = carve::<i32>(&mut work, self.input.values())?;
        sums.fill(0);
        let states = zip(hidden, self.visible.as_ref()?.gains);
        let mut states = states
            .map(|(&byte, gain)| (gain.wrapping_mul(byte.into()).wrapping_add(128) >> 8) as i32);
        for (group, weights) in self.groups() {
            weights.add_transposed(
                states.by_ref().take(group.units as usize),
                || group.runs(self.input),
                sums,
            )?;
        }
        Some(sums)
    }

    fn groups(&self) -> impl Iterator<Item = (&'a Group, Matrix<'a>)> {
        let (mut weights, input) = (Reader(self.weights), self.input);
        self.groups.iter().map_while(move |group| {
            Some((group, Matrix::parse(&mut weights, group.units, depth(group, input))?))
        })
    }

    /// The values of a window that must be copied, as they do not lie in one run.
    fn copied(&self, group: &Group) -> usize {
        if group.height == 1 || group.width == self.input.width {
            0
        } else {
            depth(group, self.input)
        }
    }
}

impl Visible<'_> {
    /// `ln(1 + e^z)` in 2⁻¹⁶ nats.
    fn softplus(&self, input: i64) -> i64 {
        let rest = self.softplus.get(input.unsigned_abs() as usize).copied().unwrap_or(0);
        input.max(0) * i64::from((1 << 16) / RbmRecord::LEVELS) + i64::from(rest)
    }

    /// The visible units' own part of the energy, in 2⁻¹⁶ nats.
    fn energy(&self, input: &[u8]) -> i64 {
        let units = zip(input, self.activation.rescales);
        if self.precisions.is_empty() {
            let sum: i64 =
                units.map(|(&byte, &rescale)| i64::from(byte) * unit_input(rescale, 0)).sum();
            // A byte is 1/255 and a level 1/64, so their product is 257/64 of the unit.
            return (-257 * sum) >> 6;
        }
        let terms = zip(units, self.precisions).map(|((&byte, rescale), &precision)| {
            let distance = (4 * i64::from(byte) - i64::from(rescale.apply_floor(0)))
                .clamp(-MAX_DISTANCE, MAX_DISTANCE);
            (distance * distance * i64::from(precision)) >> 16
        });
        terms.sum()
    }
}

/// A logistic unit's input, in levels.
fn unit_input(rescale: Rescale, sum: i32) -> i64 {
    (i64::from(rescale.apply_floor(sum)) - i64::from(RbmRecord::ZERO_LEVEL))
        .clamp(-MAX_INPUT, MAX_INPUT)
}

fn depth(group: &Group, input: Shape) -> usize {
    Shape { height: group.height, width: group.width, ..input }.values()
}
