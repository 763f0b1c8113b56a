//! Each layer's filters, in the plane of the image.

use maud::{Html, html};
use ndarray::Array3;
use rayon::prelude::*;
use retinula_kernel::Shape;

use super::html::{count, lacking, plural, shape};
use super::{Subject, tile};
use crate::math;
use crate::picture::bank::Bank;
use crate::picture::signed_levels;

/// The most filters of a layer that are shown. Large ones are fewer, to about this many values in
/// all.
const FILTERS: usize = 96;
const VALUES: usize = 200_000;

pub fn section(subject: &Subject, banks: &[(usize, Bank)]) -> Html {
    let layers = subject.filtering(banks);
    if layers.is_empty() {
        return lacking(
            "The model takes the pixels as they are. Train another recipe to see filters.",
        );
    }
    html! {
        p {
            "The chip's weights, with any whitening folded in. "
            "Each filter is on a scale of its own, with zero at "
            @if tile::is_signal(subject.summary.input) { "half height." } @else { "mid-grey." }
        }
        @for (layer, bank) in &layers {
            h3 { (layer.title) }
            (sheet(&banks[..=*bank], VALUES / layers.len()))
        }
    }
}

/// About this many values of the last bank's filters.
fn sheet(banks: &[(usize, Bank)], values: usize) -> Html {
    let (all, patch) =
        banks.last().map(|(_, bank)| (bank.filters.nrows(), bank.patch)).expect("a bank");
    let (height, width, channels) = in_pixels(banks, 0).dim();
    let drawn = Shape::new(height as u32, width as u32, channels as u32);
    let is_large = height.max(width) > 12 || !matches!(channels, 1 | 3);
    let shown = math::spread(all, (values / drawn.values() / 12 * 12).clamp(12, FILTERS));
    let tiles = shown.par_iter().map(|&filter| {
        let levels = signed_levels(in_pixels(banks, filter).view());
        tile::levels(levels.view(), &format!("Filter {}", filter + 1))
    });
    html! {
        p {
            @if shown.len() < all { (count(shown.len())) " of " }
            (plural(all, "filter")) " of " (shape(patch)) " weights."
            @if drawn != patch { " Each is drawn as the sum of the filters below, by its weights." }
            (tile::legend(drawn))
        }
        div.filters.wide[tile::is_signal(drawn)].large[is_large] {
            @for tile in tiles.collect::<Vec<_>>() { (tile) }
        }
    }
}

/// A filter of the last bank, brought down through the others as far as each takes the one below.
fn in_pixels(banks: &[(usize, Bank)], filter: usize) -> Array3<f32> {
    let pairs = banks.array_windows().rev();
    let linked = pairs.take_while(|[(_, lower), (_, upper)]| lower.gives(upper.patch.channels));
    let own = banks[banks.len() - 1].1.cube(filter);
    linked.fold(own, |map, [(_, lower), _]| lower.project(map.view()))
}
