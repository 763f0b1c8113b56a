//! What `verify` found.

use std::fmt;

use indicatif::HumanCount;
use serde::Serialize;

/// The outcome on one board.
#[derive(Clone, Debug, Serialize)]
pub struct Report {
    /// The board that the firmware was built for.
    pub board: String,
    /// The images compared.
    pub images: usize,
    /// The images on which any layer's output differed.
    pub mismatches: usize,
    /// The first difference.
    pub first_mismatch: Option<Mismatch>,
    /// Whether the board's model has the checksum of the host's.
    pub same_model: bool,
    /// Whether the model's test vector gave the right bytes when the board started.
    pub passed_self_test: bool,
    /// The mean instructions an image. Only an emulator counts them, and only while no layer is long
    /// enough to run the board's counter round.
    pub instructions: Option<u64>,
    /// On silicon, the mean ticks of the board's counter an image.
    pub ticks: Option<u64>,
    /// Each layer's share of the instructions or ticks, if there are any.
    pub layers: Vec<LayerCost>,
    /// The most stack that the kernel used.
    pub stack_bytes: u32,
    /// How a lesson went, if one was given and all else was right.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub learning: Option<LearningReport>,
}

/// The outcome of a lesson on one board.
#[derive(Clone, Debug, Default, Serialize)]
pub struct LearningReport {
    /// The examples that both sides learned from.
    pub examples: usize,
    /// The first of them after which the states differed.
    pub first_differing_example: Option<usize>,
    /// Whether the saved states were the same bytes at the end.
    pub same_state: bool,
    /// The images that the two sides then judged differently.
    pub mismatches: usize,
    /// The length of the buffer.
    pub buffer_bytes: usize,
    /// The length of the saved state.
    pub state_bytes: usize,
    /// The most instructions, or ticks on silicon, that one example took after the model had run.
    pub cost: u32,
    /// The most stack that one took.
    pub stack_bytes: u32,
}

impl LearningReport {
    fn failure(&self) -> Option<String> {
        match (self.first_differing_example, self.same_state, self.mismatches) {
            (Some(example), ..) => {
                Some(format!("the learned states differ from example {example} on"))
            }
            (_, false, _) => Some("the saved states differ".into()),
            (_, _, 0) => None,
            (_, _, count) => Some(format!("{count} images are judged differently after learning")),
        }
    }
}

/// One of the kernel's layers.
#[derive(Clone, Debug, Serialize)]
pub struct LayerCost {
    /// Its kind.
    pub kind: &'static str,
    /// Its mean instructions or ticks an image.
    pub cost: u64,
}

/// A place where the board's output differs. All indices count from 0.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Mismatch {
    /// The image.
    pub image: usize,
    /// The kernel's layer.
    pub layer: usize,
    /// That layer's kind on the host.
    pub kind: &'static str,
    /// The byte of the layer's output.
    pub index: usize,
    /// The host's byte, unless its output is shorter.
    pub host: Option<u8>,
    /// The board's byte, unless its output is shorter.
    pub board: Option<u8>,
}

impl Report {
    /// Why the board is not proven to behave as the host does, or `None` if it is.
    pub fn failure(&self) -> Option<String> {
        let reasons = [
            (!self.same_model).then(|| "the board holds a different model file".to_owned()),
            (!self.passed_self_test).then(|| "the board failed the model's self-test".to_owned()),
            self.first_mismatch.as_ref().map(Mismatch::to_string),
            self.learning.as_ref().and_then(LearningReport::failure),
        ];
        let reasons: Vec<String> = reasons.into_iter().flatten().collect();
        (!reasons.is_empty()).then(|| format!("{}: {}", self.board, reasons.join("; ")))
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { board, mismatches, stack_bytes, .. } = self;
        write!(
            f,
            "{board}: {mismatches} mismatches in {} images, ",
            HumanCount(self.images as u64)
        )?;
        match (self.instructions, self.ticks) {
            (Some(count), _) => write!(f, "{} instructions an image", HumanCount(count))?,
            (_, Some(count)) => write!(f, "{} counter ticks an image", HumanCount(count))?,
            _ => write!(f, "too many instructions to count")?,
        }
        write!(f, ", {stack_bytes} bytes of stack")?;
        let Some(learning) = &self.learning else { return Ok(()) };
        let LearningReport { examples, mismatches, .. } = learning;
        let (same, bytes) = (
            if learning.same_state { "the same" } else { "other" },
            HumanCount(learning.state_bytes as u64),
        );
        write!(
            f,
            "\nafter learning from {examples} examples: {same} {bytes} bytes of state, {mismatches} mismatches"
        )
    }
}

impl fmt::Display for Mismatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { image, layer, kind, index, .. } = self;
        let [host, board] = [self.host, self.board]
            .map(|byte| byte.map_or("nothing".into(), |byte| byte.to_string()));
        write!(
            f,
            "first mismatch at image {image}, layer {layer} ({kind}), index {index}: the host has {host}, the board {board}"
        )
    }
}
