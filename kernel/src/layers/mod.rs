//! The kinds of layer. Each is a view of its record that implements [`Layer`].

mod activation;
mod anomaly;
mod average;
mod collect;
mod conv;
mod dense;
mod factor;
mod linear;
mod matrix;
mod normalize;
mod patches;
mod rbm;
mod signed;

pub use matrix::Matrix;
use zerocopy::{FromBytes, IntoBytes};

use crate::Shape;
use crate::format::{
    AnomalyRecord, AverageRecord, CollectRecord, ConvRecord, DenseRecord, FactorRecord,
    LinearRecord, NormalizeRecord, RbmRecord, Reader, SignedRecord,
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
    /// As [`Self::WithError`], with the free energy as an `i32` before the error.
    WithEnergy,
    /// This many bytes, after those collected before. The next layer takes this one's input or,
    /// after the last, all that was collected.
    Collected { bytes: usize, is_last: bool },
    /// One `i32` a class and then a map, beside the input. No layer may follow.
    Scores { logit_step: f32, map_bytes: usize },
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
            Placement::Scores { map_bytes, .. } => {
                self.output.values() * size_of::<i32>() + map_bytes
            }
            Placement::WithError => self.output.values() + size_of::<u32>(),
            Placement::WithEnergy => self.output.values() + size_of::<i32>() + size_of::<u32>(),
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

/// A record of any kind, on an input. It is parsed where it is used, so that the stack never holds
/// more than one kind's view.
#[derive(Clone, Copy)]
pub struct AnyLayer<'a> {
    pub kind: u32,
    pub body: &'a [u8],
    pub input: Shape,
}

impl<'a> AnyLayer<'a> {
    /// Runs an RBM from its output to its input. Gives `None` for any other layer.
    pub fn reconstruct(&self, buffers: Buffers) -> Option<()> {
        self.parse::<rbm::Rbm>().filter(|_| self.kind == RbmRecord::KIND)?.reconstruct(buffers)
    }

    #[inline(always)]
    fn parse<Kind: Layer<'a>>(&self) -> Option<Kind> {
        let mut body = Reader(self.body);
        Kind::parse(&mut body, self.input).filter(|_| body.0.is_empty())
    }
}

/// Lists the kinds of layer, each with the record that names it in a file.
macro_rules! kinds {
    ($($module:ident::$kind:ident = $record:ident,)*) => {
        impl AnyLayer<'_> {
            pub fn is_known(&self) -> bool {
                matches!(self.kind, $($record::KIND)|*)
            }

            /// Gives `None` unless the body is exactly one valid record for the input.
            #[inline(never)]
            pub fn plan(&self, lanes: usize) -> Option<Plan> {
                match self.kind {
                    $($record::KIND => Some(self.parse::<$module::$kind>()?.plan(lanes)),)*
                    _ => None,
                }
            }

            pub fn run<const L: usize>(&self, tile: impl Tile<L>, buffers: Buffers) -> Option<()> {
                match self.kind {
                    $($record::KIND => tile.outlined(
                        #[inline(always)]
                        || self.parse::<$module::$kind>()?.run(tile, buffers),
                    ),)*
                    _ => None,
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
    rbm::Rbm = RbmRecord,
    anomaly::Anomaly = AnomalyRecord,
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
