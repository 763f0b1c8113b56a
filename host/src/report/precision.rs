//! How far each layer's bytes are from its floats.

use std::iter::zip;

use maud::{Html, html};
use ndarray::{ArrayView2, Axis};
use rayon::prelude::*;

use super::html::{figures, gauge, lacking, plural, table};
use super::{Findings, Subject};
use crate::Result;
use crate::data::Images;
use crate::evaluate::percent;
use crate::infer::AnyModel;
use crate::math::flat;
use crate::network::Network;
use crate::rtn::Rtn;

/// The most images that a thread traces at a time.
const TASK_IMAGES: usize = 32;

/// Sums over the outputs of a step, in levels.
#[derive(Clone, Copy, Default)]
struct Drift {
    values: f64,
    squared_errors: f64,
    largest: f64,
    /// The floats that no byte can hold.
    clipped: f64,
}

impl Drift {
    fn of(float: f32, byte: u8) -> Self {
        let level = 255.0 * f64::from(float);
        let (error, clipped) = ((level - f64::from(byte)).abs(), !(-0.5..=255.5).contains(&level));
        Self { values: 1.0, squared_errors: error * error, largest: error, clipped: clipped.into() }
    }

    fn and(self, other: Self) -> Self {
        Self {
            values: self.values + other.values,
            squared_errors: self.squared_errors + other.squared_errors,
            largest: self.largest.max(other.largest),
            clipped: self.clipped + other.clipped,
        }
    }

    fn rms(self) -> f64 {
        (self.squared_errors / self.values).sqrt()
    }
}

pub fn section(subject: &Subject, findings: Option<&Findings>) -> Result<Html> {
    let (AnyModel::Float(network), Some(findings)) = (&subject.model, findings) else {
        return Ok(lacking(match subject.trained {
            Some(_) => "Give DATA after the model, to compare its floats with the chip's integers.",
            None => {
                "Give the float model (.safetensors) and DATA, to compare it with these integers."
            }
        }));
    };
    let drifts = drifts(network, &subject.rtn, &findings.sample)?;
    let mut rows = Vec::from_iter(subject.layers().into_iter().map(|layer| {
        let last = layer.part.steps.iter().rposition(|&step| step != "collect");
        (layer.title, drifts[layer.steps.start + last.unwrap_or(0)])
    }));
    if subject.trained.as_ref().is_some_and(|model| model.features.is_some()) {
        rows.extend(drifts.last().map(|&drift| ("Joined features".into(), drift)));
    }
    let worst = rows.iter().map(|(_, drift)| drift.rms()).fold(1.0, f64::max);
    let rows = html! {
        @for (title, drift) in rows { tr {
            td { (title) }
            (gauge(&format!("{:.2}", drift.rms()), drift.rms() / worst))
            td { (format!("{:.1}", drift.largest)) }
            td { (percent(drift.clipped / drift.values)) }
        } }
    };
    let agreement = findings.share_on_chip(findings.answers.iter().map(|&(class, _)| class));
    let accuracies = findings.accuracy().zip(findings.integer_accuracy()).into_iter();
    let accuracies = accuracies.flat_map(|(float, integer)| {
        [("Accuracy in floats", percent(float)), ("Accuracy in integers", percent(integer))]
    });
    Ok(html! {
        @if let Some(agreement) = agreement {
            (figures(accuracies.chain([("Same answer", percent(agreement))])))
        }
        p {
            "Each layer's output on " (plural(findings.sample.len(), "image"))
            ", in levels of 255, with the error of the layers below. "
            "Rounding alone gives up to 0.5. "
            "The chip clips what lies beyond the range that training calibrated."
        }
        (table(&["Output of", "RMS error", "Largest", "Clipped"], rows))
    })
}

/// One for each step below the head.
fn drifts(network: &Network, rtn: &Rtn, images: &Images) -> Result<Vec<Drift>> {
    let of_task = |pixels: ArrayView2<u8>| {
        let traces = pixels.outer_iter().map(|pixels| rtn.trace(flat(&pixels)));
        let (traces, mut drifts) = (traces.collect::<Result<Vec<_>>>()?, Vec::new());
        network.trace(pixels.mapv(Images::float), |floats| {
            let pairs = zip(floats.outer_iter(), &traces)
                .flat_map(|(floats, trace)| zip(floats, &trace[drifts.len()]));
            let own = pairs.map(|(&float, &byte)| Drift::of(float, byte));
            drifts.push(own.fold(Drift::default(), Drift::and));
        });
        Ok(drifts)
    };
    let tasks = images.bytes.axis_chunks_iter(Axis(0), network.batch().min(TASK_IMAGES));
    let tasks = tasks.into_par_iter().map(of_task).collect::<Result<Vec<_>>>()?.into_iter();
    Ok(tasks.reduce(|a, b| zip(a, b).map(|(a, b)| a.and(b)).collect()).unwrap_or_default())
}
