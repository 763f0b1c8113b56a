//! Camera frames, against a plain decoding of each format.

use rand::RngExt;
use retinula::Shape;
use retinula_kernel::PixelFormat::{self, *};
use retinula_kernel::{Area, Error, Frame, resize, resize_padded};

use crate::support::{noise, stream};

/// Each with its name in C.
pub const FORMATS: [(PixelFormat, &str); 9] = [
    (Grey, "GREY"),
    (Rgb888, "RGB888"),
    (Bgr888, "BGR888"),
    (Rgb565Le, "RGB565_LE"),
    (Rgb565Be, "RGB565_BE"),
    (Yuyv, "YUYV"),
    (Uyvy, "UYVY"),
    (YuyvFull, "YUYV_FULL"),
    (UyvyFull, "UYVY_FULL"),
];

pub fn row_bytes(format: PixelFormat, width: usize) -> usize {
    match format {
        Grey => width,
        Rgb888 | Bgr888 => 3 * width,
        Rgb565Le | Rgb565Be => 2 * width,
        _ => 2 * width.next_multiple_of(2),
    }
}

fn is_yuv(format: PixelFormat) -> bool {
    matches!(format, Yuyv | Uyvy | YuyvFull | UyvyFull)
}

/// The pixel at `x` in a row. The YUV formats follow BT.601 from its luma coefficients.
fn rgb(format: PixelFormat, row: &[u8], x: usize) -> [u8; 3] {
    let bits = |word: u16| {
        let [r, g, b] = [word >> 11, word >> 5 & 63, word & 31].map(|field| field as u8);
        [r << 3 | r >> 2, g << 2 | g >> 4, b << 3 | b >> 2]
    };
    match format {
        Grey => [row[x]; 3],
        Rgb888 => [0, 1, 2].map(|channel| row[3 * x + channel]),
        Bgr888 => [2, 1, 0].map(|channel| row[3 * x + channel]),
        Rgb565Le => bits(u16::from_le_bytes([row[2 * x], row[2 * x + 1]])),
        Rgb565Be => bits(u16::from_be_bytes([row[2 * x], row[2 * x + 1]])),
        _ => {
            let places = if matches!(format, Yuyv | YuyvFull) {
                [x % 2 * 2, 1, 3]
            } else {
                [x % 2 * 2 + 1, 0, 2]
            };
            let [y, u, v] = places.map(|place| f64::from(row[x / 2 * 4 + place]));
            let (y, span) = if matches!(format, Yuyv | Uyvy) {
                ((y - 16.0) / 219.0, 224.0)
            } else {
                (y / 255.0, 255.0)
            };
            let (r, b) =
                (y + 2.0 * 0.701 * (v - 128.0) / span, y + 2.0 * 0.886 * (u - 128.0) / span);
            [r, (y - 0.299 * r - 0.114 * b) / 0.587, b].map(|value| (255.0 * value).round() as u8)
        }
    }
}

#[test]
fn a_crop_of_any_format_resizes_as_its_decoded_pixels_do_in_training() {
    let mut stream = stream(0);
    for (seed, (format, _)) in (0..900).zip(FORMATS.into_iter().cycle()) {
        let [height, width, rows, columns] = [0; 4].map(|_| stream.random_range(1..14u32));
        let (row, gap) = (row_bytes(format, width as usize), stream.random_range(0..4));
        let mut bytes =
            noise(1, Shape::new(height, (row + gap) as u32, 1), seed).bytes.row(0).to_vec();
        bytes.truncate(bytes.len() - gap);
        if is_yuv(format) {
            // Colours that RGB can hold, or clamping before and after the mean would differ.
            bytes.iter_mut().for_each(|byte| *byte = 96 + *byte / 4);
        }
        let [top, left] = [height, width].map(|side| stream.random_range(0..side));
        let area = Area {
            rows: top..stream.random_range(top + 1..=height),
            columns: left..stream.random_range(left + 1..=width),
        };

        let places = area
            .rows
            .clone()
            .flat_map(|y| area.columns.clone().map(move |x| (y as usize, x as usize)));
        let decoded =
            Vec::from_iter(places.flat_map(|(y, x)| rgb(format, &bytes[y * (row + gap)..], x)));
        let from = Shape::new(area.rows.len() as u32, area.columns.len() as u32, 3);
        let frame = Frame::new(&bytes, format, height, width).with_stride(row + gap).cropped(area);
        for to in [1, 3].map(|channels| Shape::new(rows, columns, channels)) {
            let [mut found, mut expected] = [0; 2].map(|_| vec![9; to.values()]);
            let (ours, theirs): (fn(&_, &mut _, _) -> _, fn(&_, _, &mut _, _) -> _) =
                if seed % 2 == 0 {
                    (Frame::resize, resize)
                } else {
                    (Frame::resize_padded, resize_padded)
                };
            ours(&frame, &mut found[..], to).unwrap();
            theirs(&decoded[..], from, &mut expected[..], to).unwrap();
            let slack = if is_yuv(format) { 2 } else { 0 };
            assert!(
                found.iter().zip(&expected).all(|(a, b)| a.abs_diff(*b) <= slack),
                "{format:?}: {found:?} {expected:?}"
            );
        }
    }
}

#[test]
fn red_and_white_are_red_and_white_in_every_colour_format() {
    let pairs: [(PixelFormat, &[u8], &[u8]); 8] = [
        (Rgb888, &[255, 0, 0, 255, 0, 0], &[255; 6]),
        (Bgr888, &[0, 0, 255, 0, 0, 255], &[255; 6]),
        (Rgb565Le, &[0, 0xF8, 0, 0xF8], &[255; 4]),
        (Rgb565Be, &[0xF8, 0, 0xF8, 0], &[255; 4]),
        (Yuyv, &[81, 90, 81, 240], &[235, 128, 235, 128]),
        (Uyvy, &[90, 81, 240, 81], &[128, 235, 128, 235]),
        (YuyvFull, &[76, 85, 76, 255], &[255, 128, 255, 128]),
        (UyvyFull, &[85, 76, 255, 76], &[128, 255, 128, 255]),
    ];
    for (format, red, white) in pairs {
        let (bytes, mut found) = ([red, white].concat(), [9; 6]);
        Frame::new(&bytes, format, 1, 4).resize(&mut found, Shape::new(1, 2, 3)).unwrap();
        // Neither range of YUV has a code for exactly 255 of red.
        assert_eq!(
            found,
            [if is_yuv(format) { 254 } else { 255 }, 0, 0, 255, 255, 255],
            "{format:?}"
        );
    }
}

#[test]
fn a_centred_frame_keeps_the_inputs_aspect_ratio() {
    let (bytes, mut found, to) =
        ([0, 0, 10, 20, 0, 0, 0, 0, 30, 40, 0, 0], [0; 4], Shape::new(2, 2, 1));
    Frame::new(&bytes, Grey, 2, 6).centred(to).resize(&mut found, to).unwrap();
    assert_eq!(found, [10, 20, 30, 40]);
}

#[test]
fn a_frame_whose_sizes_do_not_fit_is_an_error_that_names_them() {
    let frame = |format, height, width| Frame::new(&[0; 24], format, height, width);
    let crop = |rows, columns| frame(Grey, 4, 6).cropped(Area { rows, columns });
    let cases = [
        (frame(Rgb565Be, 4, 6), Error::ImageSize { expected: 48, found: 24 }),
        (frame(Grey, 4, 3), Error::ImageSize { expected: 12, found: 24 }),
        (frame(Yuyv, 3, 3).with_stride(9), Error::ImageSize { expected: 26, found: 24 }),
        (frame(Rgb888, 2, 4).with_stride(4), Error::BadStride { needed: 12, found: 4 }),
        (
            frame(Grey, 9, 2).with_stride(usize::MAX),
            Error::ImageSize { expected: u32::MAX, found: 24 },
        ),
        (frame(Grey, 0, 6), Error::ResizeShapes),
        (frame(Grey, 1, u32::MAX).centred(Shape::new(0, 0, 0)), Error::ResizeShapes),
        (crop(0..5, 0..6), Error::BadCrop),
        (crop(1..1, 0..6), Error::BadCrop),
    ];
    for (frame, error) in cases {
        assert_eq!(frame.resize(&mut [0; 4], Shape::new(2, 2, 1)), Err(error));
    }
}
