//! A value for each weight, laid out panel by panel.

use std::ops::Range;

use half::bf16;
use ndarray::Array2;
use rayon::prelude::*;

use crate::math::fixed::COLUMNS;
use crate::math::{flat, flat_mut, transpose_with};

/// A float as a matrix holds it.
pub trait Held: bytemuck::Pod + Send + Sync {
    fn from_float(value: f32) -> Self;
    fn float(self) -> f32;
}

impl Held for f32 {
    fn from_float(value: f32) -> Self {
        value
    }

    fn float(self) -> f32 {
        self
    }
}

/// The crate's own conversions treat NaN apart, which keeps loops from vectorizing.
impl Held for bf16 {
    #[inline(always)]
    fn from_float(value: f32) -> Self {
        Self::from_bits((value.to_bits().wrapping_add(0x8000) >> 16) as u16)
    }

    #[inline(always)]
    fn float(self) -> f32 {
        f32::from_bits(u32::from(self.to_bits()) << 16)
    }
}

/// A panel's hidden units, and the visible ones to which this rank holds their weights.
pub type Extent = (Range<usize>, Range<usize>);

/// Each panel has one row a visible unit, and is padded both ways. All are in one allocation, whose
/// pages the threads touch first and the system gets back at once.
pub struct Matrix<T> {
    values: Vec<T>,
    panels: Vec<Extent>,
}

impl<T: Held> Matrix<T> {
    pub fn zeros(panels: Vec<Extent>) -> Self {
        let values =
            bytemuck::zeroed_vec(panels.iter().map(length).sum::<usize>() + 64 / size_of::<T>());
        Self { values, panels }
    }

    /// Fills some panels from one row a hidden unit, starting with the unit `first`.
    pub fn fill(
        &mut self,
        is_wanted: impl Fn(usize) -> bool + Sync,
        first: usize,
        rows: &Array2<f32>,
    ) {
        let (extents, visible) = (self.panels.clone(), rows.ncols());
        let panels = self.panels_mut().into_par_iter().zip(extents).enumerate();
        panels.filter(|&(index, _)| is_wanted(index) && visible > 0).for_each(
            |(_, (panel, (units, _)))| {
                let width = units.len().next_multiple_of(COLUMNS);
                let rows = &flat(rows)[(units.start - first) * visible..][..units.len() * visible];
                transpose_with(rows, visible, &mut panel[..visible * width], width, T::from_float);
            },
        );
    }

    /// One row a hidden unit of these panels, which have all of so many visible units.
    pub fn into_rows(mut self, panels: Range<usize>, visible: usize) -> Array2<f32> {
        let counts =
            Vec::from_iter(self.panels[panels.clone()].iter().map(|(units, _)| units.len()));
        let mut rows = Array2::zeros((counts.iter().sum(), visible));
        let parts = split(flat_mut(&mut rows), counts.iter().map(|count| count * visible));
        parts.into_par_iter().zip(&self.panels_mut()[panels]).for_each(|(rows, panel)| {
            let width = panel.len() / visible.next_multiple_of(COLUMNS);
            transpose_with(&panel[..visible * width], width, rows, visible, T::float);
        });
        rows
    }

    /// Each starts on a cache line.
    pub fn panels_mut(&mut self) -> Vec<&mut [T]> {
        let start = self.values.as_ptr().align_offset(64);
        split(&mut self.values[start..], self.panels.iter().map(length))
    }
}

fn length((hidden, visible): &Extent) -> usize {
    hidden.len().next_multiple_of(COLUMNS) * visible.len().next_multiple_of(COLUMNS)
}

fn split<T>(mut values: &mut [T], lengths: impl Iterator<Item = usize>) -> Vec<&mut [T]> {
    lengths.map(|length| values.split_off_mut(..length).expect("room for all parts")).collect()
}
