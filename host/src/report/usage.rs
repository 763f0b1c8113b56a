//! How much each filter is used.

use std::iter::zip;

use maud::{Html, html};
use ndarray::{Array1, Axis};
use rayon::prelude::*;

use super::html::{count, lacking, plural};
use super::{Findings, Layer, Subject, chart};
use crate::Result;
use crate::data::Images;
use crate::layers::Settings;
use crate::math::flat;
use crate::picture::bank::Bank;
use crate::rtn::Rtn;

pub fn section(
    subject: &Subject,
    banks: &[(usize, Bank)],
    findings: Option<&Findings>,
) -> Result<Html> {
    let layers = subject.filtering(banks);
    if layers.is_empty() {
        return Ok(lacking("The model has no filters. Train another recipe to see their usage."));
    }
    let sample = findings.map(|findings| &findings.sample);
    let means = sample.map(|sample| mean_outputs(&subject.rtn, banks, sample)).transpose()?;
    Ok(html! {
        div.charts {
            @for (layer, bank) in &layers {
                @if let Some((means, sample)) = means.as_ref().zip(sample) {
                    div { h3 { (layer.title) } (responses(flat(&means[*bank]), sample.len())) }
                }
                @if let Some(chart) = switches(subject, layer) {
                    div { h3 { (layer.title) } (chart) }
                }
            }
        }
        @if sample.is_none() {
            (lacking("Give DATA after the model, to see how each filter responds."))
        }
    })
}

fn responses(means: &[f64], images: usize) -> Html {
    let used = means.iter().filter(|&&mean| mean > 0.0).count();
    html! {
        p {
            b { (count(used)) " of " (plural(means.len(), "filter")) }
            " respond, in " (plural(images, "image")) "."
        }
        (chart::ranked(means, "Mean output, in levels of 255"))
    }
}

/// What training found for a `cfa` layer.
fn switches(subject: &Subject, layer: &Layer) -> Option<Html> {
    let trained = &subject.trained.as_ref()?.layers[layer.index];
    let Settings::Cfa(settings) = &trained.settings else { return None };
    let (used, usage) = (trained.tensors.0.get("used")?, flat(trained.tensors.0.get("usage")?));
    let shares =
        used.iter().map(|&filter| 100.0 * f64::from(usage[filter as usize].clamp(0.0, 1.0)));
    Some(html! {
        p {
            "Training found a use for "
            b { (count(used.len())) " of " (plural(settings.filters as usize, "filter")) } "."
        }
        (chart::ranked(&Vec::from_iter(shares), "Training images that use it, %"))
    })
}

/// For each bank and filter, the mean of its bytes, over all images, positions and signs.
fn mean_outputs(rtn: &Rtn, banks: &[(usize, Bank)], images: &Images) -> Result<Vec<Array1<f64>>> {
    let shapes = Vec::from_iter(rtn.model().layers().map(|layer| layer.output));
    let of_image = |pixels: ndarray::ArrayView1<u8>| {
        let trace = rtn.trace(flat(&pixels))?;
        Ok(Vec::from_iter(banks.iter().map(|(step, bank)| {
            let (shape, filters) = (shapes[*step], bank.filters.nrows());
            let mut sums = Array1::<u64>::zeros(filters);
            for signs in trace[*step][..shape.values()].chunks(shape.channels as usize) {
                for (sum, own) in zip(&mut sums, signs.chunks(signs.len() / filters)) {
                    *sum += own.iter().copied().map(u64::from).sum::<u64>();
                }
            }
            sums
        })))
    };
    let sums = images.bytes.axis_iter(Axis(0)).into_par_iter().map(of_image);
    let sums: Option<Result<_>> =
        sums.try_reduce_with(|a, b| Ok(zip(a, b).map(|(a, b)| a + b).collect()));
    let means = zip(sums.expect("some images")?, banks).map(|(sums, (step, _))| {
        let terms = images.len() * shapes[*step].values() / sums.len();
        sums.mapv(|sum| sum as f64 / terms as f64)
    });
    Ok(means.collect())
}
