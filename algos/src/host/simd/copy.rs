//! Copies. Both sides of each must be valid for `len` bytes, and must not overlap.

use std::ptr::copy_nonoverlapping;

/// Spares the call to `memcpy` for the sizes where latency is everything.
#[inline]
pub unsafe fn cached(to: *mut u8, from: *const u8, len: usize) {
    /// Two moves, which may overlap, cover any length from `N` to twice that.
    #[inline(always)]
    unsafe fn ends<const N: usize>(to: *mut u8, from: *const u8, len: usize) {
        // SAFETY: `len` is at least `N`.
        unsafe {
            copy_nonoverlapping(from, to, N);
            copy_nonoverlapping(from.add(len - N), to.add(len - N), N);
        }
    }
    // SAFETY: the caller's promise.
    unsafe {
        match len {
            4..=8 => ends::<4>(to, from, len),
            9..=16 => ends::<8>(to, from, len),
            17..=32 => ends::<16>(to, from, len),
            33..=64 => ends::<32>(to, from, len),
            _ => copy_nonoverlapping(from, to, len),
        }
    }
}

/// Follow it with [`fence_streaming`] before the bytes are used.
#[cfg(target_arch = "x86_64")]
pub unsafe fn streaming(to: *mut u8, from: *const u8, len: usize) {
    use std::arch::x86_64::*;

    macro_rules! lines {
        ($name:ident, $feature:literal, $vector:ty, $stream:ident) => {
            #[target_feature(enable = $feature)]
            unsafe fn $name(to: *mut u8, from: *const u8, len: usize) {
                let (to, from) = (to.cast::<$vector>(), from.cast::<$vector>());
                for index in 0..len / size_of::<$vector>() {
                    // SAFETY: in bounds, and `to` is aligned.
                    unsafe { $stream(to.add(index), from.add(index).read_unaligned()) };
                }
            }
        };
    }
    lines!(avx512, "avx512f", __m512i, _mm512_stream_si512);
    lines!(avx, "avx", __m256i, _mm256_stream_si256);
    lines!(sse, "sse2", __m128i, _mm_stream_si128);

    let lines = if is_x86_feature_detected!("avx512f") {
        avx512
    } else if is_x86_feature_detected!("avx") {
        avx
    } else {
        sse
    };
    let head = (to.addr().wrapping_neg() % 64).min(len);
    let tail = head + (len - head) / 64 * 64;
    // SAFETY: the three parts make up the range, the middle one is whole aligned lines, and the
    // CPU has the instructions.
    unsafe {
        copy_nonoverlapping(from, to, head);
        lines(to.add(head), from.add(head), tail - head);
        copy_nonoverlapping(from.add(tail), to.add(tail), len - tail);
    }
}

/// Arm cores notice a run of whole-line writes and stream it by themselves.
#[cfg(not(target_arch = "x86_64"))]
pub unsafe fn streaming(to: *mut u8, from: *const u8, len: usize) {
    // SAFETY: the caller's promise.
    unsafe { copy_nonoverlapping(from, to, len) }
}

pub fn is_amd() -> bool {
    // No other maker has this extension.
    #[cfg(target_arch = "x86_64")]
    return is_x86_feature_detected!("sse4a");
    #[cfg(not(target_arch = "x86_64"))]
    false
}

/// Starts to fetch a cache line.
#[inline]
pub fn prefetch(_address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 has SSE, and any address will do.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(_address.cast());
    }
}

#[inline]
pub fn fence_streaming() {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 has SSE.
    unsafe {
        std::arch::x86_64::_mm_sfence();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn copies_touch_exactly_their_range_at_any_length_and_alignment() {
        let source: Vec<u8> = (1..=255).collect();
        for copy in [cached, streaming] {
            for (offset, len) in (0..64).step_by(7).flat_map(|o| (0..200).map(move |n| (o, n))) {
                let (mut got, mut expected) = ([0; 300], [0; 300]);
                expected[offset..offset + len].copy_from_slice(&source[..len]);
                // SAFETY: both buffers are long enough.
                unsafe { copy(got[offset..].as_mut_ptr(), source.as_ptr(), len) };
                fence_streaming();
                assert_eq!(got, expected);
            }
        }
    }
}
