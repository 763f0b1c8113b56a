//! Options that several commands share, and the parsers of their values.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use crate::data::{
    self, ChannelOrder, Dataset, Images, Input, Labels, Part, Sizing, Split, Target, ValueRange,
};
use crate::infer::AnyModel;
use crate::progress::Bar;
use crate::recipe::Size;
use crate::verify::{BOARDS, Board};
use crate::{Result, Shape, files, progress};

/// `DATA`, and how to read it.
#[derive(clap::Args)]
pub struct Data {
    /// A file, a folder, or one of mnist, fashion-mnist, cifar-10, cifar-100 and caltech-101
    pub data: PathBuf,
    #[command(flatten)]
    pub reading: Reading,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Data options")]
pub struct Reading {
    /// The data set's half [default: test where a model is only run; else train]
    #[arg(long)]
    pub split: Option<Split>,
    /// Labels: for pictures, a list of file names and classes; for an array, .npy, IDX or text
    #[arg(long, value_name = "FILE")]
    labels: Option<PathBuf>,
    /// A CSV file's column of labels: a name, a number from 1, first, last or none
    #[arg(long, value_name = "COLUMN")]
    label_column: Option<String>,
    /// Use CIFAR-100's 20 coarse labels
    #[arg(long)]
    coarse: bool,
    /// Use only the images of these classes, such as good or 0,1,2
    #[arg(long, value_name = "CLASSES", value_delimiter = ',')]
    classes: Vec<String>,
    /// Read at most this many images
    #[arg(long, value_name = "N", value_parser = at_least_one)]
    limit: Option<usize>,
    /// Cut each image into tiles of this size, such as 128 or 24x32, before any resizing
    #[arg(long, value_name = "SIZE", value_parser = tile)]
    tile: Option<Size>,
    /// The image that each row of an array or a CSV file holds, such as 28x28 or 32x32x3
    #[arg(long, value_name = "HxWxC", value_parser = shape)]
    shape: Option<Shape>,
    /// Where an array's channels are [default: by its shape]
    #[arg(long)]
    channels: Option<ChannelOrder>,
    /// The array values that become the bytes 0 and 255 [default: found when training]
    #[arg(long, value_name = "LOW,HIGH", value_parser = range, allow_hyphen_values = true)]
    pub range: Option<ValueRange>,
    /// Count damaged pictures and leave them out
    #[arg(long)]
    skip_damaged: bool,
}

/// How to resize images where no model says it.
#[derive(clap::Args)]
pub struct Resizing {
    /// Bring the images to this size, such as 32, 24x32 or 32x32x1
    #[arg(long, value_parser = size)]
    size: Option<Target>,
    /// Keep each image's aspect ratio when resizing, and fill the rest with zeros
    #[arg(long)]
    pad: bool,
}

impl Resizing {
    /// What the options say, and `default` where they say nothing.
    pub fn or(&self, default: Sizing) -> Sizing {
        Sizing { target: self.size.unwrap_or(default.target), pad: self.pad || default.pad }
    }
}

impl Reading {
    pub fn labels(&self) -> Option<&Path> {
        self.labels.as_deref()
    }

    pub fn options(&self, default_split: Split, sizing: Sizing) -> data::Options {
        let &Self { split, coarse, limit, tile, shape, channels, skip_damaged, .. } = self;
        let labels = self.labels.clone();
        data::Options {
            split,
            default_split,
            labels,
            label_column: self.label_column.clone(),
            coarse,
            classes: self.classes.clone(),
            limit,
            tile,
            sizing,
            channels,
            shape,
            skip_damaged,
            ..Default::default()
        }
    }

    /// For anomalies, a signal that is far too strong or too weak is one, and not a mistake of scale.
    pub fn clip_anomalies(&mut self, model: &AnyModel) {
        let range = model.input().range;
        if model.map_shape().is_some() && !range.is_usual() {
            self.range.get_or_insert(range);
        }
    }

    /// Reads all training images of other data, in the same layout and without their labels.
    pub fn unlabelled(&self, data: &Path, input: Input) -> Result<Images> {
        let options = self.options(Split::Train, input.into());
        let options = data::Options {
            split: None,
            labels: None,
            classes: Vec::new(),
            limit: None,
            ..options
        };
        data::load(data, &options)?.into_images(input, self.range)
    }

    /// Reads images as a model takes them.
    pub fn images(&self, data: &Path, default_split: Split, input: Input) -> Result<Images> {
        data::load(data, &self.options(default_split, input.into()))?.into_images(input, self.range)
    }
}

impl Data {
    pub fn load(&self, default_split: Split, sizing: Sizing) -> Result<Dataset> {
        data::load(&self.data, &self.reading.options(default_split, sizing))
    }

    pub fn images(&self, default_split: Split, input: Input) -> Result<Images> {
        self.reading.images(&self.data, default_split, input)
    }

    /// Shows `visit` the test images a part at a time, with a bar for this task. `ask` may ask for more.
    pub fn each_input(
        &self,
        model: &AnyModel,
        task: &str,
        ask: fn(&mut data::Options),
        mut visit: impl FnMut(Part, &Bar) -> Result<()>,
    ) -> Result<Option<Labels>> {
        let input = model.input();
        let (mut options, mut bar) = (self.reading.options(Split::Test, input.into()), None);
        ask(&mut options);
        // Small parts are still in a cache when the model comes to them. A float model's threads each take many images.
        let bytes =
            if let AnyModel::Float(_) = model { data::PART_BYTES } else { data::PART_BYTES / 4 };
        data::each_input(&self.data, &options, (input, self.reading.range), bytes, |part| {
            let bar = bar.get_or_insert_with(|| Bar::new(task, part.expected));
            visit(part, bar)
        })
    }

    pub fn labelled_images(&self, default_split: Split, input: Input) -> Result<(Images, Labels)> {
        let options = self.reading.options(default_split, input.into());
        let dataset = data::load(&self.data, &data::Options { labelled: true, ..options })?;
        dataset.into_labelled_images(input, self.reading.range)
    }

    /// Up to `count` images of each class, or all.
    pub fn drawn_images(
        &self,
        default_split: Split,
        input: Input,
        count: Option<usize>,
        seed: u64,
    ) -> Result<(Images, Labels)> {
        let (images, labels) = self.labelled_images(default_split, input)?;
        let Some(count) = count else { return Ok((images, labels)) };
        if labels.counts().iter().any(|&found| (1..count).contains(&found)) {
            progress::note(format!("some classes have fewer than {count} images"));
        }
        let drawn = labels.draw(count, seed);
        Ok((images.select(&drawn), labels.select(&drawn)))
    }

    /// Images that will all be taken as normal.
    pub fn normal_images(&self, default_split: Split, input: Input) -> Result<Images> {
        let dataset = self.load(default_split, input.into())?;
        let folders = BTreeSet::from_iter(dataset.files.iter().map(|file| file.parent())).len();
        if self.reading.classes.is_empty()
            && (folders > 1 || self.reading.labels.is_some() || !self.data.exists())
        {
            progress::note("images of every class are taken as normal; --classes keeps only some");
        }
        dataset.into_images(input, self.reading.range)
    }

    /// Fails if `output` cannot be written, or is the data, its labels or one of `others`.
    pub fn check_output(&self, output: &Path, others: &[&Path]) -> Result<()> {
        let inputs = [self.data.as_path()].into_iter().chain(self.reading.labels.as_deref());
        files::check_output(output, inputs.chain(others.iter().copied()))
    }
}

pub fn at_least_one(text: &str) -> Result<usize, String> {
    text.parse().ok().filter(|&count| count > 0).ok_or("expected a whole number, at least 1".into())
}

/// `0.01` or `1%`.
pub fn share(text: &str) -> Result<f64, String> {
    let (number, whole) =
        text.trim().strip_suffix('%').map_or((text, 1.0), |number| (number, 100.0));
    let share = number.trim().parse::<f64>().map(|number| number / whole);
    share
        .ok()
        .filter(|&share| 0.0 < share && share < 1.0)
        .ok_or("expected a share between 0 and 1, such as 0.01 or 1%".into())
}

fn sides(text: &str) -> Option<Vec<u32>> {
    text.split(['x', 'X', '×', ','])
        .map(|side| side.trim().parse().ok().filter(|&side| side > 0))
        .collect()
}

fn size(text: &str) -> Result<Target, String> {
    match sides(text).as_deref() {
        Some(&[side]) => Ok(Target::Size(side, side)),
        Some(&[height, width]) => Ok(Target::Size(height, width)),
        Some(&[height, width, channels]) => Ok(Target::Shape(Shape::new(height, width, channels))),
        _ => Err("expected a size such as 32, 24x32 (height x width) or 32x32x1 (grey)".into()),
    }
}

fn tile(text: &str) -> Result<Size, String> {
    match sides(text).as_deref() {
        Some(&[side]) => Ok(Size::Square(side)),
        Some(&[height, width]) => Ok(Size::Both(height, width)),
        _ => Err("expected a size such as 128 or 24x32 (height x width)".into()),
    }
}

fn shape(text: &str) -> Result<Shape, String> {
    let shape = match sides(text).as_deref() {
        Some(&[height, width]) => Some(Shape::new(height, width, 1)),
        Some(&[height, width, channels]) => Some(Shape::new(height, width, channels)),
        _ => None,
    };
    shape.filter(|shape| shape.is_valid()).ok_or("expected a shape such as 28x28 or 32x32x3".into())
}

fn range(text: &str) -> Result<ValueRange, String> {
    let ends = text
        .split_once(',')
        .and_then(|(low, high)| Some((low.trim().parse().ok()?, high.trim().parse().ok()?)));
    let range = ends.map(|(low, high)| ValueRange { low, high });
    range
        .filter(|range| range.low < range.high && (range.high - range.low).is_finite())
        .ok_or("expected two rising numbers, such as -1,1".into())
}

pub fn board() -> impl clap::builder::TypedValueParser<Value = &'static Board> {
    use clap::builder::{PossibleValuesParser, TypedValueParser};
    let names = BOARDS.iter().map(|board| board.name).chain(["microbit"]);
    PossibleValuesParser::new(names).map(|name| Board::find(&name).expect("a listed name"))
}
