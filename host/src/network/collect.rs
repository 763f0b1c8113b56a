use ndarray::{Array2, ArrayView2};
use retinula_kernel::Shape;
use retinula_kernel::format::Grid;

use crate::math::{flat, flat_mut};

/// Sets aside each channel's maximum or mean in each region of some grids.
#[derive(Clone)]
pub struct Collect {
    pub(crate) input: Shape,
    pub(crate) grids: Vec<Grid>,
    pub(crate) is_mean: bool,
    /// In a network's last such stage, the values that all of them set aside. They are its output.
    /// The others pass their input on.
    pub(crate) total: Option<u32>,
}

impl Collect {
    /// The number of values that this stage sets aside.
    pub(crate) fn values(&self) -> u64 {
        let regions = self.grids.iter().map(|grid| u64::from(grid.rows) * u64::from(grid.columns));
        regions.sum::<u64>() * u64::from(self.input.channels)
    }

    pub(super) fn regions(&self, maps: ArrayView2<f32>) -> Array2<f32> {
        let channels = self.input.channels as usize;
        let mut features = Array2::<f32>::zeros((maps.nrows(), self.values() as usize));
        for (map, mut features) in maps.rows().into_iter().zip(features.rows_mut()) {
            let regions = self.grids.iter().flat_map(|grid| grid.regions(self.input));
            for ((rows, columns), totals) in
                regions.zip(flat_mut(&mut features).chunks_mut(channels))
            {
                let share = 1.0 / (rows.len() * columns.len()) as f32;
                for (y, x) in rows.flat_map(|y| columns.clone().map(move |x| (y, x))) {
                    for (total, &value) in
                        totals.iter_mut().zip(&flat(&map)[self.input.offset(y, x)..])
                    {
                        *total =
                            if self.is_mean { *total + share * value } else { total.max(value) };
                    }
                }
            }
        }
        features
    }
}
