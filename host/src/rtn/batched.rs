//! Running a model's first dense layers on many images at once, which reads their weights once for all.
//!
//! A dense layer is a convolution with 1×1 filters over a row of pixels that are whole images. So
//! the same kernel runs it, and gives the same bytes.

use std::borrow::Cow;

use ndarray::{Array2, ArrayView2};
use rayon::prelude::*;
use retinula_kernel::format::{ConvRecord, DenseRecord, MAX_PATCH, MAX_VALUES};
use retinula_kernel::{Pooling, Shape, Window};
use zerocopy::{FromBytes, IntoBytes};

use super::{Record, Rtn};
use crate::Result;
use crate::data::Input;
use crate::export::assemble;
use crate::math::flat_mut;

/// The images in a batch: the lanes of the widest tile.
pub const IMAGES: usize = 32;

/// A model in two parts.
pub struct Batched {
    /// The dense layers, on a batch.
    front: Rtn,
    /// The layers after them, on one image.
    pub rest: Option<Rtn>,
}

impl Batched {
    /// `None` unless the model starts with dense layers that a convolution can stand for.
    pub fn new(rtn: &Rtn) -> Option<Self> {
        let (model, mut values) = (rtn.model(), rtn.model().input().values());
        let (mut front, mut rest) = (Vec::new(), Vec::new());
        for (layer, (_, record)) in model.layers().zip(rtn.records()) {
            let fits = values <= MAX_PATCH && layer.output.values() * IMAGES <= MAX_VALUES as usize;
            if record.kind == DenseRecord::KIND && fits && rest.is_empty() {
                front.push(("", as_convolution(&record.body)?));
                values = layer.output.values();
            } else if front.is_empty() {
                return None;
            } else {
                rest.push(("", record));
            }
        }
        let input = |shape| Input { shape, ..rtn.input() };
        let front = assemble(
            input(Shape::new(1, IMAGES as u32, model.input().values() as u32)),
            &[],
            front,
        )
        .ok()?;
        let rest = (!rest.is_empty())
            .then(|| assemble(input(Shape::new(1, 1, values as u32)), &rtn.classes(), rest));
        Some(Self { front, rest: rest.transpose().ok()? })
    }

    /// The dense layers' output for rows of pixels, on all threads.
    pub fn run_front(&self, rows: ArrayView2<u8>) -> Result<Array2<u8>> {
        let (model, units) = (self.front.model(), self.front.feature_shape().channels as usize);
        let mut outputs = Array2::zeros((rows.nrows(), units));
        let pixels = rows.to_slice().expect("rows in order").par_chunks(IMAGES * rows.ncols());
        let batches = pixels.zip(flat_mut(&mut outputs).par_chunks_mut(IMAGES * units));
        batches.try_for_each_init(
            || self.front.scratch(),
            |scratch, (pixels, outputs)| {
                let mut batch = Cow::from(pixels);
                if pixels.len() < model.input().values() {
                    batch.to_mut().resize(model.input().values(), 0);
                }
                outputs.copy_from_slice(&model.run(&batch, scratch)?.bytes()[..outputs.len()]);
                Ok::<_, crate::Error>(())
            },
        )?;
        Ok(outputs)
    }
}

fn as_convolution(dense: &[u8]) -> Option<Record> {
    let (&DenseRecord { units, table_bytes }, rest) = DenseRecord::ref_from_prefix(dense).ok()?;
    let record = ConvRecord {
        filters: units,
        signs: 1,
        window: Window { height: 1, width: 1, stride: 1 },
        pooling: Pooling { height: 1, width: 1 },
        contrast_floor: 0,
        brightness: 0,
        table_bytes,
    };
    Some(Record::new(ConvRecord::KIND, [record.as_bytes(), rest].concat()))
}
