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
mod region;
mod signed;

pub use matrix::Matrix;
use zerocopy::{FromBytes, IntoBytes};

use crate::Shape;
use crate::format::{
    AnomalyRecord, AverageRecord, CollectRecord, ConvRecord, DenseRecord, FactorRecord,
    LayerHeader, LinearRecord, NormalizeRecord, Packing, RbmRecord, Reader, SignedRecord,
};
use crate::tile::Tile;

/// What the model needs to know of a layer to place its buffers.
#[derive(Clone, Copy)]
pub struct Plan {
    /// What the next layer takes.
    pub output: Shape,
    pub placement: Placement,
    /// Temporary memory, a multiple of 4.
    pub work_bytes: usize,
}

/// What a layer computes for one image.
#[derive(Default)]
pub struct Cost {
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
    #[inline(never)]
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
#[derive(Default)]
pub struct Buffers<'a> {
    pub input: &'a [u8],
    pub output: &'a mut [u8],
    pub work: &'a mut [u8],
}

trait Layer<'a>: Sized {
    /// Reads and checks a record. Once that succeeds, nothing in the layer may fail.
    fn parse(body: &mut Reader<'a>, input: Shape, packing: Packing) -> Option<Self>;

    /// The checks that are made only when a file is opened.
    fn is_sound(&self, packing: Packing) -> bool {
        packing == Packing::Quads
    }

    /// The layer's needs when it works on `lanes` columns at a time.
    fn plan(&self, lanes: usize) -> Plan;

    fn cost(&self) -> Cost {
        Cost::default()
    }

    /// Computes the output. Gives `None` only if the buffers are smaller than planned.
    fn run<const L: usize, T: Tile<L>>(&self, tile: T, buffers: Buffers) -> Option<()>;
}

/// A record of any kind, on an input. It is parsed where it is used, so that the stack never holds
/// more than one kind's view.
#[derive(Clone, Copy)]
pub struct AnyLayer<'a> {
    pub kind: u16,
    pub packing: Packing,
    pub body: &'a [u8],
    pub input: Shape,
}

impl<'a> AnyLayer<'a> {
    /// Gives `None` if the packing is unknown.
    pub fn new(header: &LayerHeader, body: &'a [u8], input: Shape) -> Option<Self> {
        Some(Self {
            kind: header.kind,
            packing: Packing::from_number(header.packing)?,
            body,
            input,
        })
    }

    /// Runs an RBM from its output to its input. Gives `None` for any other layer.
    pub fn reconstruct(&self, buffers: Buffers) -> Option<()> {
        self.parse::<rbm::Rbm>().filter(|_| self.kind == RbmRecord::KIND)?.reconstruct(buffers)
    }

    #[inline(always)]
    fn parse<Kind: Layer<'a>>(&self) -> Option<Kind> {
        Kind::parse(&mut Reader(self.body), self.input, self.packing)
    }

    #[inline(always)]
    fn plan_as<Kind: Layer<'a>>(&self, lanes: usize, checks: bool) -> Option<Plan> {
        let mut body = Reader(self.body);
        let layer = Kind::parse(&mut body, self.input, self.packing);
        let layer = layer.as_ref()?;
        (!checks || body.0.is_empty() && layer.is_sound(self.packing)).then(|| layer.plan(lanes))
    }

    #[inline(never)]
    fn run_as<Kind: Layer<'a>, const L: usize>(
        &self,
        tile: impl Tile<L>,
        buffers: &mut Buffers,
    ) -> Option<()> {
        self.parse::<Kind>().as_ref()?.run(tile, core::mem::take(buffers))
    }
}

/// Lists the kinds of layer, each with its name, which is also its feature, and its record.
macro_rules! kinds {
    ($($name:literal => $module:ident::$kind:ident = $record:ident,)*) => {
        /// The name of the kind with this number in a file.
        pub fn name(kind: u16) -> Option<&'static str> {
            match kind {
                $($record::KIND => Some($name),)*
                _ => None,
            }
        }

        impl AnyLayer<'_> {
            /// Whether the kind exists, and if so whether this build has the code for the layer.
            pub fn is_built(&self) -> Option<bool> {
                let has_packing = match self.packing {
                    Packing::Quads => true,
                    Packing::Nibbles => cfg!(feature = "nibbles"),
                    Packing::Bytes => cfg!(feature = "bytes"),
                };
                match self.kind {
                    $($record::KIND => Some(cfg!(feature = $name) && has_packing),)*
                    _ => None,
                }
            }

            /// If it `checks`, it gives `None` unless the body is exactly one valid record for the input.
            #[inline(never)]
            pub fn plan(&self, lanes: usize, checks: bool) -> Option<Plan> {
                match self.kind {
                    $($record::KIND if cfg!(feature = $name) => {
                        self.plan_as::<$module::$kind>(lanes, checks)
                    })*
                    _ => None,
                }
            }

            pub fn cost(&self) -> Option<Cost> {
                match self.kind {
                    $($record::KIND if cfg!(feature = $name) => {
                        Some(self.parse::<$module::$kind>()?.cost())
                    })*
                    _ => None,
                }
            }

            #[inline(always)]
            pub fn run<const L: usize>(&self, tile: impl Tile<L>, buffers: &mut Buffers) -> Option<()> {
                match self.kind {
                    $($record::KIND if cfg!(feature = $name) => {
                        self.run_as::<$module::$kind, L>(tile, buffers)
                    })*
                    _ => None,
                }
            }
        }
    };
}

kinds! {
    "dense" => dense::Dense = DenseRecord,
    "conv" => conv::Conv = ConvRecord,
    "average" => average::Average = AverageRecord,
    "linear" => linear::Linear = LinearRecord,
    "normalize" => normalize::Normalize = NormalizeRecord,
    "factor" => factor::Factor = FactorRecord,
    "signed" => signed::Signed = SignedRecord,
    "collect" => collect::Collect = CollectRecord,
    "rbm" => rbm::Rbm = RbmRecord,
    "anomaly" => anomaly::Anomaly = AnomalyRecord,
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
