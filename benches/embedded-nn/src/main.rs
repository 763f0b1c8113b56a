//! Prints the instructions that `embedded-nn` takes for each case of `chip_cases.rs`, one case a line.
//!
//! The first count is with the layer's shape and offsets known only at run time, as they are to
//! Retinula. For the second they are constants, and the compiler builds the layer for them alone.

#![no_std]
#![no_main]

use core::fmt::{self, Write};
use core::hint::black_box;

use embedded_nn::{
    Activation, ConvParams, Dims, FcParams, Padding2D, PerTensorQuantParams, PoolParams, Tile,
    convolve_s8, fully_connected_s8, max_pool_s8,
};

/// Height and width, and channels, of the input; the size and number of the filters; and the pool.
/// A dense layer's filters are as large as its input.
const CASES: [[i32; 5]; 5] = [
    [28, 1, 28, 256, 1],
    [32, 3, 32, 64, 1],
    [28, 1, 7, 24, 3],
    [32, 3, 6, 64, 3],
    [7, 24, 3, 64, 1],
];

struct Buffers {
    input: [i8; 3072],
    weights: [i8; 200_704],
    bias: [i32; 256],
    map: [i8; 46_656],
    pooled: [i8; 5184],
}

#[riscv_rt::entry]
fn main() -> ! {
    let mut state = 1u32;
    let mut random = |_| {
        state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        (state >> 24) as i8
    };
    let (input, weights) = (core::array::from_fn(&mut random), core::array::from_fn(&mut random));
    let mut buffers = Buffers { input, weights, bias: [0; _], map: [0; _], pooled: [0; _] };
    for (case, constant) in
        CASES.into_iter().zip([fixed::<0>, fixed::<1>, fixed::<2>, fixed::<3>, fixed::<4>])
    {
        let general =
            count(&mut buffers, |buffers| layer(black_box(case), black_box([0; 2]), buffers));
        let _ = writeln!(Uart, "{general} {}", count(&mut buffers, constant));
    }
    quit(0x5555)
}

#[inline(never)]
fn fixed<const CASE: usize>(buffers: &mut Buffers) {
    layer(CASES[CASE], [0; 2], buffers);
}

/// One scale for all channels, and no offsets, are its quickest settings.
#[inline(always)]
fn layer(
    [side, channels, size, filters, pool]: [i32; 5],
    offsets: [i32; 2],
    buffers: &mut Buffers,
) {
    let Buffers { input, weights, bias, map, pooled } = buffers;
    let ([input_offset, filter_offset], output_offset) = (offsets, 0);
    let (scale, activation) = (PerTensorQuantParams::new(1 << 30, -9), Activation::new(0, 127));
    let (image, positions) = (Dims::new(1, side, side, channels), side - size + 1);
    let (full, padding) = (Dims::new(1, positions, positions, filters), Padding2D::new(0, 0, 0, 0));
    if size == side {
        let (keys, depth) = (
            FcParams { input_offset, filter_offset, output_offset, activation },
            side * side * channels,
        );
        let matrix = Dims::new(depth, 1, 1, filters);
        return fully_connected_s8(
            &keys,
            &scale,
            &image,
            input,
            &matrix,
            weights,
            Some(bias),
            &full,
            map,
        )
        .unwrap();
    }
    let (stride, dilation, window) =
        (Tile::new(1, 1), Tile::new(1, 1), Dims::new(filters, size, size, channels));
    let keys = ConvParams { input_offset, output_offset, stride, padding, dilation, activation };
    convolve_s8(&keys, &scale, &image, input, &window, weights, Some(bias), &full, map).unwrap();
    if pool > 1 {
        let (block, blocks) =
            (Tile::new(pool, pool), Dims::new(1, positions / pool, positions / pool, filters));
        max_pool_s8(
            &PoolParams { stride: block, padding, activation },
            &block,
            &full,
            map,
            &blocks,
            pooled,
        )
        .unwrap();
    }
}

fn count(buffers: &mut Buffers, work: impl FnOnce(&mut Buffers)) -> u32 {
    let retired = || {
        let count: u32;
        // SAFETY: this only reads a counter.
        unsafe { core::arch::asm!("csrr {}, minstret", out(reg) count) };
        count
    };
    let start = retired();
    work(black_box(buffers));
    black_box(buffers);
    retired() - start
}

struct Uart;

impl Write for Uart {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        // SAFETY: this is the data register of the machine's UART.
        text.bytes().for_each(|byte| unsafe { (0x1000_0000 as *mut u8).write_volatile(byte) });
        Ok(())
    }
}

/// Stops QEMU, with success for 0x5555.
fn quit(code: u32) -> ! {
    loop {
        // SAFETY: this is the machine's test device.
        unsafe { (0x10_0000 as *mut u32).write_volatile(code) };
    }
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    quit(0x1_3333)
}
