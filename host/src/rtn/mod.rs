//! An integer model on the host. It is run by the same kernel as on the chip.

mod batched;
mod record;

use std::collections::BTreeSet;
use std::ops::{Deref, DerefMut};
use std::path::Path;
use std::sync::OnceLock;

use ndarray::{Array2, ArrayView2, Axis};
use rayon::prelude::*;
use retinula_kernel::format::{Header, LayerHeader, Packing};
use retinula_kernel::{Model, Output, Shape};
use zerocopy::{FromBytes, IntoBytes};

use self::batched::Batched;
pub use self::record::Record;
use crate::data::{Images, Input, Source, Spooler, ValueRange};
use crate::export::repacked;
use crate::infer::is_integer_model;
use crate::progress::Bar;
use crate::{Error, Result, files, math};

/// The images that one task runs through one scratch buffer.
const TASK_IMAGES: usize = 16;

/// The images that go through a model's first dense layers before the rest of it.
const BATCHED_IMAGES: usize = 2048;

/// Bytes at an address that the kernel accepts.
#[derive(Clone)]
pub struct Aligned {
    words: Vec<u32>,
    len: usize,
}

impl Aligned {
    /// Copies the bytes.
    pub fn new(bytes: &[u8]) -> Self {
        let mut aligned = Self { words: vec![0; bytes.len().div_ceil(4)], len: bytes.len() };
        aligned.copy_from_slice(bytes);
        aligned
    }
}

impl Deref for Aligned {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.words.as_bytes()[..self.len]
    }
}

impl DerefMut for Aligned {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.words.as_mut_bytes()[..self.len]
    }
}

self_cell::self_cell!(
    struct Opened {
        owner: Aligned,
        #[covariant]
        dependent: Model,
    }
);

/// The bytes of a `.rtn` file that the kernel has accepted.
pub struct Rtn {
    opened: Opened,
    /// Made when it is first of use.
    batched: OnceLock<Option<Box<Batched>>>,
    /// Likewise: the same model in the packing that a workstation need not unpack.
    plain: OnceLock<Option<Box<Rtn>>>,
}

impl Rtn {
    /// Checks the bytes.
    pub fn new(bytes: Aligned) -> Result<Self> {
        Ok(Self {
            opened: Opened::try_new(bytes, |bytes| Model::open(bytes))?,
            batched: OnceLock::new(),
            plain: OnceLock::new(),
        })
    }

    /// Reads and checks a file.
    pub fn load(path: &Path) -> Result<Self> {
        if !is_integer_model(path)? {
            return Err(Error::model_file(path, "not a .rtn model; `retinula export` makes one"));
        }
        let length = path.metadata().map_err(Error::io(path))?.len();
        Error::check_limit(format!("bytes in {}", path.display()), length, u32::MAX.into())?;
        let bytes = Aligned::new(&std::fs::read(path).map_err(Error::io(path))?);
        Self::new(bytes).map_err(|error| Error::model_file(path, error))
    }

    /// Writes the file, replacing any at `path` only once the new one is whole.
    pub fn save(&self, path: &Path) -> Result<()> {
        files::write(path, self.bytes())
    }

    /// The whole file.
    pub fn bytes(&self) -> &[u8] {
        &self.opened.borrow_owner()[..self.model().header().file_bytes as usize]
    }

    /// The kernel's view of the file.
    pub fn model(&self) -> &Model<'_> {
        self.opened.borrow_dependent()
    }

    /// Copies of the layers' records, each with its origin.
    pub(crate) fn records(&self) -> impl Iterator<Item = (&str, Record)> {
        let mut rest = &self.bytes()[self.records_start()..];
        self.model().layers().map_while(move |layer| {
            let (header, body) =
                LayerHeader::ref_from_prefix(rest.split_off(..layer.flash_bytes)?).ok()?;
            Some((
                layer.origin,
                Record { kind: header.kind, packing: layer.packing, body: body.to_vec() },
            ))
        })
    }

    /// What [`with_learning`](crate::export::with_learning) added, if anything.
    pub(crate) fn basis(&self) -> &[u8] {
        let Header { names_bytes, pattern_bytes, .. } = self.model().header();
        let padded = names_bytes.next_multiple_of(4) + pattern_bytes.next_multiple_of(4);
        &self.bytes()[size_of::<Header>() + padded as usize..self.records_start()]
    }

    fn records_start(&self) -> usize {
        self.bytes().len() - self.model().layers().map(|layer| layer.flash_bytes).sum::<usize>()
    }

    /// The kernel's Cargo features that the model needs.
    pub fn kernel_features(&self) -> BTreeSet<&'static str> {
        self.model()
            .layers()
            .flat_map(|layer| layer.packing.feature().into_iter().chain([layer.kind]))
            .collect()
    }

    /// The names of the head's classes.
    pub fn classes(&self) -> Vec<String> {
        self.model().class_names().map(str::to_owned).collect()
    }

    /// The images that the model takes.
    pub fn input(&self) -> Input {
        let [low, high] = self.model().header().input_range;
        Input {
            shape: self.model().input(),
            range: ValueRange { low, high },
            pad: self.model().pads(),
        }
    }

    /// The index and output shape of the last layer before the head, if there is such a layer.
    fn feature_layer(&self) -> Option<(usize, Shape)> {
        let has_head = self.model().class_names().next().is_some();
        let shapes = self.model().layers().map(|layer| layer.output).enumerate();
        shapes.collect::<Vec<_>>().into_iter().nth_back(has_head.into())
    }

    /// The shape of what the head takes, or of the output if there is no head.
    pub fn feature_shape(&self) -> Shape {
        self.model().features()
    }

    /// Whether its head is an anomaly head.
    pub fn detects_anomalies(&self) -> bool {
        self.model().layers().any(|layer| layer.kind == "anomaly")
    }

    /// The features of all images, with a progress bar.
    pub fn features(&self, images: &Images) -> Result<Images> {
        let bar = Bar::new("computing features", images.len());
        Ok(Images {
            shape: self.feature_shape(),
            bytes: self.features_of(images.bytes.view(), &bar)?,
        })
    }

    /// As [`Self::features`], about `part_bytes` at a time. Past `memory` bytes they go to a temporary file.
    pub fn spool_features(
        &self,
        images: &dyn Source,
        part_bytes: usize,
        memory: usize,
    ) -> Result<Box<dyn Source>> {
        let (shape, bar) = (self.feature_shape(), Bar::new("computing features", images.len()));
        let mut spooler = Spooler::new(shape, memory);
        let count = (part_bytes / shape.values().max(images.shape().values())).max(1);
        images.each_part(count, &mut |part| {
            spooler.push(&Images { shape, bytes: self.features_of(part.bytes.view(), &bar)? })
        })?;
        Ok(spooler.finish())
    }

    /// The features of rows of pixels, on all threads.
    pub(crate) fn features_of(&self, rows: ArrayView2<u8>, bar: &Bar) -> Result<Array2<u8>> {
        if let Some(plain) = self.plain() {
            return plain.features_of(rows, bar);
        }
        let Some((wanted, shape)) = self.feature_layer() else { return Ok(rows.to_owned()) };
        crate::data::check_size("the features", rows.nrows(), shape.values())?;
        let mut features = Array2::zeros((rows.nrows(), shape.values()));
        if let Some(batched) = self.batched(rows.nrows()) {
            let parts = features.axis_chunks_iter_mut(Axis(0), BATCHED_IMAGES);
            for (mut features, rows) in parts.zip(rows.axis_chunks_iter(Axis(0), BATCHED_IMAGES)) {
                let outputs = batched.run_front(rows)?;
                match batched.rest.as_ref().filter(|rest| rest.feature_layer().is_some()) {
                    Some(rest) => features.assign(&rest.features_of(outputs.view(), bar)?),
                    None => {
                        features.assign(&outputs);
                        bar.advance(rows.nrows());
                    }
                }
            }
            return Ok(features);
        }
        let tasks = features.axis_chunks_iter_mut(Axis(0), TASK_IMAGES).into_par_iter();
        tasks.zip(rows.axis_chunks_iter(Axis(0), TASK_IMAGES)).try_for_each(
            |(mut features, rows)| {
                let mut scratch = self.scratch();
                for (mut features, pixels) in features.rows_mut().into_iter().zip(rows.rows()) {
                    let mut layer = 0;
                    self.model().trace(math::flat(&pixels), &mut scratch, &mut |output| {
                        if layer == wanted {
                            math::flat_mut(&mut features)
                                .copy_from_slice(&output[..shape.values()]);
                        }
                        layer += 1;
                    })?;
                }
                bar.advance(rows.nrows());
                Ok::<_, Error>(())
            },
        )?;
        Ok(features)
    }

    /// Runs rows of pixels on all threads, and gives what `read` makes of each output. That may lack
    /// its features.
    pub fn map<T: Send>(
        &self,
        rows: ArrayView2<u8>,
        read: impl Fn(Output) -> T + Sync,
    ) -> Result<Vec<T>> {
        if let Some(plain) = self.plain() {
            return plain.map(rows, read);
        }
        let Some(batched @ Batched { rest: Some(rest), .. }) = self.batched(rows.nrows()) else {
            return self.map_singly(rows, &read);
        };
        let mut results = Vec::new();
        for rows in rows.axis_chunks_iter(Axis(0), BATCHED_IMAGES) {
            results.extend(rest.map_singly(batched.run_front(rows)?.view(), &read)?);
        }
        Ok(results)
    }

    fn map_singly<T: Send>(
        &self,
        rows: ArrayView2<u8>,
        read: impl Fn(Output) -> T + Sync,
    ) -> Result<Vec<T>> {
        let rows = rows.outer_iter().into_par_iter().with_min_len(TASK_IMAGES);
        let run = |scratch: &mut Vec<u8>, pixels: ndarray::ArrayView1<u8>| {
            Ok(read(self.model().run(math::flat(&pixels), scratch)?))
        };
        rows.map_init(|| self.scratch(), run).collect()
    }

    /// Each layer's output for one image.
    pub fn trace(&self, pixels: &[u8]) -> Result<Vec<Vec<u8>>> {
        let mut outputs = Vec::new();
        self.model()
            .trace(pixels, &mut self.scratch(), &mut |output| outputs.push(output.to_vec()))?;
        Ok(outputs)
    }

    fn plain(&self) -> Option<&Self> {
        let is_packed = || self.model().layers().any(|layer| layer.packing != Packing::Quads);
        let make = || is_packed().then(|| repacked(self, |_| Packing::Quads).ok().map(Box::new))?;
        self.plain.get_or_init(make).as_deref()
    }

    /// The model's parts, if they are the quicker way for this many images.
    fn batched(&self, images: usize) -> Option<&Batched> {
        let make = || Batched::new(self).map(Box::new);
        (images >= batched::IMAGES).then(|| self.batched.get_or_init(make).as_deref())?
    }

    pub(crate) fn scratch(&self) -> Vec<u8> {
        vec![0; self.model().fastest_scratch_bytes()]
    }
}
