//! Cutting pictures and arrays into tiles.

use image::{GrayImage, ImageBuffer, Luma};
use ndarray::ArrayD;
use retinula::data::{Options, Values};
use retinula::recipe::Size;

use crate::arrays::classes;
use crate::pictures::{bytes, grey, png};
use crate::support::{Folder, SMALL, assert_mentions};

#[test]
fn tiles_are_cut_row_by_row_without_the_remainders_and_then_resized() {
    let folder = Folder::new();
    let value = |y: u32, x: u32| (20 * y + 2 * x) as u8;
    folder.write("plain.png", png(GrayImage::from_fn(7, 5, |x, y| Luma([value(y, x)]))));
    let deep = ImageBuffer::from_fn(7, 5, |x, y| Luma([257 * u16::from(value(y, x))]));
    folder.write("deep.png", png(deep));
    folder.run("data convert plain.png -o array.npy");
    let tiles = [0, 6, 40, 46].map(|corner| [0, 2, 4, 20, 22, 24].map(|step| corner + step));
    for name in ["plain.png", "deep.png", "array.npy"] {
        folder.run(&format!("data convert {name} --tile 2x3 -o out.npy"));
        assert_eq!(bytes(&folder, "out.npy"), tiles.concat(), "{name}");
        folder.run(&format!("data convert {name} --tile 2x3 --limit 3 -o out.npy"));
        assert_eq!(bytes(&folder, "out.npy"), tiles[..3].concat(), "{name}");
        folder.fails(&format!("data convert {name} --tile 6 -o out.npy"), &[name, "6x6", "5x7"]);
    }
    for name in ["plain.png", "array.npy"] {
        folder.run(&format!("data convert {name} --tile 4 --size 2 -o out.npy"));
        assert_eq!(bytes(&folder, "out.npy"), [11, 15, 51, 55], "{name}");
    }
}

#[test]
fn signals_are_cut_along_their_length_and_keep_their_labels() {
    let folder = Folder::new();
    let values =
        ArrayD::from_shape_fn(vec![2, 1, 5, 2], |at| (at[0] * 10 + at[2] * 2 + at[3]) as f32);
    folder.save("signals.npy", Values::Floats(values));
    let labels = Some(folder.write("labels", "b\na"));
    let options = Options { tile: Some(Size::Square(2)), labels, ..Options::default() };
    let tiles = folder.load_labelled("signals.npy", options).unwrap();
    assert_eq!(tiles.shape().to_string(), "1x2x2");
    let expected = (0..8).chain(10..18).map(f64::from);
    assert!(tiles.values.to_doubles().into_iter().eq(expected));
    assert_eq!(classes(&tiles), ["b", "b", "a", "a"]);
    assert!(tiles.sources()[3].ends_with("signals.npy#1@0,2"));
}

#[test]
fn pictures_of_mixed_sizes_give_labelled_and_named_tiles() {
    let folder = Folder::new();
    let rough =
        |width, height| png(GrayImage::from_fn(width, height, |x, y| Luma([(x * x * y) as u8])));
    folder.write("set/a/1.png", rough(30, 25));
    folder.write("set/b/1.png", grey(11, 0));
    folder.write("set/b/2.png", rough(12, 12));
    folder.write("set/b/3.png", rough(12, 24));
    let found = |limit| {
        let options = Options { tile: Some(Size::Square(12)), limit, ..Options::default() };
        classes(&folder.load_labelled("set", options).unwrap()).concat()
    };
    assert_eq!([found(None), found(Some(5)), found(Some(99))], ["aaaabbb", "aaabb", "aaaabbb"]);

    folder.write("tiled.toml", format!("tile = 12\n{SMALL}"));
    assert_eq!(folder.json("train set --recipe tiled.toml --tile 24 -o model")["images"], 1);
    assert_eq!(folder.json("train set --recipe tiled.toml -o model")["images"], 7);
    folder.run("fit model set --tile 12 -o model");
    let output = folder.command("predict model set --tile 12").output().unwrap();
    let [lines, notes] = [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text));
    let names: Vec<_> = lines.lines().map(|line| line.split_once('\t').unwrap().0).collect();
    assert_eq!(
        names[1..5],
        ["set/a/1.png@0,12", "set/a/1.png@12,0", "set/a/1.png@12,12", "set/b/2.png@0,0"]
    );
    assert_mentions(&notes, &["skipped 1 of 4 pictures"]);

    folder.write("zero.toml", format!("tile = 0\n{SMALL}"));
    folder.fails("train set --recipe zero.toml -o model", &["`tile` is 0x0"]);
}
