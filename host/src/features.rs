//! A recipe's `[features]`: which layers' outputs are the features, and how they are pooled.

use retinula_kernel::Shape;
use retinula_kernel::format::{Grid, MAX_VALUES};
use serde::{Deserialize, Serialize};

use crate::network::Collect;
use crate::recipe::Size;
use crate::{Error, Result};

/// The keys of `[features]`. `docs/recipes.md` explains each.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[allow(missing_docs)]
pub struct Features {
    pub layers: Option<Vec<usize>>,
    pub grids: Option<Vec<Size>>,
    pub pooling: RegionPooling,
}

/// What a region's values of one channel are reduced to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum RegionPooling {
    /// The largest.
    #[default]
    Max,
    /// Their mean.
    Mean,
}

impl Features {
    /// For layers with these outputs, the stage that follows each, if any does.
    pub(crate) fn stages(&self, outputs: &[Shape]) -> Result<Vec<Option<Collect>>> {
        let refuse = |problem: String| Err(Error::Recipe(format!("[features]: {problem}")));
        let (count, all) = (outputs.len(), Vec::from_iter(1..=outputs.len()));
        let layers = self.layers.as_ref().unwrap_or(&all);
        if !layers.contains(&count) || !layers.iter().all(|layer| all.contains(layer)) {
            let rule = format!("must be numbers from 1 to {count}, with the last layer among them");
            return refuse(format!("`layers` is {layers:?}, but {rule}"));
        }
        let is_empty =
            |size: &Size| matches!(size, Size::Square(0) | Size::Both(0, _) | Size::Both(_, 0));
        if self.grids.as_ref().is_some_and(|grids| grids.is_empty() || grids.iter().any(is_empty)) {
            return refuse("`grids` must list sizes of at least 1, such as [1, 2, 4]".into());
        }

        let stage = |(&input, layer): (&Shape, usize)| {
            let whole = [Size::Both(input.height, input.width)];
            let grids = self.grids.as_deref().unwrap_or(&whole).iter().map(|size| {
                let (rows, columns) = size.on(input);
                Grid { rows: rows.min(input.height), columns: columns.min(input.width) }
            });
            let is_mean = self.pooling == RegionPooling::Mean;
            layers.contains(&layer).then(|| Collect {
                input,
                grids: grids.collect(),
                is_mean,
                total: None,
            })
        };
        let mut stages: Vec<_> = outputs.iter().zip(1..).map(stage).collect();
        let total = stages.iter().flatten().map(Collect::values).sum();
        Error::check_limit("features", total, MAX_VALUES.into())?;
        if let Some(Some(last)) = stages.last_mut() {
            last.total = Some(total as u32);
        }
        Ok(stages)
    }
}
