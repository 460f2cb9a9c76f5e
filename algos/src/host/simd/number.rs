//! The arithmetic of each element type, without branches so that loops over it vectorize.

use crate::{BF16, F16};

/// Iterators would make a debug build several times slower.
macro_rules! each_lane {
    ($lane:ident => $statement:expr) => {
        let mut $lane = 0;
        while $lane < LANES {
            $statement;
            $lane += 1;
        }
    };
}
pub(super) use each_lane;

/// What a reduction accumulates in.
pub trait Number: Copy {
    fn sum(self, other: Self) -> Self;
    fn prod(self, other: Self) -> Self;
    fn least(self, other: Self) -> Self;
    fn greatest(self, other: Self) -> Self;
    fn divided_by(self, ranks: u8) -> Self;
}

/// What a buffer holds.
pub trait Stored: Copy + Default {
    type Wide: Number + Default;
    fn widen(self) -> Self::Wide;
    fn narrow(wide: Self::Wide) -> Self;

    #[inline(always)]
    fn widen_all<const LANES: usize>(block: [Self; LANES]) -> [Self::Wide; LANES] {
        let mut wide = [Self::Wide::default(); LANES];
        each_lane!(lane => wide[lane] = block[lane].widen());
        wide
    }

    #[inline(always)]
    fn narrow_all<const LANES: usize>(wide: [Self::Wide; LANES]) -> [Self; LANES] {
        let mut block = [Self::default(); LANES];
        each_lane!(lane => block[lane] = Self::narrow(wide[lane]));
        block
    }
}

macro_rules! numbers {
    ($($type:ty),+: |$a:ident, $b:ident| $sum:expr, $prod:expr, $least:expr, $greatest:expr) => {$(
        impl Number for $type {
            numbers!(@method sum $a $b $sum);
            numbers!(@method prod $a $b $prod);
            numbers!(@method least $a $b $least);
            numbers!(@method greatest $a $b $greatest);

            #[inline(always)]
            fn divided_by(self, ranks: u8) -> Self {
                self / ranks as Self
            }
        }

        impl Stored for $type {
            type Wide = Self;

            #[inline(always)]
            fn widen(self) -> Self {
                self
            }

            #[inline(always)]
            fn narrow(wide: Self) -> Self {
                wide
            }
        }
    )+};
    (@method $name:ident $a:ident $b:ident $body:expr) => {
        #[inline(always)]
        fn $name(self, $b: Self) -> Self {
            let $a = self;
            $body
        }
    };
}

numbers!(i8, u8, i16, i32, u32, i64, u64: |a, b|
    a.wrapping_add(b), a.wrapping_mul(b), a.min(b), a.max(b));

// A NaN wins a comparison, so that a reduction never hides one.
numbers!(f32, f64: |a, b|
    a + b, a * b, if (a < b) | a.is_nan() { a } else { b }, if (a > b) | a.is_nan() { a } else { b });

// The `half` crate's conversions branch, or test for CPU features, on every element.
impl Stored for BF16 {
    type Wide = f32;

    #[inline(always)]
    fn widen(self) -> f32 {
        f32::from_bits(u32::from(self.to_bits()) << 16)
    }

    #[inline(always)]
    fn narrow(wide: f32) -> Self {
        let bits = wide.to_bits();
        let to_even = bits.wrapping_add(0x7fff + (bits >> 16 & 1));
        Self::from_bits((if wide.is_nan() { bits | 0x40_0000 } else { to_even } >> 16) as u16)
    }
}

/// The difference between the exponent biases of f32 and f16, in place in an f32.
const REBIAS: u32 = (127 - 15) << 23;
/// The last bit of this number is worth as much as that of a subnormal f16.
const SUBNORMAL_GRID: f32 = 0.5;

impl Stored for F16 {
    type Wide = f32;

    #[inline(always)]
    fn widen(self) -> f32 {
        let bits = u32::from(self.to_bits());
        let (sign, magnitude) = ((bits & 0x8000) << 16, bits & 0x7fff);
        let subnormal = f32::from_bits(SUBNORMAL_GRID.to_bits() | magnitude) - SUBNORMAL_GRID;
        let normal = (magnitude << 13) + if magnitude >= 0x7c00 { 2 * REBIAS } else { REBIAS };
        f32::from_bits(sign | if magnitude < 0x400 { subnormal.to_bits() } else { normal })
    }

    #[inline(always)]
    fn narrow(wide: f32) -> Self {
        let (sign, magnitude) = (wide.to_bits() >> 16 & 0x8000, wide.abs().to_bits());
        let subnormal =
            (wide.abs() + SUBNORMAL_GRID).to_bits().wrapping_sub(SUBNORMAL_GRID.to_bits());
        let to_even = magnitude.wrapping_sub(REBIAS).wrapping_add(0xfff + (magnitude >> 13 & 1));
        let normal = (to_even >> 13).min(0x7c00);
        let number = if magnitude < REBIAS + (1 << 23) { subnormal } else { normal };
        Self::from_bits((sign | if wide.is_nan() { 0x7e00 } else { number }) as u16)
    }
}

/// An `F16` that the CPU converts. Only kernels that require the F16C extension may use it.
#[cfg(target_arch = "x86_64")]
#[derive(Clone, Copy, Default)]
#[repr(transparent)]
pub struct NativeF16(F16);

#[cfg(target_arch = "x86_64")]
impl Stored for NativeF16 {
    type Wide = f32;

    #[inline(always)]
    fn widen(self) -> f32 {
        self.0.widen()
    }

    #[inline(always)]
    fn narrow(wide: f32) -> Self {
        Self(F16::narrow(wide))
    }

    #[inline(always)]
    fn widen_all<const LANES: usize>(block: [Self; LANES]) -> [f32; LANES] {
        use std::arch::x86_64::*;
        let mut wide = [0.0; LANES];
        each_lane!(lane => if lane >= LANES / 8 * 8 {
            wide[lane] = block[lane].widen();
        } else if lane % 8 == 0 {
            let (from, to) = (block[lane..].as_ptr().cast(), wide[lane..].as_mut_ptr());
            // SAFETY: both have eight more lanes, and the CPU has the instructions.
            unsafe { _mm256_storeu_ps(to, _mm256_cvtph_ps(_mm_loadu_si128(from))) };
        });
        wide
    }

    #[inline(always)]
    fn narrow_all<const LANES: usize>(wide: [f32; LANES]) -> [Self; LANES] {
        use std::arch::x86_64::*;
        const TO_EVEN: i32 = _MM_FROUND_TO_NEAREST_INT;
        let mut block = [Self::default(); LANES];
        each_lane!(lane => if lane >= LANES / 8 * 8 {
            block[lane] = Self::narrow(wide[lane]);
        } else if lane % 8 == 0 {
            let (from, to) = (wide[lane..].as_ptr(), block[lane..].as_mut_ptr().cast());
            // SAFETY: both have eight more lanes, and the CPU has the instructions.
            unsafe { _mm_storeu_si128(to, _mm256_cvtps_ph::<TO_EVEN>(_mm256_loadu_ps(from))) };
        });
        block
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn same(a: f32, b: f32) -> bool {
        a.to_bits() == b.to_bits() || (a.is_nan() && b.is_nan())
    }

    #[test]
    fn half_conversions_agree_with_the_half_crate() {
        for bits in 0..=u16::MAX {
            let (f16, bf16) = (F16::from_bits(bits), BF16::from_bits(bits));
            assert!(same(f16.widen(), f16.to_f32()) && same(bf16.widen(), bf16.to_f32()));
            // Each value, the ties between neighbours, and the numbers beside those.
            let next = F16::from_bits(bits.wrapping_add(1)).to_f32();
            let bf16_tie = f32::from_bits(u32::from(bits) << 16 | 0x8000);
            for tie in [f16.to_f32(), bf16.to_f32(), (f16.to_f32() + next) / 2.0, bf16_tie, 65520.0]
            {
                for x in [tie.next_down(), tie, tie.next_up()] {
                    assert!(same(F16::narrow(x).to_f32(), F16::from_f32(x).to_f32()), "{x}");
                    assert!(same(BF16::narrow(x).to_f32(), BF16::from_f32(x).to_f32()), "{x}");
                }
            }
        }
    }
}
