//! The ways in which a file lays out a matrix of weights. They give the same results on every core.

use core::iter::zip;

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// The weights of two rows, `a` and `b`, for two neighbouring inputs, each as `256 * a + b`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C, align(4))]
pub struct Quad(pub [i16; 2]);

impl Quad {
    /// The bits of a quad that [`Packing::Nibbles`] keeps.
    pub const HIGH_NIBBLES: u32 = 0xF0F0_F0F0;

    /// Packs two weights of each row. A weight of -128 is stored as -127.
    pub fn new(a: [i8; 2], b: [i8; 2]) -> Self {
        Self([0, 1].map(|i| 256 * i16::from(a[i].max(-127)) + i16::from(b[i].max(-127))))
    }

    /// The weights of rows `a` and `b` in one half of a quad.
    #[inline(always)]
    pub fn split(mixed: i16) -> [i32; 2] {
        let b = i32::from(mixed as i8);
        [(i32::from(mixed) - b) >> 8, b]
    }
}

/// A layout of a matrix, whose rows and inputs are padded with zeros to even counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Packing {
    /// Each pair of rows in turn, as [`Quad`]s. All cores multiply these as they are.
    Quads = 0,
    /// Those quads, two to a word, with only the high half of each byte. A core unpacks them as it goes.
    Nibbles = 1,
    /// A byte a weight, with 128 added. Helium multiplies these as they are, and other cores unpack them.
    ///
    /// Rows are padded to whole blocks. They come in groups, block by block, and the last in pairs.
    Bytes = 2,
}

impl Packing {
    /// The weights in a block of [`Self::Bytes`].
    pub const BLOCK: usize = 16;
    /// The rows in one of its groups.
    pub const GROUP: usize = 8;

    /// The packing with this number in a file.
    pub fn from_number(number: u16) -> Option<Self> {
        [Self::Quads, Self::Nibbles, Self::Bytes].get(usize::from(number)).copied()
    }

    /// The kernel's Cargo feature that a model with this packing needs.
    pub fn feature(self) -> Option<&'static str> {
        match self {
            Self::Quads => None,
            Self::Nibbles => Some("nibbles"),
            Self::Bytes => Some("bytes"),
        }
    }

    /// The words of a matrix with this many pairs of rows, and pairs of inputs.
    pub fn words(self, row_pairs: usize, steps: usize) -> Option<usize> {
        let padded = if self == Self::Bytes { steps.div_ceil(8).checked_mul(8)? } else { steps };
        let words = row_pairs.checked_mul(padded)?;
        Some(if self == Self::Nibbles { words.div_ceil(2) } else { words })
    }

    /// Fills `quads` with those of such a matrix from the even index `first` on, as far as it goes.
    #[inline(always)]
    pub fn unpack(
        self,
        words: &[Quad],
        [row_pairs, steps]: [usize; 2],
        first: usize,
        quads: &mut [[Quad; 2]],
    ) -> Option<()> {
        if cfg!(feature = "nibbles") && self == Self::Nibbles {
            let quads = <[[u32; 2]]>::mut_from_bytes(quads.as_mut_bytes()).ok()?;
            for (quads, word) in
                zip(quads, <[u32]>::ref_from_bytes(words.get(first / 2..)?.as_bytes()).ok()?)
            {
                *quads = [word & Quad::HIGH_NIBBLES, word << 4 & Quad::HIGH_NIBBLES];
            }
        } else if cfg!(feature = "bytes") && self == Self::Bytes {
            let (mut pair, mut step) = (first.checked_div(steps)?, first.checked_rem(steps)?);
            for quad in quads.as_flattened_mut() {
                let place = Self::byte_place([row_pairs, steps], pair, step);
                let Some(&[a, c, .., b, d]) = words.as_bytes().get(place..place + Self::BLOCK + 2)
                else {
                    break;
                };
                let mix = |a: u8, b: u8| u16::from_le_bytes([b, a]).wrapping_sub(0x8080) as i16;
                *quad = Quad([mix(a, b), mix(c, d)]);
                (pair, step) = if step + 1 == steps { (pair + 1, 0) } else { (pair, step + 1) };
            }
        }
        Some(())
    }

    /// Where in [`Self::Bytes`] a quad's first row has its two weights. The second's are a block later.
    #[inline(always)]
    pub fn byte_place([row_pairs, steps]: [usize; 2], pair: usize, step: usize) -> usize {
        let grouped = Self::GROUP / 2;
        let (together, within) =
            if pair < row_pairs / grouped * grouped { (grouped, pair % grouped) } else { (1, 0) };
        let blocks = (pair - within) * steps.div_ceil(8) + step / 8 * together + within;
        2 * (Self::BLOCK * blocks + step % 8)
    }
}
