//! A plain reading of `docs/format.md`, in 64-bit integers. It shares no code with the kernel.

struct Cursor<'a>(&'a [u8]);

impl<'a> Cursor<'a> {
    fn bytes(&mut self, count: usize) -> &'a [u8] {
        self.0.split_off(..count).unwrap()
    }

    fn words<const N: usize>(&mut self) -> [usize; N] {
        [0; N].map(|_| u32::from_le_bytes(self.bytes(4).try_into().unwrap()) as usize)
    }

    fn rescales(&mut self, count: usize) -> Vec<[i64; 2]> {
        (0..count).map(|_| self.words().map(|word| i64::from(word as i32))).collect()
    }

    fn weights(&mut self, rows: usize, depth: usize) -> Vec<Vec<i64>> {
        let mut weights = Vec::new();
        for _ in 0..rows.div_ceil(2) {
            let halves = self.bytes(2 * depth.next_multiple_of(2)).chunks(2).take(depth);
            let (a, b) = halves
                .map(|half| {
                    (i64::from(i16::from_le_bytes([half[0], half[1]])), i64::from(half[0] as i8))
                })
                .map(|(mixed, b)| ((mixed - b) / 256, b))
                .unzip();
            weights.extend([a, b]);
        }
        weights.truncate(rows);
        weights
    }
}

struct Map {
    shape: [usize; 3],
    bytes: Vec<u8>,
}

impl Map {
    fn at(&self, y: usize, x: usize, channel: usize) -> i64 {
        self.bytes[(y * self.shape[1] + x) * self.shape[2] + channel].into()
    }

    fn values(&self) -> Vec<i64> {
        self.bytes.iter().map(|&byte| byte.into()).collect()
    }
}

fn wrap(value: i64) -> i64 {
    (value as i32).into()
}

fn dot(weights: &[i64], inputs: &[i64]) -> i64 {
    weights.iter().zip(inputs).map(|(weight, input)| weight * input).sum()
}

fn rescale(sum: i64, [bias, multiplier]: [i64; 2]) -> i64 {
    wrap((wrap(sum + bias) * multiplier).div_euclid(1 << 28))
}

fn activate(level: i64, table: &[u8]) -> u8 {
    if table.is_empty() { level.clamp(0, 255) as u8 } else { table[level.clamp(0, 1023) as usize] }
}

fn normalize(patch: &[i64], floor: i64, brightness: i64) -> Vec<i64> {
    let (n, sum) = (patch.len() as i64, patch.iter().sum::<i64>());
    let energy = (dot(patch, patch) - sum * sum / n + floor).min(u32::MAX.into());
    let k = (0..16).find(|k| energy << (2 * k) >= 1 << 30).unwrap();
    let inverse = (1 << 29) / (energy << (2 * k)).isqrt();
    let unit = 1 << (26 - k);
    let level = ((256 * sum / n - 32768) * brightness + 32768).div_euclid(65536);
    patch
        .iter()
        .map(|x| ((256 * x - 256 * sum / n) * inverse + unit / 2).div_euclid(unit) + level)
        .collect()
}

fn dense(body: &mut Cursor, input: &Map) -> Map {
    let [units, table_bytes] = body.words();
    let (rescales, table) = (body.rescales(units), body.bytes(table_bytes));
    let (weights, inputs) = (body.weights(units, input.bytes.len()), input.values());
    let unit = |(row, &scale): (&Vec<i64>, _)| activate(rescale(dot(row, &inputs), scale), table);
    Map { shape: [1, 1, units], bytes: weights.iter().zip(&rescales).map(unit).collect() }
}

fn conv(body: &mut Cursor, input: &Map) -> Map {
    let [
        filters,
        signs,
        height,
        width,
        stride,
        pool_height,
        pool_width,
        floor,
        brightness,
        table_bytes,
    ] = body.words();
    let (rescales, table) = (body.rescales(filters * signs), body.bytes(table_bytes));
    let weights = body.weights(filters, height * width * input.shape[2]);
    let patch = |top: usize, left: usize| {
        let places = ndarray::indices((height, width, input.shape[2])).into_iter();
        let patch: Vec<i64> =
            places.map(|(y, x, c)| input.at(top * stride + y, left * stride + x, c)).collect();
        if floor > 0 { normalize(&patch, floor as i64, brightness as i64) } else { patch }
    };

    let rows = ((input.shape[0] - height) / stride + 1) / pool_height;
    let columns = ((input.shape[1] - width) / stride + 1) / pool_width;
    let mut bytes = Vec::new();
    for (row, column) in ndarray::indices((rows, columns)) {
        let block = ndarray::indices((pool_height, pool_width)).into_iter();
        let patches: Vec<_> =
            block.map(|(y, x)| patch(row * pool_height + y, column * pool_width + x)).collect();
        for (channel, &scale) in rescales.iter().enumerate() {
            let sign = if channel % signs == 0 { 1 } else { -1 };
            let peak = patches
                .iter()
                .map(|patch| wrap(sign * dot(&weights[channel / signs], patch)))
                .max();
            bytes.push(activate(rescale(peak.unwrap(), scale), table));
        }
    }
    Map { shape: [rows, columns, filters * signs], bytes }
}

fn average(body: &mut Cursor, input: &Map) -> Map {
    let [height, width, stride] = body.words();
    let [rows, columns] =
        [input.shape[0] - height, input.shape[1] - width].map(|room| room.div_ceil(stride) + 1);
    let shape = [rows, columns, input.shape[2]];
    let mean = |(row, column, channel)| {
        let places = ndarray::indices((height, width))
            .into_iter()
            .map(|(y, x)| (row * stride + y, column * stride + x));
        let inside = places.filter(|&(y, x)| y < input.shape[0] && x < input.shape[1]);
        let values: Vec<i64> = inside.map(|(y, x)| input.at(y, x, channel)).collect();
        ((values.iter().sum::<i64>() * ((1 << 24) / values.len() as i64) + (1 << 23)) >> 24) as u8
    };
    Map { shape, bytes: ndarray::indices(shape).into_iter().map(mean).collect() }
}

fn linear(body: &mut Cursor, input: &Map) -> Map {
    let [classes, _logit_step] = body.words();
    let (rescales, inputs) = (body.rescales(classes), input.values());
    let weights = body.weights(classes, inputs.len());
    let score =
        |(row, &scale): (&Vec<i64>, _)| (rescale(dot(row, &inputs), scale) as i32).to_le_bytes();
    Map { shape: [1, 1, classes], bytes: weights.iter().zip(&rescales).flat_map(score).collect() }
}

/// Every layer's output for one image.
pub fn run(file: &[u8], pixels: &[u8]) -> Vec<Vec<u8>> {
    let mut rest = Cursor(file);
    assert_eq!(rest.bytes(4), b"RTNL");
    let [
        checksum,
        version,
        length,
        _scratch,
        height,
        width,
        channels,
        _low,
        _high,
        names,
        pattern,
        _test,
    ] = rest.words();
    assert_eq!([checksum, version, length], [crc32fast::hash(&file[8..]) as usize, 1, file.len()]);
    rest.bytes(names.next_multiple_of(4) + pattern.next_multiple_of(4));

    let mut map = Map { shape: [height, width, channels], bytes: pixels.to_vec() };
    let mut outputs = Vec::new();
    while !rest.0.is_empty() {
        let [kind, body_bytes, _, _, _] = rest.words();
        let mut body = Cursor(rest.bytes(body_bytes));
        map = [dense, conv, average, linear][kind - 1](&mut body, &map);
        assert!(body.0.is_empty());
        outputs.push(map.bytes.clone());
    }
    outputs
}
