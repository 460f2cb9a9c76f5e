//! The reduction kernels: one loop, compiled for each type, reduction and instruction set.

use collscope_model::{DType, ReduceOp};

#[cfg(target_arch = "x86_64")]
use super::number::NativeF16;
use super::number::{Number, Stored, each_lane};
use crate::{BF16, F16};

/// Takes the outputs, the sources, their length in bytes, and what an average divides by.
type Kernel = unsafe fn(Outputs, &[*const u8], usize, u8);

/// Where the result goes, and where a copy of it does unless that is null.
type Outputs = (*mut u8, *mut u8);

const SUM: u8 = ReduceOp::Sum.code();
const PROD: u8 = ReduceOp::Prod.code();
const MAX: u8 = ReduceOp::Max.code();
const MIN: u8 = ReduceOp::Min.code();
const AVG: u8 = ReduceOp::Avg.code();

/// The kernel for one type and reduction.
#[derive(Clone, Copy)]
pub struct Reducer {
    kernel: Kernel,
    divisor: u8,
}

impl Reducer {
    /// `ranks` is what an average divides by. `None` if the type has no arithmetic here.
    #[inline]
    pub fn new(dtype: DType, reduction: ReduceOp, ranks: usize) -> Option<Self> {
        Self::with(Isa::best(), dtype, reduction, ranks)
    }

    #[inline]
    fn with(isa: Isa, dtype: DType, reduction: ReduceOp, ranks: usize) -> Option<Self> {
        let kernels = KERNELS[isa as usize][dtype as usize].as_ref()?;
        Some(Self { kernel: *kernels.get(reduction as usize)?, divisor: ranks as u8 })
    }

    /// For a result that more will be added to: an average is still a sum.
    pub fn partial(self) -> Self {
        Self { divisor: 1, ..self }
    }

    /// # Safety
    ///
    /// All must be valid for `bytes`. A source may be an output, but not otherwise overlap it.
    #[inline]
    pub(super) unsafe fn run(self, outputs: Outputs, sources: &[*const u8], bytes: usize) {
        // SAFETY: the caller's promise, and the kernel was chosen for this CPU.
        unsafe { (self.kernel)(outputs, sources, bytes, self.divisor) }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
enum Isa {
    /// SSE2 or NEON.
    Baseline,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "x86_64")]
    Avx512,
}

impl Isa {
    #[inline]
    fn best() -> Self {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx512bw") && is_x86_feature_detected!("avx512vl") {
            return Self::Avx512;
        } else if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c") {
            return Self::Avx2;
        }
        Self::Baseline
    }
}

/// For each dtype's code, a kernel for each reduction's code.
type Table = [Option<[Kernel; 5]>; 64];

macro_rules! table {
    ($half:ident $(, $feature:literal)?) => {{
        $(#[target_feature(enable = $feature)])?
        unsafe fn kernel<T: Stored, const OP: u8, const LANES: usize>(
            outputs: Outputs,
            sources: &[*const u8],
            bytes: usize,
            divisor: u8,
        ) {
            // SAFETY: the caller's promise.
            unsafe { reduce::<T, OP, LANES>(outputs, sources, bytes / size_of::<T>(), divisor) }
        }
        // Lanes make a cache line, or for a half type the line of f32 that it widens to.
        table!(@fill I8 i8 64, U8 u8 64, I16 i16 32, I32 i32 16, U32 u32 16, I64 i64 8, U64 u64 8,
            F16 $half 16, BF16 BF16 16, F32 f32 16, F64 f64 8)
    }};
    (@fill $($dtype:ident $type:ident $lanes:literal),+) => {{
        let mut table: Table = [None; 64];
        $(table[DType::$dtype as usize] = Some([
            kernel::<$type, SUM, $lanes>,
            kernel::<$type, PROD, $lanes>,
            kernel::<$type, MAX, $lanes>,
            kernel::<$type, MIN, $lanes>,
            kernel::<$type, AVG, $lanes>,
        ]);)+
        table
    }};
}

static KERNELS: &[Table] = &[
    table!(F16),
    #[cfg(target_arch = "x86_64")]
    table!(NativeF16, "avx2,f16c"),
    #[cfg(target_arch = "x86_64")]
    table!(NativeF16, "avx512bw,avx512vl"),
];

#[inline(always)]
unsafe fn reduce<T: Stored, const OP: u8, const LANES: usize>(
    outputs: Outputs,
    sources: &[*const u8],
    count: usize,
    divisor: u8,
) {
    let whole = count - count % LANES;
    // SAFETY: the ranges make up the count.
    unsafe {
        match *sources {
            // With a fixed number of sources, their addresses stay in registers.
            [a, b] => blocks::<T, OP, LANES>(outputs, &[a, b], 0, whole, divisor),
            _ => blocks::<T, OP, LANES>(outputs, sources, 0, whole, divisor),
        }
        blocks::<T, OP, 1>(outputs, sources, whole, count, divisor);
    }
}

/// Reduces elements `at..end`. It reads all of a block before it writes any, for calls in place.
#[inline(always)]
unsafe fn blocks<T: Stored, const OP: u8, const LANES: usize>(
    outputs: Outputs,
    sources: &[*const u8],
    mut at: usize,
    end: usize,
    divisor: u8,
) {
    let [first, rest @ ..] = sources else { return };
    while at < end {
        // SAFETY: the block is within the count.
        let block = unsafe { first.cast::<T>().add(at).cast::<[T; LANES]>().read_unaligned() };
        let mut total = T::widen_all(block);
        for source in rest {
            // SAFETY: as above.
            let block = unsafe { source.cast::<T>().add(at).cast::<[T; LANES]>().read_unaligned() };
            let block = T::widen_all(block);
            each_lane!(lane => total[lane] = combine::<_, OP>(total[lane], block[lane]));
        }
        if OP == AVG {
            each_lane!(lane => total[lane] = total[lane].divided_by(divisor));
        }
        let block = T::narrow_all(total);
        // SAFETY: as above.
        unsafe {
            outputs.0.cast::<T>().add(at).cast::<[T; LANES]>().write_unaligned(block);
            if !outputs.1.is_null() {
                outputs.1.cast::<T>().add(at).cast::<[T; LANES]>().write_unaligned(block);
            }
        }
        at += LANES;
        // The lanes are the vector. This keeps the compiler from also vectorizing across blocks,
        // which it does with gathers and scatters.
        std::hint::black_box(());
    }
}

#[inline(always)]
fn combine<N: Number, const OP: u8>(a: N, b: N) -> N {
    match OP {
        SUM | AVG => a.sum(b),
        PROD => a.prod(b),
        MAX => a.greatest(b),
        _ => a.least(b),
    }
}

#[cfg(all(test, target_arch = "x86_64"))]
mod tests {
    use super::*;

    #[test]
    fn every_instruction_set_gives_the_same_bits() {
        // No byte of all ones or near it, so no NaN, whose payload may depend on operand order.
        let data: Vec<u8> =
            (0..1000u32).map(|n| (n * n / 7 % 67) as u8 | (n as u8 & 128)).collect();
        let sources = [1, 300, 603].map(|offset| data[offset..].as_ptr());
        for (&dtype, &op) in
            DType::ALL.iter().flat_map(|d| ReduceOp::ALL.iter().map(move |r| (d, r)))
        {
            let run = |isa, ranks| {
                let mut output = [0; 216];
                // SAFETY: all are long enough, and the CPU has the instructions.
                unsafe {
                    Reducer::with(isa, dtype, op, ranks)?.run(
                        (output.as_mut_ptr(), std::ptr::null_mut()),
                        &sources[..ranks],
                        216,
                    )
                };
                Some(output)
            };
            for isa in [Isa::Avx2, Isa::Avx512].into_iter().filter(|&isa| isa <= Isa::best()) {
                for ranks in 1..=3 {
                    assert_eq!(run(isa, ranks), run(Isa::Baseline, ranks), "{isa:?} {dtype} {op}");
                }
            }
        }
    }
}
