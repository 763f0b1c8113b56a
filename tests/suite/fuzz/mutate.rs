//! Random changes to bytes.

use rand::RngExt;
use rand::seq::IndexedRandom;

use crate::support::Stream;

pub fn one_in(count: u32, stream: &mut Stream) -> bool {
    stream.random_ratio(1, count)
}

pub fn pick<'a, T>(choices: &'a [T], stream: &mut Stream) -> &'a T {
    choices.choose(stream).unwrap()
}

/// A number that is likelier than most to lie on the wrong side of a check.
pub fn awkward(old: u32, stream: &mut Stream) -> u32 {
    let near =
        |centre: u32, stream: &mut Stream| centre.wrapping_add_signed(stream.random_range(-2..=2));
    match stream.random_range(0..8) {
        0 | 1 => stream.random_range(0..10),
        2 | 3 => near(old, stream),
        4 => near(1 << stream.random_range(0..32), stream),
        5 => {
            near(*pick(&[0, 1 << 31, f32::INFINITY.to_bits(), f32::MAX.to_bits()], stream), stream)
        }
        6 => old ^ 1 << stream.random_range(0..32),
        _ => stream.random::<u32>() >> stream.random_range(0..32),
    }
}

/// Makes one change or more, most of them to the first `header` bytes.
pub fn mutate(bytes: &mut Vec<u8>, header: usize, stream: &mut Stream) {
    loop {
        let reach = if one_in(4, stream) { bytes.len() } else { header.min(bytes.len()) };
        let at = stream.random_range(0..reach.max(1));
        let run = at..bytes.len().min(at + (1 << stream.random_range(0..10)));
        match stream.random_range(0..16) {
            0 => drop(bytes.drain(run)),
            1 => drop(bytes.splice(at..at, bytes[run].to_vec())),
            2 => bytes.resize(stream.random_range(0..bytes.len() + 9), stream.random()),
            3 => stream.fill(&mut bytes[run]),
            4 | 5 => bytes[run].fill(*pick(&[0, 1, 0x7F, 0x80, 0xFF], stream)),
            6..9 => {
                if let Some(byte) = bytes.get_mut(at) {
                    *byte = awkward((*byte).into(), stream) as u8;
                }
            }
            _ => {
                if let Some(word) = bytes[at / 4 * 4..].first_chunk_mut() {
                    *word = awkward(u32::from_le_bytes(*word), stream).to_le_bytes();
                }
            }
        }
        if !one_in(3, stream) {
            return;
        }
    }
}

/// Writes the word at `offset`, if there is room for it.
pub fn set(bytes: &mut [u8], offset: usize, value: usize) {
    if let Some(word) = bytes.get_mut(offset..offset + 4) {
        word.copy_from_slice(&(value as u32).to_le_bytes());
    }
}
