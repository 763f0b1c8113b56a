use std::ops::Range;

use ndarray::Array2;
use retinula_kernel::Shape;
use retinula_kernel::format::Group;

/// The part of the input that each group of a layer's units sees.
#[derive(Clone, Debug)]
pub struct Windows {
    /// The input's shape.
    pub input: Shape,
    /// In the order of their units.
    pub groups: Vec<Group>,
}

impl Windows {
    /// One group that sees everything.
    pub fn whole(input: Shape, units: u32) -> Self {
        let group = Group { top: 0, left: 0, height: input.height, width: input.width, units };
        Self { input, groups: vec![group] }
    }

    /// Each group with the numbers of its units.
    pub(crate) fn numbered(&self) -> impl Iterator<Item = (Group, Range<usize>)> {
        self.groups.iter().scan(0, |end, &group| {
            let start = std::mem::replace(end, *end + group.units as usize);
            Some((group, start..*end))
        })
    }

    /// The input values under each row of a group's window.
    fn runs(&self, group: Group) -> impl Iterator<Item = Range<usize>> {
        (group.top..group.top + group.height).map(move |y| {
            let start = self.input.offset(y as usize, group.left as usize);
            start..start + group.width as usize * self.input.channels as usize
        })
    }

    /// The numbers of the input values under a group's window.
    pub(crate) fn values(&self, group: Group) -> Vec<usize> {
        self.runs(group).flatten().collect()
    }

    /// The runs that lie outside the windows, in a block with a row of this pitch for each of these
    /// input values and a column for each of these units.
    pub(crate) fn outside(
        &self,
        values: &Range<usize>,
        units: &Range<usize>,
        pitch: usize,
    ) -> Vec<Range<usize>> {
        let mut runs = Vec::new();
        for (group, own) in self.numbered() {
            let columns = own.start.max(units.start)..own.end.min(units.end);
            if columns.is_empty() {
                continue;
            }
            for (row, value) in values.clone().enumerate() {
                if !self.runs(group).any(|run| run.contains(&value)) {
                    let start = row * pitch + columns.start - units.start;
                    runs.push(start..start + columns.len());
                }
            }
        }
        runs
    }

    /// Clears the weights outside the windows, in a matrix with one row a unit.
    pub(crate) fn confine(&self, weights: &mut Array2<f32>) {
        for (group, units) in self.numbered() {
            for unit in units {
                let (mut row, mut end) = (weights.row_mut(unit), 0);
                let row = crate::math::flat_mut(&mut row);
                for run in self.runs(group) {
                    row[end..run.start].fill(0.0);
                    end = run.end;
                }
                row[end..].fill(0.0);
            }
        }
    }
}
