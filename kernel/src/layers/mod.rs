//! The kinds of layer. Each is a view of its record that implements [`Layer`].

mod activation;
mod average;
mod collect;
mod conv;
mod dense;
mod factor;
mod linear;
mod matrix;
mod normalize;
mod patches;
mod signed;

use zerocopy::{FromBytes, IntoBytes};

use crate::Shape;
use crate::format::{
    AverageRecord, CollectRecord, ConvRecord, DenseRecord, FactorRecord, LinearRecord,
    NormalizeRecord, Reader, SignedRecord,
};
use crate::tile::Tile;

/// What the model needs to know of a layer to place its buffers and describe it.
#[derive(Clone, Copy)]
pub struct Plan {
    pub name: &'static str,
    /// What the next layer takes.
    pub output: Shape,
    pub placement: Placement,
    /// Temporary memory, a multiple of 4.
    pub work_bytes: usize,
    pub macs: u64,
    /// Zero unless the layer is a convolution.
    pub filters: u32,
}

/// What a layer's output is, and where it goes.
#[derive(Clone, Copy)]
pub enum Placement {
    /// One byte a value, beside the input.
    Beside,
    /// One byte a value, over the input. The layer finds its input in its output buffer.
    InPlace,
    /// As [`Self::Beside`], and then the reconstruction error as a `u32`.
    WithError,
    /// This many bytes, after those collected before. The next layer takes this one's input or,
    /// after the last, all that was collected.
    Collected { bytes: usize, is_last: bool },
    /// One `i32` a class, beside the input. No layer may follow.
    Scores { logit_step: f32 },
}

impl Plan {
    fn without_weights(
        name: &'static str,
        output: Shape,
        placement: Placement,
        work_bytes: usize,
    ) -> Self {
        Self { name, output, placement, work_bytes, macs: 0, filters: 0 }
    }

    pub fn output_bytes(&self) -> usize {
        match self.placement {
            Placement::Scores { .. } => self.output.values() * size_of::<i32>(),
            Placement::WithError => self.output.values() + size_of::<u32>(),
            Placement::Collected { bytes, .. } => bytes,
            Placement::Beside | Placement::InPlace => self.output.values(),
        }
    }
}

/// A layer's memory, sized by its [`Plan`]. `work` and the scores are aligned to 4.
pub struct Buffers<'a> {
    pub input: &'a [u8],
    pub output: &'a mut [u8],
    pub work: &'a mut [u8],
}

trait Layer<'a>: Sized {
    /// Reads and checks a record. Once that succeeds, nothing in the layer may panic.
    fn parse(body: &mut Reader<'a>, input: Shape) -> Option<Self>;

    /// The layer's needs when it works on `lanes` columns at a time.
    fn plan(&self, lanes: usize) -> Plan;

    /// Computes the output. Gives `None` only if the buffers are smaller than planned.
    fn run<const L: usize>(&self, tile: impl Tile<L>, buffers: Buffers) -> Option<()>;
}

/// Lists the kinds of layer, each with the record that names it in a file.
macro_rules! kinds {
    ($($module:ident::$kind:ident = $record:ident,)*) => {
        /// A layer of any kind.
        pub enum AnyLayer<'a> {
            $($kind($module::$kind<'a>),)*
        }

        impl<'a> AnyLayer<'a> {
            pub fn knows(kind: u32) -> bool {
                matches!(kind, $($record::KIND)|*)
            }

            /// Gives `None` unless `body` is exactly one valid record for this input.
            pub fn parse(kind: u32, body: &'a [u8], input: Shape) -> Option<Self> {
                let mut body = Reader(body);
                let layer = match kind {
                    $($record::KIND => Self::$kind(Layer::parse(&mut body, input)?),)*
                    _ => return None,
                };
                body.0.is_empty().then_some(layer)
            }

            pub fn plan(&self, lanes: usize) -> Plan {
                match self {
                    $(Self::$kind(layer) => layer.plan(lanes),)*
                }
            }

            pub fn run<const L: usize>(&self, tile: impl Tile<L>, buffers: Buffers) -> Option<()> {
                match self {
                    $(Self::$kind(layer) => tile.outlined(#[inline(always)] || layer.run(tile, buffers)),)*
                }
            }
        }
    };
}

kinds! {
    dense::Dense = DenseRecord,
    conv::Conv = ConvRecord,
    average::Average = AverageRecord,
    linear::Linear = LinearRecord,
    normalize::Normalize = NormalizeRecord,
    factor::Factor = FactorRecord,
    signed::Signed = SignedRecord,
    collect::Collect = CollectRecord,
}

/// Takes `count` values off the front of a work buffer.
#[inline(always)]
fn carve<'a, T: FromBytes + IntoBytes>(
    work: &mut &'a mut [u8],
    count: usize,
) -> Option<&'a mut [T]> {
    let values;
    (values, *work) = <[T]>::mut_from_prefix_with_elems(core::mem::take(work), count).ok()?;
    Some(values)
}
