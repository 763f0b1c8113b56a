//! A layer's filters, as an integer model holds them, and the way from its outputs back to its
//! input.

use std::iter::zip;

use ndarray::{Array2, Array3, ArrayView3, s};
use retinula_kernel::format::{
    AverageRecord, ConvRecord, DenseRecord, FactorRecord, Group, Packing, Quad, RbmRecord, Rescale,
};
use retinula_kernel::{Pooling, Shape, Window};
use zerocopy::FromBytes;

use super::cube;
use crate::math::linalg::product;
use crate::rtn::{Record, Rtn};

/// Filters, and the part of their input that each pixel of their output stands for.
pub struct Bank {
    /// One row a filter.
    pub filters: Array2<f32>,
    /// The shape of each.
    pub patch: Shape,
    /// Down and across: the input's pixels from one pixel of the output to the next.
    step: [usize; 2],
    /// Likewise: from the first position of a filter under one pixel of the output to the last.
    reach: [usize; 2],
}

impl Bank {
    /// Filters at each position of a window, which are then pooled.
    pub fn sliding(filters: Array2<f32>, input: Shape, window: Window, pooling: Pooling) -> Self {
        let stride = window.stride as usize;
        let step = [pooling.height, pooling.width].map(|side| side as usize * stride);
        Self { filters, patch: window.patch(input), step, reach: step.map(|step| step - stride) }
    }

    fn whole(filters: Array2<f32>, patch: Shape) -> Self {
        Self { filters, patch, step: [1; 2], reach: [0; 2] }
    }

    /// Takes account of a mean over the outputs.
    pub fn average(&mut self, window: Window) {
        for (axis, side) in [window.height, window.width].into_iter().enumerate() {
            self.reach[axis] += (side as usize - 1) * self.step[axis];
            self.step[axis] *= window.stride as usize;
        }
    }

    /// The banks of an integer model below its head, each with the index of its step. A filter's
    /// scale is that of its effect on the output.
    pub fn all(rtn: &Rtn) -> Vec<(usize, Self)> {
        let (mut banks, mut input) = (Vec::<(usize, Self)>::new(), rtn.model().input());
        for (step, (layer, (_, record))) in zip(rtn.model().layers(), rtn.records()).enumerate() {
            if let (AverageRecord::KIND, Some((_, below))) = (record.kind, banks.last_mut()) {
                let average = AverageRecord::read_from_bytes(&record.body);
                below.average(average.expect("a checked record").window);
            }
            let bank = Self::read(&record.packed(input, Packing::Quads), input);
            banks.extend(bank.map(|bank| (step, bank)));
            input = layer.output;
        }
        banks
    }

    fn read(record: &Record, input: Shape) -> Option<Self> {
        let mut body = Body(&record.body);
        match record.kind {
            DenseRecord::KIND => {
                let DenseRecord { units, table_bytes } = body.one()?;
                let rescales = body.many(units)?;
                body.skip(table_bytes)?;
                Some(Self::whole(body.matrix(&rescales, input)?, input))
            }
            ConvRecord::KIND => {
                let conv: ConvRecord = body.one()?;
                let rescales = body.many(conv.filters * conv.signs)?.into_iter();
                let rescales = Vec::from_iter(rescales.step_by(conv.signs as usize));
                body.skip(conv.table_bytes)?;
                let filters = body.matrix(&rescales, conv.window.patch(input))?;
                Some(Self::sliding(filters, input, conv.window, conv.pooling))
            }
            FactorRecord::KIND => {
                let FactorRecord { filters, signs, window, pooling, table_bytes, .. } =
                    body.one()?;
                body.skip(input.channels.next_multiple_of(4))?;
                let rescales = body.many(filters.next_multiple_of(2) + filters * signs)?;
                body.skip(table_bytes)?;
                let filters = body.matrix(&rescales[..filters as usize], window.patch(input))?;
                Some(Self::sliding(filters, input, window, pooling))
            }
            RbmRecord::KIND => Self::read_groups(body, input),
            _ => None,
        }
    }

    fn read_groups(mut body: Body, input: Shape) -> Option<Self> {
        let RbmRecord { groups, table_bytes, .. } = body.one()?;
        let groups: Vec<Group> = body.many(groups)?;
        let rescales = body.many(groups.iter().map(|group| group.units).sum())?;
        body.skip(table_bytes)?;
        let mut filters = Array2::zeros((rescales.len(), input.values()));
        let (mut rescales, mut rows) = (&rescales[..], filters.outer_iter_mut());
        for Group { top, left, height, width, units } in groups {
            let window = Shape { height, width, ..input };
            let weights = body.matrix(rescales.split_off(..units as usize)?, window)?;
            for (own, mut row) in zip(weights.outer_iter(), &mut rows) {
                for (y, line) in (top as usize..).zip(own.exact_chunks(window.row_values())) {
                    let start = input.offset(y, left as usize);
                    row.slice_mut(s![start..start + line.len()]).assign(&line);
                }
            }
        }
        Some(Self::whole(filters, input))
    }

    /// One filter.
    pub fn cube(&self, filter: usize) -> Array3<f32> {
        cube(self.filters.row(filter).to_vec(), self.patch)
    }

    /// Whether a map with this many channels can be its output.
    pub fn gives(&self, channels: u32) -> bool {
        [1, 2].map(|signs| signs * self.filters.nrows()).contains(&(channels as usize))
    }

    /// The filters, times a map of their outputs. Each is put in the middle of what its pixel
    /// stands for. With two channels a filter, the second is for its negative.
    pub fn project(&self, outputs: ArrayView3<f32>) -> Array3<f32> {
        let (rows, columns, channels) = outputs.dim();
        let weights = match channels == self.filters.nrows() {
            true => outputs.to_owned(),
            false => &outputs.slice(s![.., .., ..;2]) - &outputs.slice(s![.., .., 1..;2]),
        };
        let weights = weights.to_shape((rows * columns, self.filters.nrows()));
        let patches = product(weights.expect("a weight a filter").view(), self.filters.view());
        let (height, width) = (self.patch.height as usize, self.patch.width as usize);
        let mut map = Array3::zeros((
            (rows - 1) * self.step[0] + self.reach[0] + height,
            (columns - 1) * self.step[1] + self.reach[1] + width,
            self.patch.channels as usize,
        ));
        for (pixel, patch) in patches.outer_iter().enumerate() {
            let y = pixel / columns * self.step[0] + self.reach[0].div_ceil(2);
            let x = pixel % columns * self.step[1] + self.reach[1].div_ceil(2);
            map.slice_mut(s![y..y + height, x..x + width, ..])
                .scaled_add(1.0, &cube(patch.to_vec(), self.patch));
        }
        map
    }
}

/// What is left of a record's body.
struct Body<'a>(&'a [u8]);

impl Body<'_> {
    fn one<T: FromBytes>(&mut self) -> Option<T> {
        T::read_from_bytes(self.0.split_off(..size_of::<T>())?).ok()
    }

    fn many<T: FromBytes>(&mut self, count: u32) -> Option<Vec<T>> {
        (0..count).map(|_| self.one()).collect()
    }

    fn skip(&mut self, bytes: u32) -> Option<()> {
        self.0.split_off(..bytes as usize).map(drop)
    }

    /// Quads, with each row times its multiplier.
    fn matrix(&mut self, rescales: &[Rescale], patch: Shape) -> Option<Array2<f32>> {
        let (size @ (rows, _), pitch) =
            ((rescales.len(), patch.values()), patch.values().next_multiple_of(2));
        let halves = self.0.split_off(..2 * pitch * rows.div_ceil(2))?.as_chunks().0;
        Some(Array2::from_shape_fn(size, |(row, column)| {
            let weight = Quad::split(i16::from_le_bytes(halves[row / 2 * pitch + column]))[row % 2];
            weight as f32 * rescales[row].multiplier as f32 / (1 << Rescale::SHIFT) as f32
        }))
    }
}
