//! Some images, and what the lowest layers keep of them.

use maud::{Html, html};

use super::html::lacking;
use super::{Findings, Subject, tile};
use crate::layers::Settings;
use crate::picture::{MOST_IMAGES, rebuilt};
use crate::{Result, math};

/// The most responses of a sliding layer to one image, and the most values of an image, for which
/// time and memory are spent.
const MOST_VALUES: u64 = 1 << 22;

const NEEDS_FLOATS: &str = "Give the float model (.safetensors) and DATA, to see reconstructions.";
const NEEDS_DATA: &str = "Give DATA after the model, to see its images reconstructed.";
const NEEDS_LAYER: &str = "Start the recipe with rbm, patch-rbm or cfa, to see reconstructions.";
const TOO_LARGE: &str = "The images are too large to reconstruct. Train with a smaller --size.";

const OF_FACTORS: &str =
    "The images as the first layer sees them, and each layer's posterior mean.";
const OF_PATCHES: &str = "Patches are rebuilt from the hidden units, and get back any mean and \
                          contrast that the layer took off.";
const OF_RBMS: &str = "Up to each RBM's hidden probabilities and down again, with the weights that \
                       were learned without labels.";

pub fn section(subject: &Subject, findings: Option<&Findings>) -> Result<Html> {
    let (input, trained) = (subject.summary.input, subject.trained.as_ref());
    let (filters, method) = match trained.map(|model| &model.layers[0].settings) {
        Some(Settings::Pixels(_)) => return Ok(lacking(NEEDS_LAYER)),
        Some(Settings::Cfa(cfa)) => (cfa.filters, OF_FACTORS),
        Some(Settings::PatchRbm(rbm)) => (rbm.filters, OF_PATCHES),
        Some(Settings::Rbm(_)) | None => (0, OF_RBMS),
    };
    if input.pixels() as u64 * u64::from(filters.max(input.channels)) > MOST_VALUES {
        return Ok(lacking(TOO_LARGE));
    }
    let Some(Findings { sample, .. }) = findings else {
        return Ok(lacking(trained.map_or(NEEDS_FLOATS, |_| NEEDS_DATA)));
    };
    let images = sample.select(&math::spread(sample.len(), MOST_IMAGES));
    let rows = match trained {
        Some(model) => rebuilt::of_model(model, &images)?,
        None => rebuilt::on_chip(&subject.rtn, &images)?,
    };
    if rows.len() == 1 {
        return Ok(lacking(NEEDS_FLOATS));
    }
    let column = |image: usize| {
        html! {
            @for (layer, row) in rows.iter().enumerate() {
                @let title = if layer == 0 { "Input".into() } else { format!("Layer {layer}") };
                figure {
                    (tile::levels(row[image].view(), &format!("{title}, example {}", image + 1)))
                    figcaption { small { (title) } }
                }
            }
        }
    };
    Ok(html! {
        p { (method) (tile::legend(input)) }
        div.rebuilt.wide[tile::is_signal(input)] {
            @for image in 0..images.len() { div { (column(image)) } }
        }
    })
}
