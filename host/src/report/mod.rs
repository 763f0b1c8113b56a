//! One page of HTML about a model, which needs no other file and has no script.
//!
//! A [`Subject`] is the model, and [`Findings`] are what it made of some images. Each section of
//! the page is a module. A section that cannot be shown says what it needs.

mod anomalies;
mod answers;
mod chart;
mod cost;
mod curves;
mod filters;
mod findings;
mod html;
mod precision;
mod reconstructions;
mod tile;
mod usage;

use std::ops::Range;
use std::path::Path;

use indicatif::HumanCount;
use maud::{DOCTYPE, Html, html};

pub use self::findings::{Findings, Read, Visit};
use self::html::{count, file_name, name, plural};
use crate::Result;
use crate::evaluate::percent;
use crate::infer::{AnyModel, is_integer_model};
use crate::inspect::{Part, Summary};
use crate::model::Model;
use crate::picture::bank::Bank;
use crate::rtn::Rtn;

/// With this, a browser fetches and runs nothing, whatever the page says.
const POLICY: &str = "default-src 'none'; img-src data:; style-src 'unsafe-inline'";

/// A model of either kind, in all the forms that a report shows.
pub struct Subject {
    name: String,
    model: AnyModel,
    /// Set for a float model.
    trained: Option<Model>,
    /// The model itself, or what a chip can run of it.
    rtn: Rtn,
    summary: Summary,
}

/// A layer of the recipe.
struct Layer<'a> {
    index: usize,
    /// Such as "Layer 2 · cfa".
    title: String,
    part: &'a Part,
    /// The kernel's layers that compute it.
    steps: Range<usize>,
}

impl Subject {
    /// Reads a `.safetensors` or a `.rtn` file.
    pub fn load(path: &Path) -> Result<Self> {
        let name = file_name(path);
        if is_integer_model(path)? {
            let (model, rtn) = (AnyModel::load(path)?, Rtn::load(path)?);
            return Ok(Self { name, model, trained: None, summary: Summary::of(&rtn), rtn });
        }
        let trained = Model::load(path)?;
        let network = trained.network()?;
        let (summary, rtn) = Summary::with_twin(&network)?;
        Ok(Self { name, model: AnyModel::Float(network), trained: Some(trained), rtn, summary })
    }

    /// The model whose answers are shown.
    pub fn model(&self) -> &AnyModel {
        &self.model
    }

    /// The page. `findings` must be this subject's.
    pub fn page(&self, findings: Option<&Findings>) -> Result<String> {
        let banks = Bank::all(&self.rtn);
        let sections = [
            ("answers", "Answers", answers::section(self, findings)?),
            ("filters", "Filters", filters::section(self, &banks)),
            ("curves", "Learning curves", curves::section(self)),
            ("usage", "Filter usage", usage::section(self, &banks, findings)?),
            ("reconstructions", "Reconstructions", reconstructions::section(self, findings)?),
            ("precision", "Float against integer", precision::section(self, findings)?),
            ("cost", "Cost on a chip", cost::section(self)),
        ];
        let page = html! {
            (DOCTYPE)
            html lang="en" {
                head {
                    meta charset="utf-8";
                    meta name="viewport" content="width=device-width, initial-scale=1";
                    meta http-equiv="Content-Security-Policy" content=(POLICY);
                    title { (html::shortened(&self.name)) " · Retinula" }
                    style { (Html::from_already_escaped_const(include_str!("style.css"))) }
                }
                body {
                    (self.header(findings))
                    nav { @for (id, title, _) in &sections { a href={ "#" (id) } { (title) } } }
                    main {
                        @for (id, title, body) in &sections {
                            section id=(id) { h2 { (title) } (body) }
                        }
                    }
                    footer { "Written by Retinula " (env!("CARGO_PKG_VERSION")) }
                }
            }
        };
        Ok(page.into_string())
    }

    fn header(&self, findings: Option<&Findings>) -> Html {
        let summary = &self.summary;
        let evaluation = findings.and_then(Findings::evaluation);
        let score = evaluation.and_then(|found| match found.detection {
            Some(detection) => detection.auc.map(|auc| ("AUC", format!("{auc:.4}"))),
            None => Some(("Accuracy", percent(found.accuracy))),
        });
        let costs = [
            ("Flash", html::bytes(summary.flash_bytes)),
            ("RAM", html::bytes(summary.ram_bytes)),
            ("MACs an image", HumanCount(summary.macs).to_string()),
            ("Features", count(summary.features)),
        ];
        html! {
            header {
                p.brand {
                    "Retinula · "
                    @if self.trained.is_some() { "float" } @else { "integer" } " model"
                    @if let Some(findings) = findings {
                        " · " (plural(findings.images(), "image")) " of " (name(&findings.name))
                    }
                }
                h1 { (name(&self.name)) }
                ol.chain {
                    li { b { "input" } " " (html::shape(summary.input)) }
                    @for part in &summary.layers {
                        li { b { (name(&part.kind)) } " " (html::shape(part.output)) }
                    }
                    @if let Some(head) = &summary.head {
                        li {
                            b { (name(&head.kind)) }
                            @if head.steps != ["anomaly"] {
                                " " (count(summary.classes.len())) " classes"
                            }
                        }
                    }
                }
                (html::figures(score.into_iter().chain(costs)))
            }
        }
    }

    fn layers(&self) -> Vec<Layer<'_>> {
        let mut layers: Vec<Layer> = Vec::new();
        for (index, part) in self.summary.layers.iter().enumerate() {
            let start = layers.last().map_or(0, |below| below.steps.end);
            let title = format!("Layer {} · {}", index + 1, part.kind);
            layers.push(Layer { index, title, part, steps: start..start + part.steps.len() });
        }
        layers
    }

    /// The layers that have learned filters, each with the index of those in `banks`.
    fn filtering(&self, banks: &[(usize, Bank)]) -> Vec<(Layer<'_>, usize)> {
        let with_bank = self.layers().into_iter().filter_map(|layer| {
            let bank = banks.iter().position(|(step, _)| layer.steps.contains(step))?;
            let only_copies = layer.part.kind == "pixels" && layer.part.steps[0] == "conv";
            (!only_copies).then_some((layer, bank))
        });
        with_bank.collect()
    }
}
