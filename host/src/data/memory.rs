//! Arrays that another program holds in memory, which are read as their `.npy` files would be.

use std::fmt::Debug;
use std::path::Path;

use super::{Dataset, Layout, Options, Parts};
use crate::{Result, workers};

/// An array in memory, for [`Options::array`].
pub trait Array: Debug + Send + Sync {
    /// Its type and shape.
    fn layout(&self) -> &Layout;

    /// Its values.
    fn bytes(&self) -> &[u8];
}

pub(super) fn load(
    array: &dyn Array,
    name: &Path,
    options: &Options,
    parts: &mut Parts,
) -> Result<Dataset> {
    let take = &mut |part| {
        workers::check();
        (parts.take)(part)
    };
    let parts = &mut Parts { bytes: parts.bytes, take };
    array.layout().read_images(array.bytes(), None, name, options, parts)
}
