//! A plain reading of `docs/format.md`, in 64-bit integers. It shares no code with the kernel.

/// Bytes, and the packing of any weights in them.
struct Cursor<'a>(&'a [u8], usize);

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
        let (pairs, columns) = (rows.div_ceil(2), depth.next_multiple_of(2));
        if self.1 == 2 {
            let (blocks, mut weights) = (depth.div_ceil(16), Vec::new());
            while weights.len() < rows {
                let group = if 2 * pairs - weights.len() >= 8 { 8 } else { 2 };
                let bytes = self.bytes(16 * blocks * group);
                let weight = |row, input| {
                    i64::from(bytes[(input / 16 * group + row) * 16 + input % 16]) - 128
                };
                weights.extend(
                    (0..group)
                        .map(|row| Vec::from_iter((0..depth).map(|input| weight(row, input)))),
                );
            }
            return weights[..rows].to_vec();
        }
        let bytes = match self.1 {
            0 => self.bytes(2 * pairs * columns).to_vec(),
            _ => {
                let words = self.bytes((pairs * columns).next_multiple_of(4)).chunks(4);
                let halves = |word: &[u8], shift| {
                    Vec::from_iter(word.iter().map(|byte| byte << shift & 0xF0u8))
                };
                words.flat_map(|word| [halves(word, 0), halves(word, 4)].concat()).collect()
            }
        };
        let mut weights = Vec::new();
        for pair in bytes.chunks(2 * columns).take(pairs) {
            let (a, b) = pair
                .chunks(2)
                .take(depth)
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

fn normalize_patch(patch: &[i64], floor: i64, brightness: i64) -> Vec<i64> {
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

/// With a visible half, the map's bytes are followed by the free energy's and the error's.
fn rbm(body: &mut Cursor, input: &Map) -> Map {
    let [groups, table_bytes, visible] = body.words();
    let groups = Vec::from_iter((0..groups).map(|_| body.words::<5>()));
    let (units, inputs) = (groups.iter().map(|group| group[4]).sum(), input.values());
    let (rescales, table) = (body.rescales(units), body.bytes(table_bytes));
    let mut weights = Vec::new();
    for [top, left, height, width, units] in groups {
        for row in body.weights(units, height * width * input.shape[2]) {
            let mut row = row.into_iter();
            let is_inside =
                |y, x| (top..top + height).contains(&y) && (left..left + width).contains(&x);
            let places = ndarray::indices(input.shape).into_iter();
            weights.push(Vec::from_iter(
                places.map(|(y, x, _)| if is_inside(y, x) { row.next().unwrap() } else { 0 }),
            ));
        }
    }
    let levels = Vec::from_iter(
        weights.iter().zip(rescales).map(|(row, scale)| rescale(dot(row, &inputs), scale)),
    );
    let mut bytes = Vec::from_iter(levels.iter().map(|&level| activate(level, table)));
    if visible > 0 {
        let gains = Vec::from_iter((0..units).map(|_| body.words::<1>()[0] as i64));
        let rests = Vec::from_iter(
            body.bytes(1024).chunks(2).map(|half| i64::from(half[0]) + 256 * i64::from(half[1])),
        );
        let (rescales, table) = (body.rescales(inputs.len()), body.bytes(1024));
        let z = |level: i64| (level - 512).clamp(-1 << 20, 1 << 20);
        let softplus =
            |z: i64| 1024 * z.max(0) + rests.get(z.unsigned_abs() as usize).unwrap_or(&0);
        let resting = inputs.iter().zip(&rescales).map(|(x, &scale)| (x, rescale(0, scale)));
        let own = if visible == 1 {
            (-257 * resting.map(|(x, level)| x * z(level)).sum::<i64>()).div_euclid(64)
        } else {
            resting
                .map(|(x, level)| {
                    (4 * x - level).clamp(-8192, 8192).pow(2) * body.words::<1>()[0] as i64 / 65536
                })
                .sum()
        };
        let energy =
            (own - levels.iter().map(|&level| softplus(z(level))).sum::<i64>()).div_euclid(256);
        let states = Vec::from_iter(
            bytes
                .iter()
                .zip(gains)
                .map(|(&byte, gain)| (i64::from(byte) * gain + 128) % (1 << 32) / 256),
        );
        let squares = inputs.iter().zip(rescales).enumerate().map(|(i, (x, scale))| {
            let column = Vec::from_iter(weights.iter().map(|row| row[i]));
            (i64::from(activate(rescale(dot(&column, &states), scale), table)) - x).pow(2)
        });
        let error = 256 * squares.sum::<i64>() / inputs.len() as i64;
        bytes.extend((energy.clamp(i32::MIN.into(), i32::MAX.into()) as i32).to_le_bytes());
        bytes.extend((error as u32).to_le_bytes());
    }
    Map { shape: [1, 1, units], bytes }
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
        if floor > 0 { normalize_patch(&patch, floor as i64, brightness as i64) } else { patch }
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

fn normalize(body: &mut Cursor, input: &Map) -> Map {
    let [height, width, _stride, floor, gain] = body.words();
    let value = |(y, x, channel): (usize, usize, usize)| {
        let top = y.saturating_sub(height / 2).min(input.shape[0] - height);
        let left = x.saturating_sub(width / 2).min(input.shape[1] - width);
        let places = ndarray::indices((height, width, input.shape[2])).into_iter();
        let patch: Vec<i64> = places.map(|(y, x, c)| input.at(top + y, left + x, c)).collect();
        let own = ((y - top) * width + x - left) * input.shape[2] + channel;
        let normalized = normalize_patch(&patch, floor as i64, 0)[own];
        (128 + (normalized * gain as i64 + 32768).div_euclid(65536)).clamp(0, 255) as u8
    };
    Map {
        shape: input.shape,
        bytes: ndarray::indices(input.shape).into_iter().map(value).collect(),
    }
}

/// The map's bytes are followed by the error's.
fn factor(body: &mut Cursor, input: &Map) -> Map {
    let [filters, signs, height, width, _stride, pool_height, pool_width, passes, threshold, limit] =
        body.words();
    let (back, [table_bytes], channels) = (body.rescales(1)[0], body.words(), input.shape[2]);
    let zeros = body.bytes(channels.next_multiple_of(4));
    let (steps, rescales) =
        (body.rescales(filters.next_multiple_of(2)), body.rescales(filters * signs));
    let (table, depth) = (body.bytes(table_bytes), height * width * channels);
    let (analysis, synthesis) = (body.weights(filters, depth), body.weights(depth, filters));
    let (limit, threshold) = (limit as i64, threshold as i64);

    let positions = (input.shape[0] - height + 1, input.shape[1] - width + 1);
    let taps = |(top, left): (usize, usize)| {
        let places = ndarray::indices((height, width, channels)).into_iter();
        places.map(move |(y, x, c)| ((top + y) * input.shape[1] + left + x) * channels + c)
    };
    let centred: Vec<i64> = input
        .values()
        .iter()
        .enumerate()
        .map(|(i, x)| x - i64::from(zeros[i % channels]))
        .collect();
    let (mut residual, mut weights) =
        (centred.clone(), ndarray::Array2::from_elem(positions, vec![0; filters]));
    for _ in 0..passes {
        let mut sums = vec![0; centred.len()];
        for (position, weights) in weights.indexed_iter_mut() {
            let patch: Vec<i64> = taps(position).map(|i| residual[i]).collect();
            for (k, weight) in weights.iter_mut().enumerate() {
                let moved = wrap(*weight + rescale(dot(&analysis[k], &patch), steps[k]));
                *weight = moved.signum() * (moved.abs() - threshold).clamp(0, limit);
            }
            taps(position).zip(&synthesis).for_each(|(i, row)| sums[i] += dot(row, weights));
        }
        residual = centred
            .iter()
            .zip(sums)
            .map(|(x, sum)| wrap(x - rescale(sum, back)).clamp(-255, 255))
            .collect();
    }

    let shape = [positions.0 / pool_height, positions.1 / pool_width, filters * signs];
    let output = |(row, column, channel): (usize, usize, usize)| {
        let sign = if channel % signs == 0 { 1 } else { -1 };
        let block = ndarray::indices((pool_height, pool_width)).into_iter();
        let peak = block
            .map(|(y, x)| {
                sign * weights[[row * pool_height + y, column * pool_width + x]][channel / signs]
            })
            .max();
        activate(rescale(256 * peak.unwrap(), rescales[channel]), table)
    };
    let error = (256 * dot(&residual, &residual) / residual.len() as i64) as u32;
    Map {
        shape,
        bytes: ndarray::indices(shape).into_iter().map(output).chain(error.to_le_bytes()).collect(),
    }
}

fn signed(_body: &mut Cursor, input: &Map) -> Map {
    let join = |pair: &[u8]| if pair[0] >= pair[1] { 128 + pair[0] / 2 } else { 128 - pair[1] / 2 };
    let [height, width, channels] = input.shape;
    Map { shape: [height, width, channels / 2], bytes: input.bytes.chunks(2).map(join).collect() }
}

/// The bytes that are set aside, and whether they are the last.
fn collect(body: &mut Cursor, input: &Map) -> (Vec<u8>, bool) {
    let [is_mean, total, grids] = body.words();
    let mut bytes = Vec::new();
    for _ in 0..grids {
        let counts: [usize; 2] = body.words();
        for (row, column, channel) in ndarray::indices((counts[0], counts[1], input.shape[2])) {
            let overlaps = |pixel: usize, region: usize, axis: usize| {
                (pixel + 1) * counts[axis] > region * input.shape[axis]
                    && pixel * counts[axis] < (region + 1) * input.shape[axis]
            };
            let pixels = ndarray::indices((input.shape[0], input.shape[1])).into_iter();
            let inside = pixels.filter(|&(y, x)| overlaps(y, row, 0) && overlaps(x, column, 1));
            let values: Vec<i64> = inside.map(|(y, x)| input.at(y, x, channel)).collect();
            let mean = (values.iter().sum::<i64>() + values.len() as i64 / 2) / values.len() as i64;
            bytes.push(if is_mean == 1 { mean } else { *values.iter().max().unwrap() } as u8);
        }
    }
    (bytes, total > 0)
}

/// The threshold, the score and the map.
fn anomaly(body: &mut Cursor, input: &Map) -> Vec<u8> {
    let [count, slope, offset, threshold] = body.words().map(|word| i64::from(word as i32));
    let (x, cells, channels) =
        (input.values(), (input.shape[0] * input.shape[1]) as i64, input.shape[2]);
    let usual = Vec::from_iter((0..cells).map(|_| body.words::<1>()[0] as i64));
    let squares = Vec::from_iter((0..count).map(|_| body.words::<1>()[0] as i64));
    let prototypes = body.weights(squares.len(), x.len()).into_iter().zip(squares);
    let (nearest, _) =
        prototypes.min_by_key(|(weights, square)| square - 2 * dot(weights, &x)).unwrap();
    let nearest =
        Vec::from_iter(x.iter().zip(nearest).map(|(x, weight)| (x - 127 - weight).pow(2)));
    let mass = x.iter().sum::<i64>() + x.len() as i64 / 2 + 1;
    let distances = Vec::from_iter(
        nearest.chunks(channels).map(|cell| 1024 * cells * cell.iter().sum::<i64>() / mass),
    );
    let typical = usual.iter().sum::<i64>() / cells;
    let ratios = Vec::from_iter(
        distances.iter().zip(&usual).map(|(d, u)| (2048 * d / (u + typical + 1)).min(1 << 24)),
    );
    let spot = (ratios.iter().max().unwrap() * slope).div_euclid(65536) + offset;
    let score = (distances.iter().sum::<i64>() / cells).max(spot.min(i32::MAX.into()));
    let map = ratios.iter().map(|ratio| (ratio / 32).min(255) as u8);
    [threshold, score].into_iter().flat_map(|word| (word as i32).to_le_bytes()).chain(map).collect()
}

/// Each direction's weights and rescale.
fn basis(rest: &mut Cursor) -> Vec<(Vec<i64>, [i64; 2])> {
    let [features, directions, means] = rest.words();
    let (rescales, weights) = (rest.rescales(directions), rest.weights(directions, features));
    rest.bytes((means * (features + 4 * directions)).next_multiple_of(4));
    weights.into_iter().zip(rescales).collect()
}

/// The distance of features from the first class of a saved state.
pub fn class_distance(file: &[u8], state: &[u8], features: &[u8]) -> i64 {
    let (mut file, mut state) = (Cursor(&file[40..], 0), Cursor(&state[24..], 0));
    let [names, pattern, _test] = file.words();
    file.bytes(names.next_multiple_of(4) + pattern.next_multiple_of(4));
    let [x, mean] = [features, state.bytes(features.len())]
        .map(|bytes| Vec::from_iter(bytes.iter().map(|&byte| i64::from(byte))));
    let mut along = 0;
    for (weights, scale) in basis(&mut file) {
        let stored = i64::from(state.words::<1>()[0] as i32);
        assert_eq!(stored, rescale(dot(&weights, &mean), scale));
        along += (rescale(dot(&weights, &x), scale) - stored).pow(2);
    }
    let [weight, variance] = state.words();
    let plain: i64 = x.iter().zip(&mean).map(|(x, mean)| (x - mean).pow(2)).sum();
    (plain - along / 256 - (variance / weight) as i64).max(0)
}

/// Every layer's output for one image.
pub fn run(file: &[u8], pixels: &[u8]) -> Vec<Vec<u8>> {
    let mut rest = Cursor(file, 0);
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
    let (version, flags) = (version & 0xFFFF, version >> 16);
    assert_eq!([checksum, version, length], [crc32fast::hash(&file[8..]) as usize, 1, file.len()]);
    rest.bytes(names.next_multiple_of(4) + pattern.next_multiple_of(4));
    if flags & 2 != 0 {
        basis(&mut rest);
    }

    let mut map = Map { shape: [height, width, channels], bytes: pixels.to_vec() };
    let (mut outputs, mut collected) = (Vec::new(), Vec::new());
    while !rest.0.is_empty() {
        let [kind, body_bytes, _, _, _] = rest.words();
        let (mut body, kind) = (Cursor(rest.bytes(body_bytes), kind >> 16), kind & 0xFFFF);
        if kind == 8 {
            let (bytes, is_last) = collect(&mut body, &map);
            collected.extend(&bytes);
            if is_last {
                map = Map { shape: [1, 1, collected.len()], bytes: collected.clone() };
            }
            outputs.push(if is_last { collected.clone() } else { bytes });
        } else if kind == 10 {
            outputs.push(anomaly(&mut body, &map));
        } else {
            let layers = [dense, conv, average, linear, normalize, factor, signed, rbm];
            map = layers[kind.min(8) - 1](&mut body, &map);
            outputs.push(map.bytes.clone());
            map.bytes.truncate(map.shape.iter().product());
        }
        assert!(body.0.is_empty());
    }
    outputs
}
