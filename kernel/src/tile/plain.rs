//! Loops in plain Rust, which serve any core that has none of its own.

use core::iter::zip;

use zerocopy::IntoBytes;

use super::{Entry, Input, Merge, Pair, Rows, Runs, Scaling};
use crate::format::Quad;

/// Repeats a statement for each index under a constant. Up to 8, it does so without a loop, which a
/// build for size would keep.
macro_rules! unroll {
    ($index:ident in $count:expr => $body:expr) => {
        if $count > 8 {
            for $index in 0..$count {
                $body;
            }
        } else {
            unroll!($index in $count => $body; 0 1 2 3 4 5 6 7);
        }
    };
    ($index:ident in $count:expr => $body:expr; $($value:literal)*) => {
        $(if $value < $count {
            let $index: usize = $value;
            $body;
        })*
    };
}
pub(crate) use unroll;

/// The sums of `256 * a + b` and of `b`, for two rows and `L` columns.
#[derive(Clone, Copy)]
pub struct Mixed<const L: usize>(pub [i32; L], pub [i32; L]);

impl<const L: usize> Mixed<L> {
    pub const ZERO: Self = Self([0; L], [0; L]);

    #[inline(always)]
    pub fn add(&mut self, Quad(weights): &Quad, step: &[Pair; L]) {
        unroll!(half in 2 => unroll!(lane in L => {
            // Read as a byte and first, the second row's weight is one load.
            let b = i32::from(weights[half].as_bytes().first().map_or(0, |&low| low as i8));
            let (weight, input) = (weights[half], step[lane].0[half]);
            #[allow(clippy::useless_conversion, reason = "some cores' inputs are whole words")]
            let input = i32::from(input);
            self.0[lane] = self.0[lane].wrapping_add(i32::from(weight) * input);
            self.1[lane] += b * input;
        }));
    }

    /// The sums of rows `a` and `b`.
    #[inline(always)]
    pub fn rows(self) -> [[i32; L]; 2] {
        let Self(mut a, b) = self;
        unroll!(lane in L => a[lane] = a[lane].wrapping_sub(b[lane]) >> 8);
        [a, b]
    }
}

impl Mixed<1> {
    #[inline(always)]
    pub fn add_to(self, sums: &mut [i32; 2]) {
        let [[a], [b]] = self.rows();
        *sums = [sums[0].wrapping_add(a), sums[1].wrapping_add(b)];
    }
}

#[inline(never)]
pub fn sparse_column(
    weights: Rows,
    steps: usize,
    inputs: &[Entry],
    sums: &mut [[i32; 2]],
) -> Option<()> {
    for (index, sums) in sums.iter_mut().enumerate() {
        let (quads, mut mixed) = (weights.pair(index, steps)?, Mixed::ZERO);
        for entries in inputs.as_chunks::<{ Entry::BATCH }>().0 {
            unroll!(i in Entry::BATCH => {
                mixed.add(quads.get(entries[i].step as usize)?, &[entries[i].pair]);
            });
        }
        mixed.add_to(sums);
    }
    Some(())
}

#[inline(always)]
pub fn gather<const L: usize, T: Copy>(
    map: &[T],
    corners: &[usize; L],
    window: Runs,
    columns: &mut [[Pair; L]],
    convert: impl Fn(T) -> Input,
) -> Option<()> {
    // With one length for all lanes, a place's bounds are checked once.
    let (mut patches, span) = ([map; L], window.span(map)?.len());
    unroll!(lane in L => patches[lane] = map.get(corners[lane]..)?.get(..span)?);
    let read = |lane: usize, at: usize| Some(convert(*patches[lane].get(at)?));

    // A run of odd length leaves a step open for the next to close.
    let (mut steps, mut open) = (columns.iter_mut(), None::<&mut [Pair; L]>);
    for run in 0..window.count {
        let mut at = run * window.pitch;
        let end = (at + window.length).min(span);
        if let Some(step) = open.take() {
            unroll!(lane in L => step[lane].0[1] = read(lane, at)?);
            at += 1;
        }
        while at < end.saturating_sub(1) {
            let step = steps.next()?;
            unroll!(lane in L => step[lane] = Pair([read(lane, at)?, read(lane, at + 1)?]));
            at += 2;
        }
        if at < end {
            let step = open.insert(steps.next()?);
            unroll!(lane in L => step[lane] = Pair([read(lane, at)?, 0]));
        }
    }
    Some(())
}

#[inline(always)]
pub fn copy(map: &[u8], window: Runs, mut copy: &mut [u8]) -> Option<()> {
    for run in 0..window.count {
        let from = map.get(run * window.pitch..)?;
        zip(copy.split_off_mut(..window.length)?, from).for_each(|(to, from)| *to = *from);
    }
    Some(())
}

/// The form that takes least code.
#[inline(always)]
pub fn merge<const L: usize>(
    targets: &mut [[i32; L]],
    sums: &[[i32; L]],
    merge: Merge,
) -> Option<()> {
    let mut targets = targets.iter_mut();
    for sums in sums {
        for sign in 0..merge.shift() as i32 {
            for (target, sum) in zip(targets.next()?, sums) {
                let sum = sum.wrapping_mul(1 - 2 * sign);
                *target = if merge.raises { sum.max(*target) } else { sum };
            }
        }
    }
    Some(())
}

/// [`merge`] for the pair of rows at an index, whose sums are still in registers.
#[inline(always)]
#[allow(dead_code, reason = "tiles in assembly have their own")]
pub fn merge_pair<const L: usize>(
    targets: &mut [[i32; L]],
    index: usize,
    sums: [[i32; L]; 2],
    merge: Merge,
) -> Option<()> {
    #[inline(always)]
    fn put<const L: usize>(targets: &mut [i32; L], sums: [i32; L], sign: i32, raises: bool) {
        match raises {
            true => unroll!(i in L => targets[i] = targets[i].max(sums[i].wrapping_mul(sign))),
            false => unroll!(i in L => targets[i] = sums[i].wrapping_mul(sign)),
        }
    }
    if merge.negates {
        let targets = targets.as_chunks_mut::<4>().0.get_mut(index)?;
        unroll!(i in 4 => put(&mut targets[i], sums[i / 2], [1, -1][i % 2], merge.raises));
    } else {
        let targets = targets.as_chunks_mut::<2>().0.get_mut(index)?;
        unroll!(i in 2 => put(&mut targets[i], sums[i], 1, merge.raises));
    }
    Some(())
}

/// [`Tile::totals`](super::Tile::totals) for `W` channels at a time, whose totals stay in registers.
/// The last of them may overlap those before.
#[inline(always)]
pub fn totals<const W: usize>(
    map: &[u8],
    runs: Runs,
    is_sum: bool,
    totals: &mut [u32],
) -> Option<()> {
    let (channels, mut first) = (totals.len(), 0);
    while first < channels {
        first = first.min(channels.checked_sub(W)?);
        let mut found = [0; W];
        for run in 0..runs.count {
            let mut pixels = map.get(run * runs.pitch..)?.get(first..runs.length)?;
            while let Some(pixel) = pixels.first_chunk::<W>() {
                match is_sum {
                    true => unroll!(i in W => found[i] += u32::from(pixel[i])),
                    false => unroll!(i in W => found[i] = found[i].max(pixel[i].into())),
                }
                let Some(later) = pixels.get(channels..) else { break };
                pixels = later;
            }
        }
        *totals.get_mut(first..)?.first_chunk_mut()? = found;
        first += W;
    }
    Some(())
}

/// [`Tile::widen`](super::Tile::widen), `N` pairs at a time.
#[inline(always)]
pub fn widen<const N: usize>(bytes: &[u8], pairs: &mut [Pair]) -> Option<()> {
    let (whole, pairs) = (bytes.as_chunks::<2>().0, pairs.get_mut(..bytes.len().div_ceil(2))?);
    let (groups, rest) = whole.as_chunks::<N>();
    let (grouped, later) = pairs.split_at_mut_checked(N * groups.len())?;
    for (pairs, bytes) in zip(grouped.as_chunks_mut::<N>().0, groups) {
        unroll!(i in N => pairs[i] = Pair([bytes[i][0].into(), bytes[i][1].into()]));
    }
    zip(later, rest).for_each(|(pair, &[x, y])| *pair = Pair([x.into(), y.into()]));
    if bytes.len() % 2 == 1 {
        *pairs.last_mut()? = Pair([(*bytes.last()?).into(), 0]);
    }
    Some(())
}

/// [`Tile::scale`](super::Tile::scale) for `W` lanes, from the `first` on.
#[inline(always)]
pub fn scale<const L: usize, const W: usize>(
    columns: &mut [[Pair; L]],
    first: usize,
    scaling: impl Fn(u32, u32) -> Scaling,
) -> Option<()> {
    (first <= L - W).then_some(())?;
    let (mut sums, mut squares) = ([0u32; W], [0u32; W]);
    for step in columns.iter() {
        unroll!(lane in W => {
            let [x, y] = step[first + lane].values();
            sums[lane] += (x + y) as u32;
            squares[lane] += (x * x + y * y) as u32;
        });
    }
    // One array a field makes vectors.
    let (mut multipliers, mut offsets, mut shifts, mut levels) = ([0; W], [0; W], [0; W], [0; W]);
    unroll!(lane in W => {
        let Scaling { multiplier, offset, shift, level } = scaling(sums[lane], squares[lane]);
        (multipliers[lane], offsets[lane], shifts[lane], levels[lane]) = (multiplier, offset, shift, level);
    });
    for step in columns {
        unroll!(lane in W => {
            let (multiplier, offset) = (multipliers[lane], offsets[lane]);
            let scaling = Scaling { multiplier, offset, shift: shifts[lane], level: levels[lane] };
            let [x, y] = step[first + lane].values();
            step[first + lane] = Pair::new([scaling.apply(x), scaling.apply(y)]);
        });
    }
    Some(())
}
