//! What a model is made of, and what it costs on a chip.

use std::fmt;

use indicatif::HumanCount;
use retinula_kernel::Shape;
use retinula_kernel::format::Packing;
use serde::Serialize;

use crate::Result;
use crate::data::ValueRange;
use crate::export::export;
use crate::network::{Network, Stage};
use crate::rtn::Rtn;

/// A model's size and cost.
#[derive(Clone, Debug, Serialize)]
pub struct Summary {
    /// The image that it takes.
    pub input: Shape,
    /// The data values that the bytes 0 and 255 of that image stand for.
    pub input_range: ValueRange,
    /// Whether other images are padded to it, and not stretched.
    pub pads: bool,
    /// The number of features.
    pub features: usize,
    /// Multiply-accumulates for one image.
    pub macs: u64,
    /// The length of the `.rtn` file.
    pub flash_bytes: usize,
    /// The part of that which is for learning classes.
    pub learning_bytes: usize,
    /// The length of the scratch buffer. The image and the stack come on top.
    pub ram_bytes: usize,
    /// The recipe's layers.
    pub layers: Vec<Part>,
    /// The head, if there is one.
    pub head: Option<Part>,
    /// The head's classes.
    pub classes: Vec<String>,
    /// The kernel's Cargo features that it needs.
    pub kernel_features: Vec<&'static str>,
}

/// A layer of the recipe, or the head.
#[derive(Clone, Debug, Serialize)]
pub struct Part {
    /// Its kind.
    pub kind: String,
    /// The kernel's layers that compute it.
    pub steps: Vec<&'static str>,
    /// The shape of its output.
    pub output: Shape,
    /// Multiply-accumulates for one image.
    pub macs: u64,
    /// Its share of the file.
    pub flash_bytes: usize,
    /// The scratch that it needs while it runs. The model's is the most of any part.
    pub ram_bytes: usize,
    /// The bits of its weights, or 0 if it has none.
    pub bits: u32,
    /// For a `cfa` layer, the filters that the images were found to need.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub filters_used: Option<u32>,
    /// Set for an SVM head, which runs only on the host and so costs the chip nothing.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub support_vectors: Option<usize>,
}

impl Summary {
    /// Describes an integer model.
    pub fn of(rtn: &Rtn) -> Self {
        let model = rtn.model();
        let mut layers: Vec<Part> = Vec::new();
        for step in model.layers() {
            let continued = layers.pop_if(|_| step.origin.is_empty());
            let kind = step.origin.to_owned();
            let mut part = continued.unwrap_or(Part {
                kind,
                steps: vec![],
                output: step.output,
                macs: 0,
                flash_bytes: 0,
                ram_bytes: 0,
                bits: 0,
                filters_used: None,
                support_vectors: None,
            });
            part.steps.push(step.kind);
            if part.kind == "cfa" && step.filters > 0 {
                part.filters_used = Some(step.filters);
            }
            part.output = step.output;
            part.macs += step.macs;
            part.flash_bytes += step.flash_bytes;
            part.ram_bytes = part.ram_bytes.max(step.ram_bytes);
            if step.macs > 0 {
                part.bits = if step.packing == Packing::Nibbles { 4 } else { 8 };
            }
            layers.push(part);
        }
        let classes: Vec<String> = model.class_names().map(str::to_owned).collect();
        Self {
            input: model.input(),
            input_range: rtn.input().range,
            pads: model.pads(),
            features: rtn.feature_shape().values(),
            macs: layers.iter().map(|part| part.macs).sum(),
            flash_bytes: rtn.bytes().len(),
            learning_bytes: rtn.basis().len(),
            ram_bytes: model.scratch_bytes(),
            head: layers.pop_if(|_| !classes.is_empty()),
            layers,
            classes,
            kernel_features: rtn.kernel_features().into_iter().collect(),
        }
    }

    /// Describes a float model, by exporting as much of it as a chip can run.
    pub fn of_network(network: &Network) -> Result<Self> {
        Self::with_twin(network).map(|(summary, _)| summary)
    }

    /// As [`Self::of_network`], with the integer model. That lacks an SVM head.
    pub(crate) fn with_twin(network: &Network) -> Result<(Self, Rtn)> {
        let Some((kind, Stage::Svm(svm))) = network.stages.last() else {
            return export(network).map(|rtn| (Self::of(&rtn), rtn));
        };
        let layers = export(&network.without_head())?;
        let head = Part {
            kind: kind.unwrap_or_default().to_owned(),
            steps: vec!["host only"],
            output: network.output(),
            macs: 0,
            flash_bytes: 0,
            ram_bytes: 0,
            bits: 0,
            filters_used: None,
            support_vectors: Some(svm.support_vectors()),
        };
        Ok((
            Self { head: Some(head), classes: network.classes.clone(), ..Self::of(&layers) },
            layers,
        ))
    }

    /// Flash, RAM and MACs in one line.
    pub fn cost(&self) -> String {
        let [flash, ram, image] = [self.flash_bytes, self.ram_bytes, self.input.values()]
            .map(|bytes| HumanCount(bytes as u64));
        format!(
            "flash {flash} bytes, RAM {ram} bytes and {image} for the image, {} MACs",
            HumanCount(self.macs)
        )
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts = || self.layers.iter().chain(&self.head);
        let width = parts().map(|part| part.steps.join(", ").len()).fold(16, usize::max);
        let mut row = |cells: [&str; 7]| {
            let [kind, steps, output, bits, macs, flash, ram] = cells;
            let line = format!(
                "{kind:<12}{steps:<width$}{output:>12}{bits:>6}{macs:>20}{flash:>18}{ram:>16}"
            );
            writeln!(f, "{}", line.trim_end())
        };
        row(["layer", "steps", "output", "bits", "MACs", "flash", "RAM"])?;
        row(["input", "", &self.input.to_string(), "", "", "", ""])?;
        for part in parts() {
            let [macs, flash, ram] = [
                (part.macs, self.macs),
                (part.flash_bytes as u64, self.flash_bytes as u64),
                (part.ram_bytes as u64, self.ram_bytes as u64),
            ]
            .map(|(own, all)| {
                format!("{} {:>3.0}%", HumanCount(own), 100.0 * own as f64 / all.max(1) as f64)
            });
            let bits = if part.bits > 0 { part.bits.to_string() } else { String::new() };
            row([
                &part.kind,
                &part.steps.join(", "),
                &part.output.to_string(),
                &bits,
                &macs,
                &flash,
                &ram,
            ])?;
        }
        write!(f, "\n{} features, {}", HumanCount(self.features as u64), self.cost())?;
        if let Some(count) = self.head.as_ref().and_then(|head| head.support_vectors) {
            let count = HumanCount(count as u64);
            write!(f, "\nthe head has {count} support vectors, and is not in these costs")?;
        }
        for (part, layer) in self.layers.iter().zip(1..) {
            if let Some(count) = part.filters_used {
                write!(f, "\nlayer {layer} uses {count} filters")?;
            }
        }
        if self.learning_bytes > 0 {
            let bytes = HumanCount(self.learning_bytes as u64);
            write!(f, "\n{bytes} bytes of the flash are for learning classes")?;
        }
        write!(f, "\nkernel features: {}", self.kernel_features.join(", "))?;
        if self.pads {
            write!(f, "\nimages are padded to the input's shape, not stretched")?;
        }
        if self.input_range != ValueRange::BYTE {
            write!(f, "\nthe input bytes 0 to 255 stand for the values {}", self.input_range)?;
        }
        if !self.classes.is_empty() {
            write!(f, "\nclasses: {}", self.classes.join(", "))?;
        }
        Ok(())
    }
}
