//! One layer of a `.rtn` file, and changing how its weights are packed.

use retinula_kernel::Shape;
use retinula_kernel::format::{
    ConvRecord, DenseRecord, Group, LinearRecord, Packing, Quad, RbmRecord,
};
use zerocopy::{FromBytes, IntoBytes, transmute};

/// One layer of a `.rtn` file, without its header.
#[derive(Clone)]
pub struct Record {
    /// The record's `KIND`.
    pub kind: u16,
    /// How its weights are laid out.
    pub packing: Packing,
    /// Its bytes.
    pub body: Vec<u8>,
}

impl Record {
    /// With any weights as quads.
    pub fn new(kind: u16, body: Vec<u8>) -> Self {
        Self { kind, packing: Packing::Quads, body }
    }

    /// The same layer in another packing. It stays as it is if its kind or its weights do not allow that.
    pub fn packed(self, input: Shape, packing: Packing) -> Self {
        match packing == self.packing {
            true => self,
            false => self.try_packed(input, packing).unwrap_or(self),
        }
    }

    fn try_packed(&self, input: Shape, packing: Packing) -> Option<Self> {
        let (mut body, mut matrices) = (&self.body[..], Vec::new());
        for [rows, depth] in self.matrices(input, packing)?.into_iter().rev() {
            let size @ [row_pairs, steps] = [rows.div_ceil(2), depth.div_ceil(2)];
            let mut quads = vec![Quad([0; 2]); self.packing.words(row_pairs, steps)?];
            let start = body.len().checked_sub(size_of_val(&quads[..]))?;
            quads.as_mut_bytes().copy_from_slice(body.split_off(start..)?);
            if self.packing != Packing::Quads {
                let mut unpacked = vec![[Quad([0; 2]); 2]; (row_pairs * steps).div_ceil(2)];
                self.packing.unpack(&quads, size, 0, &mut unpacked)?;
                quads = unpacked.into_flattened();
            }
            matrices.push(pack(&quads[..row_pairs * steps], size, packing)?);
        }
        let body = matrices.iter().rfold(body.to_vec(), |mut body, matrix| {
            body.extend(matrix);
            body
        });
        Some(Self { kind: self.kind, packing, body })
    }

    /// The rows and inputs of each matrix, with which the body ends. `None` if they cannot be packed so.
    fn matrices(&self, input: Shape, packing: Packing) -> Option<Vec<[usize; 2]>> {
        let one = |rows: u32, patch: Shape| [rows as usize, patch.values()];
        match self.kind {
            DenseRecord::KIND => {
                Some(vec![one(DenseRecord::read_from_prefix(&self.body).ok()?.0.units, input)])
            }
            LinearRecord::KIND => {
                Some(vec![one(LinearRecord::read_from_prefix(&self.body).ok()?.0.classes, input)])
            }
            ConvRecord::KIND => {
                let conv = ConvRecord::read_from_prefix(&self.body).ok()?.0;
                let takes_it = packing != Packing::Bytes || conv.contrast_floor == 0;
                takes_it.then(|| vec![one(conv.filters, conv.window.patch(input))])
            }
            RbmRecord::KIND => {
                let (rbm, mut rest) = RbmRecord::read_from_prefix(&self.body).ok()?;
                let groups = (0..rbm.groups).map(|_| {
                    let group = rest.split_off(..size_of::<Group>())?;
                    let Group { height, width, units, .. } = Group::read_from_bytes(group).ok()?;
                    Some(one(units, Shape { height, width, ..input }))
                });
                groups.collect::<Option<_>>().filter(|_| rbm.visible == 0)
            }
            _ => None,
        }
    }
}

/// The inverse of [`Packing::unpack`]. Gives `None` if the packing cannot hold some weight.
fn pack(
    quads: &[Quad],
    size @ [row_pairs, steps]: [usize; 2],
    packing: Packing,
) -> Option<Vec<u8>> {
    match packing {
        Packing::Quads => Some(quads.as_bytes().to_vec()),
        Packing::Nibbles => {
            let word = |quad: Option<&Quad>| quad.map_or(0u32, |&quad| transmute!(quad));
            let are_coarse = quads.iter().all(|quad| word(Some(quad)) & !Quad::HIGH_NIBBLES == 0);
            let words = quads.chunks(2).map(|two| word(two.first()) | word(two.get(1)) >> 4);
            are_coarse.then(|| words.flat_map(u32::to_le_bytes).collect())
        }
        Packing::Bytes => {
            let mut bytes = vec![128; size_of::<Quad>() * packing.words(row_pairs, steps)?];
            for (index, Quad(halves)) in quads.iter().enumerate() {
                let place = Packing::byte_place(size, index / steps, index % steps);
                for (input, &mixed) in halves.iter().enumerate() {
                    for (row, weight) in Quad::split(mixed).into_iter().enumerate() {
                        let byte = u8::try_from(weight + 128).ok().filter(|&byte| byte > 0)?;
                        bytes[place + row * Packing::BLOCK + input] = byte;
                    }
                }
            }
            Some(bytes)
        }
    }
}
