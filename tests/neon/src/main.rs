//! Runs models on images that QEMU has loaded, and prints a checksum of all layers for each image.
//!
//! The input is a series of models, each followed by eight images and padded to 4 bytes.

#![no_std]
#![no_main]

use core::arch::{asm, global_asm};
use core::slice;

use retinula_kernel::Model;
use retinula_kernel::format::CRC;

const INPUT: usize = 0x4100_0000;
const SCRATCH: usize = 0x4400_0000;
const UART: *mut u8 = 0x0900_0000 as *mut u8;

// The stack lies below the input. CPACR turns on NEON.
global_asm!(
    ".globl _start", "_start:",
    "mov x0, #{stack}", "mov sp, x0", "mov x0, #(3 << 20)", "msr cpacr_el1, x0", "isb", "b {main}",
    stack = const INPUT,
    main = sym main,
);

extern "C" fn main() -> ! {
    // SAFETY: both ranges are RAM that nothing else uses.
    let (mut input, scratch) = unsafe {
        let length = SCRATCH - INPUT;
        (
            slice::from_raw_parts(INPUT as *const u8, length),
            slice::from_raw_parts_mut(SCRATCH as *mut u8, length),
        )
    };
    while let Ok(model) = Model::open(input) {
        let (images, pixels) =
            (&input[model.header().file_bytes as usize..], model.input().values());
        for image in images.chunks(pixels).take(8) {
            let (mut digest, scratch) =
                (CRC.digest(), &mut scratch[1..=model.fastest_scratch_bytes()]);
            model.trace(image, scratch, &mut |output| digest.update(output)).unwrap();
            print(digest.finalize());
        }
        print(model.fastest_scratch_bytes() as u32);
        input = &images[8 * pixels..];
    }
    quit()
}

fn print(value: u32) {
    let digits =
        (0..8).rev().map(|place| b"0123456789abcdef"[(value >> (4 * place)) as usize % 16]);
    // SAFETY: this is the data register of the machine's UART.
    digits.chain([b'\n']).for_each(|byte| unsafe { UART.write_volatile(byte) });
}

fn quit() -> ! {
    // SAFETY: this asks the machine to turn off.
    unsafe { asm!("hvc #0", in("x0") 0x8400_0008u64, options(noreturn)) }
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    quit()
}
