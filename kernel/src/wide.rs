//! 64-bit arithmetic for 32-bit cores, in less code or time than the compiler's own.

/// `dividend / divisor`, for a divisor from 1 to 2⁶³.
#[cfg_attr(target_pointer_width = "32", inline(never))]
#[cfg_attr(not(target_pointer_width = "32"), inline(always))]
pub fn divide(dividend: u64, divisor: u64) -> u64 {
    match cfg!(target_pointer_width = "32") {
        true => long_division(dividend, divisor),
        false => dividend / divisor.max(1),
    }
}

#[inline(always)]
fn long_division(dividend: u64, divisor: u64) -> u64 {
    if (dividend | divisor) >> 32 == 0 {
        return (dividend as u32 / (divisor as u32).max(1)).into();
    }
    // The dividend's bits move into the remainder, and the quotient's take their place.
    let (mut rest, mut bits, rounds) = match dividend >> 32 < divisor {
        true => (dividend >> 32, dividend << 32, 32),
        false => (0, dividend, 64),
    };
    for _ in 0..rounds {
        (rest, bits) = (rest << 1 | bits >> 63, bits << 1);
        if rest >= divisor {
            (rest, bits) = (rest - divisor, bits | 1);
        }
    }
    bits
}

/// Bits 28 to 59 of a product.
#[inline(always)]
pub fn product_over_2_28(a: i32, b: i32) -> i32 {
    match cfg!(tile = "thumb1") {
        true => product_by_halves(a, b),
        false => ((i64::from(a) * i64::from(b)) >> 28) as i32,
    }
}

/// For a core whose products have only 32 bits. No sum here overflows.
#[inline(always)]
fn product_by_halves(a: i32, b: i32) -> i32 {
    let ([a_high, a_low], [b_high, b_low]) = ([a >> 16, a & 0xFFFF], [b >> 16, b & 0xFFFF]);
    let first = a_high * b_low + ((a_low as u32 * b_low as u32) >> 16) as i32;
    let second = a_low * b_high + (first & 0xFFFF);
    (a_high * b_high + (first >> 16)).wrapping_shl(4).wrapping_add(second >> 12)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each power of two, its neighbours, and a few scattered values.
    fn edges(bits: u32) -> impl Iterator<Item = u64> + Clone {
        let near =
            |power: u32| [-1, 0, 1].map(move |step| (1u64 << power).wrapping_add_signed(step));
        let scattered =
            (1..40u64).map(move |i| i.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> (64 - bits));
        (0..bits).flat_map(near).chain(scattered).chain([u64::MAX >> (64 - bits)])
    }

    #[test]
    fn long_division_is_division() {
        for divisor in edges(63).chain(edges(30)).filter(|&divisor| divisor > 0) {
            for dividend in edges(64) {
                assert_eq!(long_division(dividend, divisor), dividend / divisor);
            }
        }
    }

    #[test]
    fn a_product_by_halves_is_the_wide_product() {
        let values = edges(32).flat_map(|value| [value as i32, (value as i32).wrapping_neg()]);
        for (a, b) in values.clone().flat_map(|a| values.clone().map(move |b| (a, b))) {
            assert_eq!(product_by_halves(a, b), ((i64::from(a) * i64::from(b)) >> 28) as i32);
        }
    }
}
