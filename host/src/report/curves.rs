//! How each layer's training went.

use maud::{Html, html};

use super::html::{lacking, plural};
use super::{Subject, chart};
use crate::layers::Settings;
use crate::layers::cfa::Inference;

pub fn section(subject: &Subject) -> Html {
    let Some(model) = &subject.trained else {
        return lacking("Give the float model (.safetensors), which keeps the record of training.");
    };
    let mut charts = Vec::new();
    for (layer, trained) in subject.layers().iter().zip(&model.layers) {
        let objectives = trained.tensors.0.get("objectives").into_iter().flatten().copied();
        let objective = match &trained.settings {
            Settings::Cfa(cfa) if cfa.inference == Inference::Gibbs => "Log-likelihood an image",
            _ => "Variational bound an image",
        };
        for (measure, values) in
            [("Reconstruction error", trained.errors.clone()), (objective, objectives.collect())]
        {
            let Some(last) = values.last().filter(|_| values.iter().all(|value| value.is_finite()))
            else {
                continue;
            };
            charts.push(html! {
                div {
                    h3 { (layer.title) }
                    p {
                        "Ends at " b { (format!("{last:.4}")) }
                        ", after " (plural(values.len(), "epoch")) "."
                    }
                    (chart::curve(&values, "Epoch", measure))
                }
            });
        }
    }
    if charts.is_empty() {
        return lacking(
            "No layer has been trained for an epoch. Train another recipe to see curves.",
        );
    }
    html! {
        p { "Training does not minimize the reconstruction error itself, so that may also rise." }
        div.charts { @for chart in charts { (chart) } }
    }
}
