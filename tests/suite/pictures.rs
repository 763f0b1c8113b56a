//! Picture files and folders of them.

use std::io::Cursor;

use image::codecs::jpeg::JpegEncoder;
use image::{
    DynamicImage, GrayImage, ImageBuffer, ImageEncoder, ImageFormat, Luma, Rgb, RgbImage, Rgba,
    RgbaImage,
};
use retinula::Shape;
use retinula::data::{Options, Split, Values};
use retinula::rtn::Rtn;

use crate::arrays::classes;
use crate::support::{Folder, SMALL, figures, noise};

pub fn png(image: impl Into<DynamicImage>) -> Vec<u8> {
    let mut file = Cursor::new(Vec::new());
    image.into().write_to(&mut file, ImageFormat::Png).unwrap();
    file.into_inner()
}

pub fn grey(side: u32, value: u8) -> Vec<u8> {
    png(GrayImage::from_pixel(side, side, Luma([value])))
}

pub fn bytes(folder: &Folder, name: &str) -> Vec<u8> {
    let Values::Bytes(array) = folder.load(name).values else { panic!("pictures are bytes") };
    array.into_iter().collect()
}

#[test]
fn a_jpeg_is_turned_upright_by_its_exif_orientation() {
    // The stored picture is 32 wide and 16 high, with its top left corner white.
    let stored = GrayImage::from_fn(32, 16, |x, y| Luma([255 * u8::from(x < 8 && y < 8)]));
    let shown_corner = [(0, 0), (0, 1), (1, 1), (1, 0), (0, 0), (0, 1), (1, 1), (1, 0)];
    let folder = Folder::new();
    for (orientation, (bottom, right)) in (1..).zip(shown_corner) {
        let exif = [
            b"II*\0\x08\0\0\0\x01\0\x12\x01\x03\0\x01\0\0\0",
            &[orientation, 0, 0, 0, 0, 0, 0, 0][..],
        ]
        .concat();
        let mut file = Vec::new();
        let mut encoder = JpegEncoder::new(&mut file);
        encoder.set_exif_metadata(exif).unwrap();
        stored.write_with_encoder(encoder).unwrap();
        folder.write("photo.jpg", file);

        let shape = if orientation < 5 { Shape::new(16, 32, 1) } else { Shape::new(32, 16, 1) };
        let corner =
            shape.offset(bottom * (shape.height as usize - 1), right * (shape.width as usize - 1));
        assert_eq!(folder.load("photo.jpg").shape(), shape);
        assert!(bytes(&folder, "photo.jpg")[corner] > 200, "orientation {orientation}");
    }
}

#[test]
fn deep_and_palette_pngs_give_the_colours_that_a_viewer_shows() {
    let folder = Folder::new();
    folder.write(
        "deep.png",
        png(ImageBuffer::<Luma<u16>, _>::from_raw(3, 1, vec![256, 32768, 65535]).unwrap()),
    );
    folder.run("data convert deep.png -o deep.npy");
    assert_eq!(bytes(&folder, "deep.npy"), [1, 128, 255]);

    let mut file = Vec::new();
    let mut encoder = png::Encoder::new(&mut file, 3, 1);
    encoder.set_color(png::ColorType::Indexed);
    encoder.set_depth(png::BitDepth::Two);
    encoder.set_palette(&[1, 2, 3, 40, 50, 60, 7, 8, 9][..]);
    encoder.write_header().unwrap().write_image_data(&[0b1000_0100]).unwrap();
    folder.write("palette.png", file);
    assert_eq!(bytes(&folder, "palette.png"), [7, 8, 9, 1, 2, 3, 40, 50, 60]);
}

#[test]
fn a_narrow_band_of_16_bit_values_is_learned_from_as_well_as_bytes_are() {
    let (folder, (images, labels)) = (Folder::with_figures(), figures(300, 2));
    for (index, (pixels, &class)) in images.bytes.outer_iter().zip(&labels.classes).enumerate() {
        let words = pixels.iter().map(|&byte| 29_500 + u16::from(byte)).collect();
        let picture = ImageBuffer::<Luma<u16>, Vec<u16>>::from_raw(28, 28, words).unwrap();
        folder.write(&format!("thermal/{}/{index}.png", labels.names[class]), png(picture));
    }
    let [bytes, words] = ["test.npy --labels test.txt", "thermal"].map(|data| {
        folder.run(&format!("train {data} --recipe small.toml -o model"));
        folder.json(&format!("fit model {data} -o model"))["validation_accuracy"].as_f64().unwrap()
    });
    assert!(words > bytes - 0.07, "{words} against {bytes}");
    folder.fails("predict model test.npy", &["--range"]);
}

#[test]
fn strokes_on_a_transparent_background_stay_visible() {
    let folder = Folder::new();
    for (ink, expected) in [(0, [0, 255]), (255, [255, 0])] {
        folder.write(
            "ink.png",
            png(RgbaImage::from_fn(2, 1, |x, _| Rgba([ink, ink, ink, [255, 0][x as usize]]))),
        );
        assert_eq!(bytes(&folder, "ink.png"), expected.map(|value| [value; 3]).concat());
    }
    folder.write("pale.png", png(RgbaImage::from_pixel(1, 1, Rgba([240, 240, 240, 255]))));
    assert_eq!(bytes(&folder, "pale.png"), [240; 3]);
}

#[test]
fn a_real_folder_gives_its_pictures_and_classes_and_nothing_else() {
    let folder = Folder::new();
    folder.write("set/wrapper/10/a.PNG", png(RgbImage::from_pixel(4, 4, Rgb([1, 2, 3]))));
    folder.write("set/wrapper/2/really a png.jpg", grey(4, 20));
    folder.write("set/wrapper/chat é 猫/deeper/10.png", grey(4, 31));
    folder.write("set/wrapper/chat é 猫/deeper/9.png", grey(4, 30));
    for clutter in [
        ".DS_Store",
        "README.md",
        "wrapper/2/Thumbs.db",
        "wrapper/2/._a.png",
        "__MACOSX/2/b.png",
        "wrapper/.ipynb_checkpoints/c.png",
        "wrapper/notes/a.txt",
    ] {
        folder.write(&format!("set/{clutter}"), "not a picture");
    }
    let dataset = folder.load_labelled("set", Options::default()).unwrap();
    assert_eq!(classes(&dataset), ["2", "10", "chat é 猫", "chat é 猫"]);
    let firsts: Vec<u8> =
        bytes(&folder, "set").chunks(48).flat_map(|image| image[..3].to_vec()).collect();
    assert_eq!(firsts, [20, 20, 20, 1, 2, 3, 30, 30, 30, 31, 31, 31]);
}

#[test]
fn splits_are_found_and_a_limit_takes_from_every_class() {
    let folder = Folder::new();
    for name in ["train/a/1", "train/a/2", "train/a/3", "train/b/1", "train/b/2", "test/b/1"] {
        folder.write(&format!("set/{name}.png"), grey(2, 0));
    }
    let found = |options| classes(&folder.load_labelled("set", options).unwrap()).concat();
    assert_eq!(found(Options::default()), "aaabb");
    assert_eq!(found(Options { limit: Some(3), ..Options::default() }), "aab");
    assert_eq!(found(Options { default_split: Split::Test, ..Options::default() }), "b");

    folder.write("kaggle/seg_train/a/1.png", grey(2, 0));
    folder.write("kaggle/seg_test/b/1.png", grey(2, 0));
    assert_eq!(classes(&folder.load_labelled("kaggle", Options::default()).unwrap()), ["a"]);
    folder.write("vehicles/train/day/1.png", grey(2, 0));
    folder.write("vehicles/car/1.png", grey(2, 0));
    assert_eq!(
        classes(&folder.load_labelled("vehicles", Options::default()).unwrap()),
        ["car", "train"]
    );

    folder.write("set/train/stray.png", grey(2, 0));
    assert_eq!(folder.load("set").len(), 6);
    assert!(
        folder
            .load_labelled("set", Options::default())
            .unwrap_err()
            .to_string()
            .contains("stray.png")
    );
}

#[test]
fn mixed_sizes_need_a_size_to_convert_but_not_to_train() {
    let folder = Folder::new();
    for (index, side) in [12, 12, 30].into_iter().enumerate() {
        folder.write(&format!("set/{index}.png"), grey(side, 50 * index as u8));
    }
    folder.fails("data convert set -o out.npy", &["2.png", "30x30", "--size"]);
    folder.run("data convert set -o out.npy --size 1x2");
    assert_eq!(bytes(&folder, "out.npy"), [0, 0, 50, 50, 100, 100]);
    folder.run("train set -o model");
    assert_eq!(folder.json("inspect model")["input"]["width"], 12);
}

#[test]
fn a_damaged_picture_is_named_or_skipped_and_counted() {
    let folder = Folder::new();
    let noisy = png(GrayImage::from_fn(30, 30, |x, y| Luma([(x * x * y) as u8])));
    folder.write("set/a/cut.png", &noisy[..noisy.len() / 2]);
    folder.write("set/a/good.png", &noisy);
    folder.write("set/b/phone.heic", "no decoder");
    folder.write("set/b/good.png", grey(30, 9));
    folder.fails("data convert set -o out.npy", &["phone.heic", "--skip-damaged"]);
    folder.fails("data convert set/a -o out.npy", &["cut.png"]);
    let output = folder.command("data convert set -o out.npy --skip-damaged").output().unwrap();
    assert!(String::from_utf8_lossy(&output.stderr).contains("skipped 2 damaged of 4"));
    assert_eq!(bytes(&folder, "out.npy")[900..], [9; 900]);

    let mut jpeg = Cursor::new(Vec::new());
    image::load_from_memory(&noisy).unwrap().write_to(&mut jpeg, ImageFormat::Jpeg).unwrap();
    folder.write("cut.jpg", &jpeg.get_ref()[..jpeg.get_ref().len() - 100]);
    folder.fails("data convert cut.jpg -o out.npy", &["cut.jpg", "cut short"]);

    folder.write("empty/README", "");
    folder.fails("train empty -o model", &["empty", "no images"]);
}

#[test]
fn padding_centres_a_picture_and_keeps_its_aspect_ratio() {
    let cases: [(u32, u32, &str, &[u8]); 5] = [
        (4, 8, "3x2", &[0, 0, 9, 9, 0, 0]),
        (4, 2, "2x4", &[0, 9, 0, 0, 0, 9, 0, 0]),
        (1, 1, "2x3", &[9, 9, 0, 9, 9, 0]),
        (2, 3, "1x4", &[0, 9, 9, 0]),
        (1, 50, "2", &[9, 9, 0, 0]),
    ];
    let folder = Folder::new();
    for (height, width, size, expected) in cases {
        let deep = ImageBuffer::from_pixel(width, height, Luma([9 * 257u16]));
        folder.write("deep.png", png(deep));
        folder.write("plain.png", png(GrayImage::from_pixel(width, height, Luma([9]))));
        folder.run("data convert plain.png -o array.npy");
        for name in ["plain.png", "deep.png", "array.npy"] {
            if name != "array.npy" || (height == 1) == size.starts_with("1x") {
                folder.run(&format!("data convert {name} --size {size} --pad -o out.npy"));
                assert_eq!(bytes(&folder, "out.npy"), expected, "{name} of {height}x{width}");
            }
        }
    }
}

#[test]
fn a_model_that_was_trained_with_padding_pads_in_every_command_and_on_the_chip() {
    let (folder, wide) = (Folder::new(), noise(12, Shape::new(12, 24, 1), 0));
    for (index, pixels) in wide.bytes.outer_iter().enumerate() {
        let picture = GrayImage::from_raw(24, 12, pixels.to_vec()).unwrap();
        folder.write(&format!("wide/{}/{index}.png", index / 6), png(picture));
    }
    folder.save("wide.npy", wide.clone());
    folder.write("pad.toml", format!("size = 16\npad = true\n{SMALL}"));
    folder.write("stretch.toml", format!("size = 16\n{SMALL}"));
    folder.run("train wide --recipe pad.toml -o model");
    folder.run("train wide.npy --recipe stretch.toml --pad -o same");
    assert_eq!(folder.read("model"), folder.read("same"));
    folder.fails("train wide --recipe stretch.toml -o same --resume", &["pad = true"]);

    folder.run("fit model wide -o model");
    folder.run("export model -o model.rtn");
    folder.run("data convert wide --size 16 --pad -o padded.npy");
    for model in ["model", "model.rtn"] {
        let [expected, found @ ..] = ["padded.npy", "wide", "wide.npy"].map(|data| {
            folder.run(&format!("features {model} {data} -o out.npy"));
            let lines = folder.run(&format!("predict {model} {data}"));
            let answers = lines.lines().map(|line| line.split_once('\t').unwrap().1.to_owned());
            (folder.read("out.npy"), answers.collect::<Vec<_>>())
        });
        assert!(found.iter().all(|found| *found == expected), "{model}");
    }

    assert_eq!(folder.read("model.rtn")[10..12], [1, 0]);
    let (rtn, mut pixels) = (Rtn::load(&folder.path("model.rtn")).unwrap(), [7; 256]);
    rtn.model()
        .resize(
            &retinula_kernel::Frame::of_channels(&wide.bytes.row(0).to_vec(), wide.shape),
            &mut pixels,
        )
        .unwrap();
    assert_eq!(pixels, bytes(&folder, "padded.npy")[..256]);
}

#[test]
fn padding_does_not_widen_the_range_of_16_bit_pictures() {
    let folder = Folder::new();
    let band = |x, y| Luma([30_000 + 200 * u16::from(x < 8 && y < 4)]);
    folder.write("thermal.png", png(ImageBuffer::from_fn(16, 8, band)));
    folder.write("tiny.toml", "[[layer]]\nkind = 'rbm'\nhidden = 2\nepochs = 1");
    folder.run("train thermal.png --recipe tiny.toml --size 16 --pad -o model");
    let range = &folder.json("inspect model")["input_range"];
    assert_eq!([&range["low"], &range["high"]], [30_000.0, 30_200.0]);
    folder.run("features model thermal.png -o out.npy");
}
