//! The kernel on the host, against the plain reference and against bad files and buffers.

use rand::RngExt;
use retinula::Shape;
use retinula::export::repacked;
use retinula::rtn::{Aligned, Rtn};
use retinula_kernel::format::Packing;
use retinula_kernel::protocol::{self, MAX_FRAME, Receiver, Request};
use retinula_kernel::{Error, Model, resize};

use crate::random_models::{
    Builder, edge_models, hard_images, packings, random_factor_model, random_model,
    random_rbm_model,
};
use crate::reference;
use crate::support::{Folder, noise, repository, stream};

/// The stated scratch size takes the portable tiles, the fastest one this CPU's widest, and a byte
/// less than that its second widest.
fn assert_matches_reference(rtn: &Rtn) {
    let model = rtn.model();
    for (image, pixels) in hard_images(model.input()).bytes.outer_iter().enumerate() {
        let pixels = pixels.as_slice().unwrap();
        let expected = reference::run(rtn.bytes(), pixels);
        let (least, fastest) = (model.scratch_bytes(), model.fastest_scratch_bytes());
        for length in [least, least.max(fastest - 1), fastest] {
            let (mut scratch, mut found) = (vec![0xAA; image % 4 + length], Vec::new());
            let output = model
                .trace(pixels, &mut scratch[image % 4..], &mut |bytes| found.push(bytes.to_vec()));
            // What follows a layer's map: a factor layer's error, or an RBM's energy and error.
            let trailers = Vec::from_iter(model.layers().zip(&expected).map(|(layer, bytes)| {
                if matches!(layer.kind, "factor" | "rbm") {
                    &bytes[layer.output.values()..]
                } else {
                    &[]
                }
            }));
            let (output, last) = (output.unwrap(), expected.last().unwrap());
            assert_eq!(output.bytes(), &last[..last.len() - trailers.last().unwrap().len()]);
            if let Some(features) = expected.iter().nth_back(model.class_names().take(1).count()) {
                assert_eq!(output.features(), &features[..model.features().values()]);
            }
            assert_eq!(output.anomaly().is_some(), rtn.detects_anomalies());
            let error = trailers.iter().find_map(|trailer| trailer.last_chunk().copied());
            assert_eq!(output.reconstruction_error(), error.map(u32::from_le_bytes));
            let energy = trailers
                .iter()
                .find_map(|trailer| trailer.first_chunk::<8>()?.first_chunk().copied());
            assert_eq!(output.free_energy(), energy.map(i32::from_le_bytes));
            assert_eq!(found, expected, "image {image}, {:?}", model.layers().collect::<Vec<_>>());
        }
    }
}

#[test]
fn random_models_match_the_reference_in_scratch_at_any_address() {
    let models = (0..400)
        .map(random_model)
        .chain((0..300).map(random_factor_model))
        .chain((0..200).map(random_rbm_model));
    models.chain(edge_models()).flat_map(packings).for_each(|rtn| assert_matches_reference(&rtn));
}

#[test]
fn a_packing_changes_no_output_and_can_be_undone() {
    let mut changed = [0; 3];
    for plain in (0..100).map(random_model).chain((0..60).map(random_rbm_model)) {
        let (images, file) = (noise(40, plain.model().input(), 0), plain.bytes().to_vec());
        let outputs =
            |rtn: &Rtn| rtn.map(images.bytes.view(), |output| output.bytes().to_vec()).unwrap();
        let (expected, checksum) = (outputs(&plain), plain.model().header().test_checksum);
        for rtn in packings(plain) {
            assert!(outputs(&rtn) == expected && rtn.model().header().test_checksum == checksum);
            assert!(repacked(&rtn, |_| Packing::Quads).unwrap().bytes() == file);
            rtn.model().layers().for_each(|layer| changed[layer.packing as usize] += 1);
        }
    }
    assert!(changed.iter().all(|&layers| layers > 40), "{changed:?}");
}

#[test]
fn a_packing_that_is_unknown_or_that_a_layer_does_not_take_is_refused() {
    let model = || Builder::new(Shape::new(4, 4, 1), 0);
    let set = |rtn: Rtn, packing: u8| {
        let first_layer =
            rtn.bytes().len() - rtn.model().layers().map(|layer| layer.flash_bytes).sum::<usize>();
        Model::open(&resealed(&rtn, |file| file[first_layer + 2] = packing)).err()
    };
    assert_eq!(
        set(model().dense(2).build(), 3),
        Some(Error::UnknownLayer { index: 0, kind: 0x3_0001 })
    );
    assert_eq!(set(model().normalize([2, 2], 1).build(), 1), Some(Error::BadLayer { index: 0 }));
    // A byte of 0 would be a weight of -128, which the other packings may be unable to hold.
    let bytes = repacked(&model().dense(2).build(), |_| Packing::Bytes).unwrap();
    let damaged = resealed(&bytes, |file| *file.last_mut().unwrap() = 0);
    assert_eq!(Model::open(&damaged).err(), Some(Error::BadLayer { index: 0 }));
    let too_large =
        resealed(&model().dense(2).build(), |file| *file.last_chunk_mut().unwrap() = [0x80, 0x7F]);
    assert_eq!(Model::open(&too_large).err(), Some(Error::BadLayer { index: 0 }));
}

#[test]
fn neon_matches_the_reference_on_an_emulated_64_bit_arm() {
    let models = (0..60).map(random_model).chain((0..30).map(random_factor_model));
    let models = Vec::from_iter(
        models.chain((0..12).map(random_rbm_model)).chain(edge_models()).flat_map(packings),
    );
    let images = |rtn: &Rtn| hard_images(rtn.model().input()).bytes;
    let input = Vec::from_iter(
        models.iter().map(|rtn| [rtn.bytes(), images(rtn).as_slice().unwrap()].concat()),
    );
    let folder = Folder::new();
    let loader =
        format!("loader,addr=0x41000000,file={}", folder.write("input", input.concat()).display());
    let mut cargo = std::process::Command::new("cargo");
    cargo.args([
        "run",
        "--release",
        "--locked",
        "--target-dir",
        "../../target/chips",
        "--",
        "-device",
        &loader,
    ]);
    let output =
        cargo.env_remove("RUSTFLAGS").current_dir(repository("tests/neon")).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));

    let (printed, mut wider) = (String::from_utf8(output.stdout).unwrap(), 0);
    let mut numbers = printed.lines().map(|line| u32::from_str_radix(line, 16).unwrap());
    for rtn in &models {
        for pixels in images(rtn).rows() {
            let expected = reference::run(rtn.bytes(), pixels.to_slice().unwrap()).concat();
            assert_eq!(numbers.next(), Some(crc32fast::hash(&expected)));
        }
        wider += usize::from(numbers.next().unwrap() as usize > rtn.model().scratch_bytes());
    }
    assert!(wider > models.len() / 2, "the wide tiles were not in use");
}

#[test]
fn random_models_give_varied_outputs_so_that_the_comparison_means_something() {
    let is_varied = |rtn: &Rtn| {
        let images = hard_images(rtn.model().input()).bytes;
        let [a, b] = [5, 6].map(|image| rtn.trace(images.row(image).as_slice().unwrap()).unwrap());
        a.last() != b.last()
    };
    for model in [random_model, random_factor_model, random_rbm_model] {
        assert!((0..100).map(model).filter(is_varied).count() >= 60);
    }
}

#[test]
fn counts_around_256_and_a_thousand_classes_work() {
    for count in [255, 256, 257] {
        let model = || Builder::new(Shape::new(5, 5, 1), count.into());
        assert_matches_reference(
            &model().conv(count, 2, [3, 3, 1], [1, 1], 9).average([2, 2, 1]).build(),
        );
        assert_matches_reference(&model().dense(count).linear(1001).build());
    }
}

#[test]
fn the_largest_patch_with_extreme_weights_does_not_overflow_and_one_more_is_refused() {
    let model = |width, floor| {
        Builder::new(Shape::new(1, width + 1, 1), 3).conv(5, 2, [1, width, 1], [1, 2], floor)
    };
    assert_matches_reference(&model(65_536, 0).build());
    assert_matches_reference(&model(65_536, 1).build());
    let detector = |width| Builder::new(Shape::new(1, width, 1), 3).anomaly(2);
    assert_matches_reference(&detector(65_536).build());
    assert!(detector(65_537).try_build().is_err());
    assert!(matches!(
        model(65_537, 0).try_build(),
        Err(retinula::Error::Kernel(Error::BadLayer { index: 0 }))
    ));
}

#[test]
fn each_limit_on_a_layer_is_reached_and_one_more_is_refused() {
    fn row(width: u32) -> Builder {
        Builder::new(Shape::new(1, width, 1), 3)
    }
    type Make = fn(u32) -> Builder;
    let limits: [(u32, Make); 4] = [
        (1 << 16, |width| row(width).conv(1, 1, [1, 1, 1], [1, 1], 0).average([1, width, 1])),
        (1 << 16, |width| row(width).normalize([1, width], 1)),
        (1 << 16, |width| row(width).factor(1, 1, [1, width], [1, 1], 1)),
        (1000, |passes| row(5).factor(3, 2, [1, 2], [1, 1], passes)),
    ];
    for (limit, model) in limits {
        let (rtn, white) = (model(limit).build(), vec![255; 1 << 16]);
        assert!(rtn.trace(&white[..rtn.model().input().values()]).is_ok());
        let refusal = model(limit + 1).try_build().err();
        assert!(matches!(refusal, Some(retinula::Error::Kernel(Error::BadLayer { .. }))));
    }
    let image = |width| row(width).conv(1, 1, [1, 1, 1 << 20], [1, 1], 0).try_build();
    assert!(image(1 << 24).is_ok() && image((1 << 24) + 1).is_err());
}

#[test]
fn sixteen_layers_work_and_seventeen_are_refused() {
    let stack =
        |count| (0..count).fold(Builder::new(Shape::new(1, 9, 1), 0), |model, _| model.dense(9));
    assert_matches_reference(&stack(16).build());
    assert!(matches!(stack(17).try_build(), Err(retinula::Error::Kernel(Error::TooManyLayers))));
}

#[test]
fn collected_features_must_be_joined_once_and_only_a_map_is_changed_in_place() {
    let model = || Builder::new(Shape::new(4, 4, 2), 0);
    let grid = &[[2, 2]];
    assert_matches_reference(&model().collect(grid, false).collect(grid, true).dense(3).build());
    let faults = [
        model().collect(grid, false).dense(3),
        model().collect(grid, true).collect(grid, true),
        model().collect(grid, true).signed(),
        model().collect(grid, false).signed().collect(grid, true),
        model().dense(3).signed(),
    ];
    assert!(faults.into_iter().all(|model| model.try_build().is_err()));
}

#[test]
fn wrong_buffer_sizes_and_addresses_are_errors_that_state_the_need() {
    let rtn = Builder::new(Shape::new(4, 4, 1), 0).dense(3).build();
    let (model, needed) = (rtn.model(), rtn.model().scratch_bytes() as u32);
    let mut scratch = vec![0; needed as usize];
    assert_eq!(retinula_kernel::scratch_bytes(rtn.bytes()), scratch.len());
    assert_eq!(
        model.run(&[0; 16], &mut scratch[1..]).err(),
        Some(Error::ScratchSize { needed, found: needed - 1 })
    );
    assert_eq!(
        model.run(&[0; 15], &mut scratch).err(),
        Some(Error::ImageSize { expected: 16, found: 15 })
    );
    let shifted = Aligned::new(&[&[0], rtn.bytes()].concat());
    assert_eq!(Model::open(&shifted[1..]).err(), Some(Error::Misaligned));
}

/// The file after `change`, with a valid checksum.
pub fn resealed(rtn: &Rtn, change: impl FnOnce(&mut [u8])) -> Aligned {
    let mut file = Aligned::new(rtn.bytes());
    change(&mut file);
    seal(&mut file);
    file
}

/// Gives a model or a state its checksum, if it is long enough to have one.
pub fn seal(file: &mut [u8]) {
    if let Some((start, rest)) = file.split_at_mut_checked(8) {
        start[4..].copy_from_slice(&crc32fast::hash(rest).to_le_bytes());
    }
}

#[test]
fn many_images_at_once_give_what_each_gives_alone() {
    let shape = Shape::new(7, 13, 3);
    let stacks: [fn(Builder) -> Builder; 4] = [
        |model| model.dense(35),
        |model| model.dense(3).dense(300).linear(4),
        |model| model.dense(9).conv(5, 2, [1, 1, 1], [1, 1], 7).dense(2).linear(3),
        |model| model.dense(1).rbm(1),
    ];
    for (seed, stack) in (0..8).zip(stacks.into_iter().cycle()) {
        let (rtn, images) = (stack(Builder::new(shape, seed)).build(), noise(70, shape, seed));
        let features = rtn.features(&images).unwrap().bytes;
        let outputs = rtn.map(images.bytes.view(), |output| output.bytes().to_vec()).unwrap();
        for (image, pixels) in images.bytes.outer_iter().enumerate() {
            let expected = reference::run(rtn.bytes(), pixels.as_slice().unwrap());
            let before_head =
                &expected[expected.len() - 1 - rtn.model().class_names().take(1).count()];
            assert!(before_head.starts_with(features.row(image).as_slice().unwrap()));
            assert!(
                !outputs[image].is_empty() && expected.last().unwrap().starts_with(&outputs[image])
            );
        }
    }
}

#[test]
fn an_unknown_version_flag_or_layer_kind_is_refused_despite_a_valid_checksum() {
    let rtn = Builder::new(Shape::new(4, 4, 1), 0).dense(3).build();
    let first_layer = rtn.bytes().len() - rtn.model().layers().next().unwrap().flash_bytes;
    let cases = [
        (8, Error::UnknownVersion(98)),
        (10, Error::UnknownFlags(98)),
        (16, Error::BadHeader),
        (first_layer, Error::UnknownLayer { index: 0, kind: 98 }),
    ];
    for (offset, error) in cases {
        assert_eq!(Model::open(&resealed(&rtn, |file| file[offset] = 98)).err(), Some(error));
    }
}

#[test]
fn every_truncation_and_every_flipped_byte_is_refused() {
    let rtn = random_model(1);
    for index in 0..rtn.bytes().len() {
        let mut file = Aligned::new(rtn.bytes());
        assert!(Model::open(&file[..index]).is_err());
        file[index] ^= 0x10;
        assert!(Model::open(&file).is_err());
    }
}

#[test]
fn the_self_test_notices_changed_weights() {
    let rtn = Builder::new(Shape::new(4, 4, 1), 0).linear(4).build();
    let test = |file: &[u8]| Model::open(file).unwrap().self_test(&mut [0; 16], &mut [0; 200]);
    assert_eq!(test(rtn.bytes()), Ok(()));
    assert_eq!(
        test(&resealed(&rtn, |file| *file.last_mut().unwrap() ^= 0x40)),
        Err(Error::SelfTest)
    );
}

#[test]
fn classes_are_ranked_and_weighed_as_their_scores_say() {
    let rtn = Builder::new(Shape::new(6, 6, 1), 0).linear(9).build();
    let mut scratch = [0; 300];
    for pixels in noise(50, rtn.model().input(), 0).bytes.outer_iter() {
        let output = rtn.model().run(pixels.as_slice().unwrap(), &mut scratch).unwrap();
        let mut ranked: Vec<usize> = (0..9).collect();
        ranked.sort_by_key(|&class| -output.scores()[class]);
        assert_eq!(
            (output.class(), &output.top::<4>()[..], &output.top::<12>()[..]),
            (Some(ranked[0]), &ranked[..4], &ranked[..])
        );

        let weights: Vec<f64> =
            output.scores().iter().map(|&score| (0.01 * f64::from(score)).exp()).collect();
        for (class, weight) in weights.iter().enumerate() {
            let expected = (weight / weights.iter().sum::<f64>()) as f32;
            assert!((output.confidence(class) - expected).abs() < 1e-6);
            assert!((output.rough_confidence(class) - expected).abs() < 0.01);
        }
    }
}

#[test]
fn sampled_states_are_on_as_often_as_their_bytes_say() {
    let rtn = Builder::new(Shape::new(6, 6, 1), 0).dense(40).build();
    let mut scratch = [0; 400];
    let output = rtn.model().run(&[100; 36], &mut scratch).unwrap();
    let (mut stream, mut counts) = (stream(0), [0; 40]);
    for _ in 0..25_500 {
        counts
            .iter_mut()
            .zip(output.sample(&mut stream))
            .for_each(|(count, is_on)| *count += i32::from(is_on));
    }
    for (count, &byte) in counts.into_iter().zip(output.bytes()) {
        let slack = if byte % 255 == 0 { 0 } else { 330 };
        assert!((count - 100 * i32::from(byte)).abs() <= slack, "{count} for {byte}");
    }
}

#[test]
fn resizing_is_the_mean_of_a_finely_divided_picture() {
    let mut stream = stream(0);
    for seed in 0..200 {
        let [from, to] =
            [0; 2].map(|_| Shape::new(stream.random_range(1..12), stream.random_range(1..12), 3));
        let (source, mut found) = (noise(1, from, seed).bytes, vec![0; to.values()]);
        resize(source.as_slice().unwrap(), from, &mut found, to).unwrap();
        let [rows, columns, new_rows, new_columns] =
            [from.height, from.width, to.height, to.width].map(|side| side as usize);
        for (y, x, channel) in ndarray::indices((new_rows, new_columns, 3)) {
            let fine = ndarray::indices((rows, columns)).into_iter();
            let at = |(i, j)| {
                f64::from(
                    source[[
                        0,
                        from.offset((y * rows + i) / new_rows, (x * columns + j) / new_columns)
                            + channel,
                    ]],
                )
            };
            assert_eq!(
                found[to.offset(y, x) + channel],
                (fine.map(at).sum::<f64>() / from.pixels() as f64).round() as u8
            );
        }
    }
}

#[test]
fn a_fine_checkerboard_shrinks_to_grey_and_colour_turns_to_luma() {
    for from in [Shape::new(96, 96, 1), Shape::new(97, 61, 3)] {
        let mut grey = [0; 32 * 32];
        resize(
            hard_images(from).bytes.row(2).as_slice().unwrap(),
            from,
            &mut grey,
            Shape::new(32, 32, 1),
        )
        .unwrap();
        assert!(grey.iter().all(|value| (100..156).contains(value)));
    }
    let mut grey = [0; 2];
    resize(&[255, 0, 0, 255, 255, 255], Shape::new(1, 2, 3), &mut grey, Shape::new(1, 2, 1))
        .unwrap();
    assert_eq!(grey, [77, 255]);
    assert_eq!(
        resize(&[0; 2], Shape::new(1, 1, 2), &mut grey, Shape::new(1, 2, 1)),
        Err(Error::ResizeShapes)
    );
}

fn received(stream: &[u8]) -> Vec<Option<String>> {
    let mut receiver = Receiver::default();
    let decode = |&byte| {
        receiver
            .push(byte)
            .then(|| receiver.decode::<Request>().map(|request| format!("{request:?}")))
    };
    stream.iter().filter_map(decode).collect()
}

#[test]
fn a_frame_has_the_documented_bytes_and_any_damage_to_it_is_noticed() {
    let request = Request::Pixels { offset: 300, bytes: &[7, 0, 9] };
    let frame = protocol::encode(&request, &mut [0; MAX_FRAME]).unwrap().to_vec();
    let [a, b, c, d] = crc32fast::hash(&[2, 0xAC, 2, 3, 7, 0, 9]).to_le_bytes();
    assert_eq!(frame, [6, 2, 0xAC, 2, 3, 7, 6, 9, a, b, c, d, 0]);

    let whole = Some(format!("{request:?}"));
    for bit in 0..8 * (frame.len() - 1) {
        let mut damaged = frame.clone();
        damaged[bit / 8] ^= 1 << (bit % 8);
        let mut heard = received(&[damaged, frame.clone()].concat());
        assert_eq!(heard.pop().unwrap(), whole);
        assert!(!heard.is_empty() && heard.iter().all(Option::is_none));
    }
    assert_eq!(received(&[&[1; 1000][..], &[0], &frame].concat()), [None, whole]);
}
