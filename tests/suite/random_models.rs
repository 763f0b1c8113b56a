//! Integer models of random shapes with random or extreme weights, and hard images for them.

use ndarray::Array2;
use rand::RngExt;
use rand::seq::IndexedRandom;
use retinula::Shape;
use retinula::data::Images;
use retinula::export::{assemble, repacked};
use retinula::quantize::{Record, pack};
use retinula::rtn::Rtn;
use retinula_kernel::format::{Packing, Quad};
use zerocopy::IntoBytes;

use crate::support::{Stream, input, noise, stream};

/// Builds a model a layer at a time.
pub struct Builder {
    stream: Stream,
    input: Shape,
    shape: Shape,
    records: Vec<Record>,
    classes: Vec<String>,
    collected: u32,
    /// Whether rows are all 127, all -127, or a mix of the two.
    pub extreme: bool,
    /// Whether the weights have only 4 bits.
    pub coarse: bool,
    /// Whether weights are -1, 0 or 1 and sums are halved, so that every odd one is a tie.
    ties: bool,
}

impl Builder {
    pub fn new(input: Shape, seed: u64) -> Self {
        Self {
            stream: stream(seed),
            input,
            shape: input,
            records: vec![],
            classes: vec![],
            collected: 0,
            extreme: seed % 4 == 3,
            coarse: seed % 5 == 2,
            ties: false,
        }
    }

    pub fn dense(mut self, units: u32) -> Self {
        let table = self.table();
        let depth = self.shape.values();
        self.push(1, &[units, table.len() as u32], [units, 1], &table, depth);
        Self { shape: Shape::new(1, 1, units), ..self }
    }

    pub fn conv(
        mut self,
        filters: u32,
        signs: u32,
        [height, width, stride]: [u32; 3],
        pool: [u32; 2],
        floor: u32,
    ) -> Self {
        let brightest = ((1 << 24) / (height * width * self.shape.channels)).isqrt();
        let brightness =
            if self.extreme { brightest } else { self.stream.random_range(0..=brightest) };
        let table = self.table();
        let words = [
            filters,
            signs,
            height,
            width,
            stride,
            pool[0],
            pool[1],
            floor,
            brightness,
            table.len() as u32,
        ];
        self.push(
            2,
            &words,
            [filters, signs],
            &table,
            (height * width * self.shape.channels) as usize,
        );
        let rows = ((self.shape.height - height) / stride + 1) / pool[0];
        let columns = ((self.shape.width - width) / stride + 1) / pool[1];
        Self { shape: Shape::new(rows, columns, filters * signs), ..self }
    }

    /// With up to four windows. `visible` is 0 for no visible half, 1 for binary and 2 for Gaussian units.
    pub fn rbm(mut self, visible: u32) -> Self {
        let (shape, table) = (self.shape, self.table());
        let (mut groups, mut rescales, mut weights) = (Vec::new(), Vec::new(), Vec::new());
        for _ in 0..self.up_to(4) {
            let [height, width, units] =
                [shape.height, shape.width, 7].map(|most| self.up_to(most));
            let [top, left] =
                [shape.height - height, shape.width - width].map(|room| self.up_to(room + 1) - 1);
            let depth = (height * width * shape.channels) as usize;
            groups.push([top, left, height, width, units]);
            weights.extend(self.weights(units, depth));
            rescales.extend(self.rescales(units, depth));
        }
        let (words, units) = ([groups.len() as u32, table.len() as u32, visible], rescales.len());
        let mut body =
            [words.as_bytes(), groups.as_bytes(), rescales.as_bytes(), &table, weights.as_bytes()]
                .concat();
        if visible > 0 {
            let most = if self.extreme { u32::MAX } else { 500 };
            let mut words =
                |count: usize, most: u32| Vec::from_iter((0..count).map(|_| self.up_to(most)));
            let (gains, rests, table) =
                (words(units, most), words(256, u32::MAX), words(256, u32::MAX));
            let precisions = words(shape.values() * (visible as usize - 1), most.max(100_000));
            let rescales = self.rescales(shape.values() as u32, units);
            body.extend(
                [
                    gains.as_bytes(),
                    rests.as_bytes(),
                    rescales.as_bytes(),
                    table.as_bytes(),
                    precisions.as_bytes(),
                ]
                .concat(),
            );
        }
        self.records.push(Record::new(9, body));
        Self { shape: Shape::new(1, 1, units as u32), ..self }
    }

    pub fn average(mut self, window @ [height, width, stride]: [u32; 3]) -> Self {
        self.records.push(Record::new(3, window.as_bytes().to_vec()));
        let [rows, columns] = [self.shape.height - height, self.shape.width - width]
            .map(|room| room.div_ceil(stride) + 1);
        Self { shape: Shape::new(rows, columns, self.shape.channels), ..self }
    }

    pub fn normalize(mut self, [height, width]: [u32; 2], floor: u32) -> Self {
        let gain = if self.extreme { 1 << 19 } else { self.stream.random_range(1000..20_000) };
        self.records.push(Record::new(5, [height, width, 1, floor, gain].as_bytes().to_vec()));
        self
    }

    pub fn factor(
        mut self,
        filters: u32,
        signs: u32,
        [height, width]: [u32; 2],
        pool: [u32; 2],
        passes: u32,
    ) -> Self {
        let (table, depth) = (self.table(), height * width * self.shape.channels);
        let (analysis, synthesis) =
            (self.weights(filters, depth as usize), self.weights(depth, filters as usize));
        // Weights reach a third of their limit, or all of it, and reconstructions some dozens of levels.
        let limit = f64::from(*[255, 256, 2720, 10_881, 32_640].choose(&mut self.stream).unwrap());
        let unit = f64::from(1 << 28);
        let step = (limit / 20_000.0 / f64::from(depth).sqrt() * unit) as i32;
        let back = (unit / limit / f64::from(filters * height * width).sqrt()) as u32;
        let threshold = self.stream.random_range(0..limit as u32 / 8);
        let words = [
            filters,
            signs,
            height,
            width,
            1,
            pool[0],
            pool[1],
            passes,
            threshold,
            limit as u32,
            0,
            back,
            table.len() as u32,
        ];
        let zeros: Vec<u8> =
            (0..self.shape.channels.next_multiple_of(4)).map(|_| self.stream.random()).collect();
        let mut rescales = |count: u32, scale: i32| {
            Vec::from_iter((0..count).map(|_| {
                [self.stream.random_range(-999..999), self.stream.random_range(scale / 2..scale)]
            }))
        };
        let scales = [
            rescales(filters.next_multiple_of(2), step),
            rescales(filters * signs, (unit / limit) as i32),
        ]
        .concat();
        let body = [
            words.as_bytes(),
            &zeros,
            scales.as_bytes(),
            &table,
            analysis.as_bytes(),
            synthesis.as_bytes(),
        ]
        .concat();
        self.records.push(Record::new(6, body));
        let (rows, columns) = (self.shape.height - height + 1, self.shape.width - width + 1);
        Self { shape: Shape::new(rows / pool[0], columns / pool[1], filters * signs), ..self }
    }

    pub fn signed(mut self) -> Self {
        self.records.push(Record::new(7, vec![]));
        Self { shape: Shape { channels: self.shape.channels / 2, ..self.shape }, ..self }
    }

    pub fn collect(mut self, grids: &[[u32; 2]], is_last: bool) -> Self {
        self.collected +=
            grids.iter().map(|[rows, columns]| rows * columns * self.shape.channels).sum::<u32>();
        let words = [
            self.stream.random_range(0..=1),
            self.collected * u32::from(is_last),
            grids.len() as u32,
        ];
        self.records.push(Record::new(8, [words.as_bytes(), grids.as_bytes()].concat()));
        Self { shape: if is_last { Shape::new(1, 1, self.collected) } else { self.shape }, ..self }
    }

    pub fn linear(mut self, classes: u32) -> Self {
        self.push(4, &[classes, 0.01f32.to_bits()], [classes, 1], &[], self.shape.values());
        Self { classes: (0..classes).map(|class| format!("class {class}")).collect(), ..self }
    }

    /// A linear head with these classes.
    pub fn named(self, names: &[&str]) -> Self {
        Self {
            classes: names.iter().map(|&name| name.into()).collect(),
            ..self.linear(names.len() as u32)
        }
    }

    pub fn anomaly(mut self, prototypes: u32) -> Self {
        self.coarse = false;
        let most = if self.extreme { i32::MAX as u32 } else { 200_000 };
        let mut words = vec![prototypes, self.up_to(most), self.up_to(most).wrapping_neg()];
        words.extend(
            (0..=self.shape.pixels())
                .map(|_| self.up_to(most.min(200_000) >> (prototypes % 4 * 5))),
        );
        let depth = self.shape.values();
        words.extend((0..prototypes).map(|_| self.up_to(20_000 * depth.isqrt() as u32)));
        let body = [words.as_bytes(), self.weights(prototypes, depth).as_bytes()].concat();
        self.records.push(Record::new(10, body));
        Self { classes: vec!["normal".into(), "anomaly".into()], ..self }
    }

    /// One of the heads, or none.
    fn any_head(mut self) -> Rtn {
        let count = self.up_to(11);
        match self.up_to(5) {
            1 | 2 => self.linear(count).build(),
            3 => self.anomaly(count).build(),
            _ => self.build(),
        }
    }

    pub fn try_build(self) -> retinula::Result<Rtn> {
        assemble(
            input(self.input),
            &self.classes,
            self.records.into_iter().map(|record| ("test", record)),
        )
    }

    pub fn build(self) -> Rtn {
        self.try_build().unwrap()
    }

    fn table(&mut self) -> Vec<u8> {
        (0..if self.stream.random() { 1024 } else { 0 }).map(|_| self.stream.random()).collect()
    }

    fn weights(&mut self, rows: u32, depth: usize) -> Vec<Quad> {
        let (stream, extreme, ties) = (&mut self.stream, self.extreme, self.ties);
        let mut weight = |row: u32| match (extreme, row % 5) {
            _ if ties => stream.random_range(-1..=1),
            (false, _) => stream.random_range(-127..=127),
            (true, 0 | 1) => 127,
            (true, 2 | 3) => -127,
            (true, _) => *[-127, 127].choose(stream).unwrap(),
        };
        let quads =
            pack(&Vec::from_iter((0..rows).map(|row| (0..depth).map(|_| weight(row)).collect())));
        // Padding stays zero, and a weight of -128 may come about.
        let mask = if self.coarse { 0xF0F0u16 as i16 } else { -1 };
        quads.into_iter().map(|Quad(halves)| Quad(halves.map(|half| half & mask))).collect()
    }

    fn push(
        &mut self,
        kind: u16,
        words: &[u32],
        [rows, signs]: [u32; 2],
        table: &[u8],
        depth: usize,
    ) {
        let (weights, rescales) = (self.weights(rows, depth), self.rescales(rows * signs, depth));
        let body = [words.as_bytes(), rescales.as_bytes(), table, weights.as_bytes()].concat();
        self.records.push(Record::new(kind, body));
    }

    fn rescales(&mut self, count: u32, depth: usize) -> Vec<[i32; 2]> {
        if self.ties {
            return vec![[1, 1 << 27]; count as usize];
        }
        let (stream, extreme) = (&mut self.stream, self.extreme);
        // Typical sums land on a few hundred levels, so that clamping hides little.
        let typical =
            if extreme { 32_000.0 * depth as f64 } else { 20_000.0 * (depth as f64).sqrt() };
        let rescale = |_| {
            [
                stream.random_range(0.0..typical.min(1e8)),
                stream.random_range(50.0..200.0) / typical * f64::from(1 << 28),
            ]
        };
        (0..count).map(rescale).map(|pair| pair.map(|value| value as i32)).collect()
    }

    fn up_to(&mut self, most: u32) -> u32 {
        self.stream.random_range(1..=most)
    }
}

/// A stack of up to five layers.
pub fn random_model(seed: u64) -> Rtn {
    let mut stream = stream(!seed);
    let channels = *[1, 1, 2, 3, 13].choose(&mut stream).unwrap();
    let mut model = Builder::new(
        Shape::new(stream.random_range(1..=14), stream.random_range(1..=16), channels),
        seed,
    );
    for _ in 0..stream.random_range(0..=2) {
        let Shape { height, width, .. } = model.shape;
        let window = [model.up_to(height.min(7)), model.up_to(width.min(7)), model.up_to(2)];
        let pool = [(height - window[0]) / window[2] + 1, (width - window[1]) / window[2] + 1]
            .map(|positions| model.up_to(positions.min(3)));
        let floor = *[0, 0, 1, 300, u32::MAX].choose(&mut stream).unwrap();
        model =
            model.conv(stream.random_range(1..=9), stream.random_range(1..=2), window, pool, floor);
        if stream.random() {
            let (height, width) = (model.up_to(model.shape.height), model.up_to(model.shape.width));
            model = model.average([height, width, stream.random_range(1..=height.min(width))]);
        }
    }
    if model.records.is_empty() || stream.random() {
        model = model.dense(stream.random_range(1..=35));
    }
    model.any_head()
}

/// Up to three layers of factor coding, with all that can come before, between and after them.
pub fn random_factor_model(seed: u64) -> Rtn {
    let mut stream = stream(!seed);
    let channels = *[1, 1, 2, 3].choose(&mut stream).unwrap();
    let mut model = Builder::new(
        Shape::new(stream.random_range(1..=11), stream.random_range(1..=13), channels),
        seed,
    );
    let (layers, collects) = (stream.random_range(1..=3), stream.random::<bool>());
    for layer in 1..=layers {
        let Shape { height, width, .. } = model.shape;
        if stream.random() {
            let window = [model.up_to(height), model.up_to(width)];
            model = model.normalize(window, *[1, 300, 90_000].choose(&mut stream).unwrap());
        }
        let size = [model.up_to(height.min(5)), model.up_to(width.min(5))];
        let pool =
            [model.up_to((height - size[0] + 1).min(2)), model.up_to((width - size[1] + 1).min(3))];
        let [filters, signs, passes] = [9, 2, 4].map(|most| model.up_to(most));
        model = model.factor(filters, signs, size, pool, passes);
        if signs == 2 && stream.random() {
            model = model.signed();
        }
        if stream.random_bool(0.3) {
            let size = model.up_to(model.shape.width);
            model = model.average([1, size, 1]);
        }
        if collects && (layer == layers || stream.random()) {
            let grids =
                Vec::from_iter((0..model.up_to(3)).map(|_| [model.up_to(3), model.up_to(4)]));
            model = model.collect(&grids, layer == layers);
        }
    }
    model.any_head()
}

/// One or two RBMs with windows, with or without their visible halves.
pub fn random_rbm_model(seed: u64) -> Rtn {
    let mut stream = stream(!seed);
    let [height, width, channels] = [9, 14, 3].map(|most| stream.random_range(1..=most));
    let mut model = Builder::new(Shape::new(height, width, channels), seed).rbm(seed as u32 % 3);
    if stream.random() {
        model = model.rbm(stream.random_range(0..3));
    }
    model.any_head()
}

/// The model in each packing that changes it.
pub fn packings(rtn: Rtn) -> impl Iterator<Item = Rtn> {
    let others =
        [Packing::Nibbles, Packing::Bytes].map(|packing| repacked(&rtn, |_| packing).unwrap());
    let others = Vec::from_iter(others.into_iter().filter(|other| other.bytes() != rtn.bytes()));
    others.into_iter().chain([rtn])
}

/// Black, white, a checkerboard, a ramp, one white pixel, noise, and noise that is mostly black.
pub fn hard_images(shape: Shape) -> Images {
    let noise = noise(3, shape, 0).bytes;
    let pixel = |(image, index): (usize, usize)| match image {
        0 => 0,
        1 => 255,
        2 => {
            255 * ((index / shape.row_values()
                + index / shape.channels as usize % shape.width as usize)
                % 2) as u8
        }
        3 => index as u8,
        4 => 255 * u8::from(index == shape.values() / 2),
        7 => noise[[2, index]] * u8::from(noise[[0, index]] < 40),
        _ => noise[[image - 5, index]],
    };
    Images { shape, bytes: Array2::from_shape_fn((8, shape.values()), pixel) }
}

/// One layer for each length around the tiles' unrolling and their 256-input parts, and rounding ties.
pub fn edge_models() -> impl Iterator<Item = Rtn> {
    let depths = [1, 2, 3, 7, 8, 9, 14, 16, 18, 63, 64, 65, 255, 256, 257, 514];
    let factors = [1, 2, 25, 255, 256, 257].map(|filters| {
        Builder::new(Shape::new(1, 5, 1), 4 * u64::from(filters) + 3)
            .factor(filters, 1, [1, 2], [1, 2], 2)
            .build()
    });
    let deep = Builder::new(Shape::new(1, 261, 1), 3).factor(5, 2, [1, 259], [1, 1], 2).build();
    let convolutions = depths.into_iter().map(|depth| {
        let model = Builder::new(Shape::new(1, depth + 4, 1), if depth > 200 { 3 } else { 0 });
        let floor = u32::from(depth % 3 == 1);
        let filters = depth.div_ceil(5);
        model.conv(filters, 1, [1, depth, 1], [1, 1], floor).dense(5).build()
    });
    let detector =
        Builder::new(Shape::new(4, 9, 1), 0).conv(50, 1, [2, 2, 1], [1, 1], 0).anomaly(7).build();
    let dense = [1, 2, 5, 16, 17, 47, 64, 80, 97, 130, 256, 258, 300, 515].map(|depth| {
        let model = Builder::new(Shape::new(1, depth, 1), depth.into());
        model.dense(15 + depth % 13).dense(17).build()
    });
    let strips = [(9, 1, 1), (16, 1, 2), (26, 2, 1)].map(|(filters, signs, stride)| {
        let model = Builder::new(Shape::new(13, 14, 5), filters.into());
        model.conv(filters, signs, [3, 4, stride], [3, 2], 0).average([2, 2, 1]).build()
    });
    let sums = [257, 258].map(|width| {
        let model = Builder::new(Shape::new(2, width, 5), 0).collect(&[[1, 1]], false);
        let model = model.collect(&[[2, 1]], false).collect(&[[1, 1]], false);
        model
            .conv(7, 1, [1, 1, 1], [1, 1], 0)
            .average([2, width, 1])
            .collect(&[[1, 1]], true)
            .build()
    });
    let coarse = Builder::new(Shape::new(1, 303, 1), 2).conv(7, 2, [1, 301, 1], [1, 3], 9).build();
    let ties = (0..3).map(|seed| {
        let model =
            Builder { ties: true, coarse: false, ..Builder::new(Shape::new(4, 6, 1), seed) };
        let model = model.conv(5, 2, [2, 2, 1], [1, 1], 0).average([1, 2, 1]);
        model.collect(&[[3, 2]], true).dense(9).linear(9).build()
    });
    convolutions
        .chain(ties)
        .chain(factors)
        .chain(dense)
        .chain(strips)
        .chain(sums)
        .chain([deep, detector, coarse])
}
