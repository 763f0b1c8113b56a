use core::fmt;

use crate::Classes;
use crate::anomaly::MAX_FEATURES;
use crate::format::{MAX_LAYERS, Packing, VERSION};

/// Why a model could not be opened or run, or could not learn.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[cfg_attr(feature = "protocol", derive(serde::Serialize, serde::Deserialize))]
#[allow(missing_docs, reason = "each field is explained by its variant")]
pub enum Error {
    /// The bytes do not start as a `.rtn` file does.
    NotAModel,
    /// The model's address is not a multiple of 4.
    Misaligned,
    /// The file is of a format version that this kernel does not know.
    UnknownVersion(u16),
    /// The header sets flags that this kernel does not know.
    UnknownFlags(u16),
    /// Fewer bytes were given than the header states.
    Truncated { expected: u32, found: u32 },
    /// The contents do not match the stored checksum.
    Checksum,
    /// The header's sizes contradict the contents or exceed a limit.
    BadHeader,
    /// The file has more than [`MAX_LAYERS`] layers.
    TooManyLayers,
    /// A layer's kind, or the packing in the high half of that, is not one that this kernel knows.
    UnknownLayer { index: u8, kind: u32 },
    /// A layer's record contradicts itself or its input, or exceeds a limit.
    BadLayer { index: u8 },
    /// An image has the wrong number of bytes for its shape.
    ImageSize { expected: u32, found: u32 },
    /// A [`Frame`](crate::Frame) or its target is empty or too large, or they differ in channels other
    /// than between grey and colour.
    ResizeShapes,
    /// The scratch buffer is smaller than the file states.
    ScratchSize { needed: u32, found: u32 },
    /// The file's test vector gave other bytes than it did on the host.
    SelfTest,
    /// The layer is no RBM with a visible half.
    NotGenerative,
    /// The model was exported without `--learning`, so it cannot learn classes.
    NoBasis,
    /// The model has more than [`MAX_FEATURES`] features, so it cannot learn.
    TooManyFeatures,
    /// The buffer for learning has no room for what is to be learned.
    StateSize { needed: u32, found: u32 },
    /// The buffer does not start with a saved state, of a version that this kernel knows.
    NotAState,
    /// A saved state is cut short, or does not match its checksum.
    DamagedState,
    /// A saved state, or an output to learn from, is of another model.
    OtherModel,
    /// A saved state holds classes where a normal was wanted, or the reverse.
    OtherGoal,
    /// A class's name is empty, is longer than [`Classes::MAX_NAME`] bytes, or has a zero byte.
    BadName,
    /// The false alarms are not from 1 to 999,999 in a million.
    BadRate,
    /// Too little has been learned to give an answer.
    TooFewExamples,
    /// The model has a kind of layer, or a packing, whose Cargo feature this build lacks.
    LeftOut { index: u8, kind: u32 },
    /// A crop is empty, or does not lie inside its frame.
    BadCrop,
    /// A frame's stride is less than the bytes of a row.
    BadStride { needed: u32, found: u32 },
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::NotAModel => write!(f, "not a .rtn model"),
            Self::Misaligned => write!(f, "the model is not 4-byte aligned; use include_model!"),
            Self::UnknownVersion(version) => {
                write!(f, "format version {version}, but this kernel reads {VERSION}")
            }
            Self::UnknownFlags(flags) => write!(f, "unknown header flags {flags:#06x}"),
            Self::Truncated { expected, found } => {
                write!(f, "the model is cut short: {found} of {expected} bytes")
            }
            Self::Checksum => write!(f, "the model is damaged: its checksum does not match"),
            Self::BadHeader => write!(f, "the header is inconsistent or exceeds a limit"),
            Self::TooManyLayers => write!(f, "more than {MAX_LAYERS} layers"),
            Self::UnknownLayer { index, kind } => {
                write!(f, "layer {index} is of unknown kind {kind}")
            }
            Self::BadLayer { index } => {
                write!(f, "layer {index} is inconsistent or exceeds a limit")
            }
            Self::ImageSize { expected, found } => {
                write!(f, "the image has {found} bytes, but {expected} are expected")
            }
            Self::ResizeShapes => write!(f, "cannot resize between these shapes"),
            Self::ScratchSize { needed, found } => {
                write!(f, "the scratch buffer has {found} bytes, but {needed} are needed")
            }
            Self::SelfTest => write!(f, "the model's test vector gave the wrong result"),
            Self::NotGenerative => {
                write!(f, "the layer has no visible units; export with --generative")
            }
            Self::NoBasis => write!(f, "the model cannot learn classes; export with --learning"),
            Self::TooManyFeatures => write!(f, "learning takes at most {MAX_FEATURES} features"),
            Self::StateSize { needed, found } => {
                write!(f, "the buffer for learning has {found} bytes, but {needed} are needed")
            }
            Self::NotAState => write!(f, "not a learned state, or one of a later version"),
            Self::DamagedState => write!(f, "the learned state is damaged or cut short"),
            Self::OtherModel => write!(f, "what was learned belongs to a different model"),
            Self::OtherGoal => {
                write!(f, "the state holds classes in place of a normal, or the reverse")
            }
            Self::BadName => {
                write!(f, "a learned class's name takes 1 to {} bytes", Classes::MAX_NAME)
            }
            Self::BadRate => write!(f, "the false alarms must be from 1 to 999999 in a million"),
            Self::TooFewExamples => write!(f, "too few examples have been learned"),
            Self::LeftOut { index, kind } => {
                let name = crate::layers::name(kind as u16).unwrap_or_default();
                write!(f, "layer {index} needs the kernel's feature `{name}`")?;
                match Packing::from_number((kind >> 16) as u16).and_then(Packing::feature) {
                    Some(packing) => write!(f, " and `{packing}`"),
                    None => Ok(()),
                }
            }
            Self::BadCrop => write!(f, "the crop is empty or reaches outside the frame"),
            Self::BadStride { needed, found } => {
                write!(f, "the row stride is {found} bytes, but a row takes {needed}")
            }
        }
    }
}

impl core::error::Error for Error {}

impl Error {
    pub(crate) fn check_image(pixels: &[u8], expected: usize) -> Result<(), Self> {
        if pixels.len() == expected {
            return Ok(());
        }
        Err(Self::ImageSize { expected: saturate(expected), found: saturate(pixels.len()) })
    }
}

pub(crate) fn saturate(length: usize) -> u32 {
    u32::try_from(length).unwrap_or(u32::MAX)
}
