//! Loops compiled for the CPU's widest vectors, chosen at run time.

use std::sync::LazyLock;

pub static ARCH: LazyLock<pulp::Arch> = LazyLock::new(pulp::Arch::new);

/// Adding this to a float leaves the nearest whole number in the mantissa's low bits.
pub const ROUNDER: f32 = 1.5 * (1 << 23) as f32;

/// Numbers that start on a cache line, so that no whole vector straddles two.
pub type Buffer<T> = aligned_vec::AVec<T, aligned_vec::ConstAlign<64>>;

/// A [`Buffer`] of zeros.
pub fn zeros<T: Copy + Default>(length: usize) -> Buffer<T> {
    let mut buffer = Buffer::new(0);
    buffer.resize(length, T::default());
    buffer
}

/// Calls `work`, which must be marked `#[inline(always)]` to gain anything.
#[inline(always)]
pub fn vectorize<R>(work: impl FnOnce() -> R) -> R {
    ARCH.dispatch(work)
}

/// Evaluates an expression, compiled for the widest vector type, with `$simd` bound to its token.
macro_rules! with_simd {
    (|$simd:ident| $work:expr) => {
        match *$crate::math::simd::ARCH {
            #[cfg(target_arch = "x86_64")]
            pulp::Arch::V4($simd) => pulp::Simd::vectorize(
                $simd,
                #[inline(always)]
                || $work,
            ),
            #[cfg(target_arch = "x86_64")]
            pulp::Arch::V3($simd) => pulp::Simd::vectorize(
                $simd,
                #[inline(always)]
                || $work,
            ),
            #[cfg(target_arch = "aarch64")]
            pulp::Arch::Neon($simd) => pulp::Simd::vectorize(
                $simd,
                #[inline(always)]
                || $work,
            ),
            _ => {
                let $simd = pulp::Scalar::new();
                $work
            }
        }
    };
}
pub(crate) use with_simd;

/// The floats in a vector of [`with_simd`].
pub fn lanes() -> usize {
    fn of<S: pulp::Simd>(_: S) -> usize {
        S::F32_LANES
    }
    with_simd!(|simd| of(simd))
}

/// Applies `change` to each value and its partner.
#[inline(always)]
pub fn update<A, B: Copy>(values: &mut [A], partners: &[B], change: impl Fn(&mut A, B)) {
    vectorize(
        #[inline(always)]
        || {
            for (value, &partner) in values.iter_mut().zip(partners) {
                change(value, partner);
            }
        },
    );
}

/// Replaces each value with its image under `change`.
#[inline(always)]
pub fn change(values: &mut [f32], change: impl Fn(f32) -> f32) {
    vectorize(
        #[inline(always)]
        move || {
            for value in values {
                *value = change(*value);
            }
        },
    );
}

/// The largest magnitude, or NaN if there is one.
pub fn largest(values: &[f32]) -> f32 {
    vectorize(
        #[inline(always)]
        || {
            let mut largest = 0;
            for value in values {
                largest = value.abs().to_bits().max(largest);
            }
            f32::from_bits(largest)
        },
    )
}

/// `e^x` to a relative error of 4e-7 for `|x| <= 87`, beyond which `x` is clamped. Unlike the
/// standard library's, it vectorizes.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    // ln 2 in two parts, of which the first has few enough bits to multiply exactly.
    const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];

    let x = x.clamp(-87.0, 87.0);
    let shifted = x * std::f32::consts::LOG2_E + ROUNDER;
    let doublings = shifted - ROUNDER;
    let r = x - doublings * LN_2[0] - doublings * LN_2[1];
    let series = 1.0 / 24.0 + r * (1.0 / 120.0 + r * (1.0 / 720.0));
    let series = 1.0 + r * (1.0 + r * (0.5 + r * (1.0 / 6.0 + r * series)));
    series * f32::from_bits(shifted.to_bits().wrapping_add(127) << 23)
}

/// The natural logarithm of a normal number above zero, to a relative error of 4e-7. It vectorizes.
#[inline(always)]
pub fn ln(x: f32) -> f32 {
    // With the mantissa between √½ and √2, the series of 2 atanh converges in five terms.
    let doublings =
        x.to_bits().wrapping_sub(std::f32::consts::FRAC_1_SQRT_2.to_bits()) as i32 >> 23;
    let mantissa = f32::from_bits(x.to_bits().wrapping_sub((doublings as u32) << 23));
    let s = (mantissa - 1.0) / (mantissa + 1.0);
    let q = s * s;
    let series = 2.0 + q * (2.0 / 3.0 + q * (2.0 / 5.0 + q * (2.0 / 7.0 + q * (2.0 / 9.0))));
    s * series + doublings as f32 * std::f32::consts::LN_2
}

/// The logistic function. It stays above 1e-13, so that its products are not subnormal and slow.
#[inline(always)]
pub fn logistic(x: f32) -> f32 {
    1.0 / (1.0 + exp((-x).min(29.0)))
}

/// `ln(1 + e^x)`, to an absolute error of 2e-7 beyond that of rounding the result.
#[inline(always)]
pub fn softplus(x: f32) -> f32 {
    x.max(0.0) + ln(1.0 + exp(-x.abs()))
}

/// The sum of `term` over pairs of values, in an order that is fixed and vectorizes.
#[inline(always)]
pub fn sum_pairs(a: &[f32], b: &[f32], term: impl Fn(f32, f32) -> f32) -> f32 {
    let ((a, last_a), (b, last_b)) = (a.as_chunks::<16>(), b.as_chunks::<16>());
    let whole = vectorize(
        #[inline(always)]
        || {
            let mut sums = [0.0; 16];
            for (a, b) in a.iter().zip(b) {
                for lane in 0..16 {
                    sums[lane] += term(a[lane], b[lane]);
                }
            }
            for half in [8, 4, 2, 1] {
                for lane in 0..half {
                    sums[lane] += sums[lane + half];
                }
            }
            sums[0]
        },
    );
    whole + last_a.iter().zip(last_b).map(|(&a, &b)| term(a, b)).sum::<f32>()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exp_matches_the_standard_library() {
        for step in -87_000..=87_000 {
            let x = step as f32 / 1000.0;
            let error = (f64::from(exp(x)) / f64::from(x).exp() - 1.0).abs();
            assert!(error < 4e-7, "exp({x}) is off by {error}");
        }
    }

    #[test]
    fn ln_matches_the_standard_library() {
        for step in (-87_000..=87_000).filter(|&step| step != 0) {
            let x = (step as f32 / 1000.0).exp();
            let error = (f64::from(ln(x)) / f64::from(x).ln() - 1.0).abs();
            assert!(error < 4e-7, "ln({x}) is off by {error}");
        }
    }

    #[test]
    fn logistic_saturates_without_overflow() {
        assert_eq!([logistic(0.0), logistic(f32::MAX)], [0.5, 1.0]);
        assert!((1e-13..1e-12).contains(&logistic(f32::MIN)));
    }
}
