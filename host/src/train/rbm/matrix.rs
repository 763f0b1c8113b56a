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

/// Each panel has one row a visible unit, and is padded both ways. All are in one allocation, whose
/// pages the threads touch first and the system gets back at once.
pub struct Matrix<T> {
    values: Vec<T>,
    panels: Vec<Range<usize>>,
    visible: usize,
}

impl<T: Held> Matrix<T> {
    /// From one row a hidden unit, or zeros.
    pub fn new(panels: Vec<Range<usize>>, visible: usize, rows: Option<Array2<f32>>) -> Self {
        let hidden = panels[panels.len() - 1].end;
        let length = hidden.next_multiple_of(COLUMNS) * visible.next_multiple_of(COLUMNS);
        let values = bytemuck::zeroed_vec(length + 64 / size_of::<T>());
        let mut matrix = Self { values, panels: panels.clone(), visible };
        if let Some(rows) = rows {
            matrix.panels_mut().into_par_iter().zip(panels).for_each(|(panel, units)| {
                let width = units.len().next_multiple_of(COLUMNS);
                let rows = &flat(&rows)[units.start * visible..units.end * visible];
                transpose_with(rows, visible, &mut panel[..visible * width], width, T::from_float);
            });
        }
        matrix
    }

    /// One row a hidden unit.
    pub fn into_rows(mut self) -> Array2<f32> {
        let (panels, visible) = (self.panels.clone(), self.visible);
        let mut rows = Array2::zeros((panels[panels.len() - 1].end, visible));
        let parts = split(flat_mut(&mut rows), panels.iter().map(|units| units.len() * visible));
        parts.into_par_iter().zip(self.panels_mut()).for_each(|(rows, panel)| {
            let width = panel.len() / visible.next_multiple_of(COLUMNS);
            transpose_with(&panel[..visible * width], width, rows, visible, T::float);
        });
        rows
    }

    /// Each starts on a cache line.
    pub fn panels_mut(&mut self) -> Vec<&mut [T]> {
        let rows = self.visible.next_multiple_of(COLUMNS);
        let lengths = self.panels.iter().map(|units| rows * units.len().next_multiple_of(COLUMNS));
        let start = self.values.as_ptr().align_offset(64);
        split(&mut self.values[start..], lengths)
    }
}

fn split<T>(mut values: &mut [T], lengths: impl Iterator<Item = usize>) -> Vec<&mut [T]> {
    lengths.map(|length| values.split_off_mut(..length).expect("room for all parts")).collect()
}
