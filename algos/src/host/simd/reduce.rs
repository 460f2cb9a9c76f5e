//! The reduction kernels: one loop, compiled for each type, reduction and instruction set.

use collscope_trace::{DType, ReduceOp};

use super::number::{Number, Stored};
use crate::{BF16, F16};

/// Takes the output, the sources, their length in bytes, and what to divide a sum by.
type Kernel = unsafe fn(*mut u8, &[*const u8], usize, u8);

const SUM: u8 = ReduceOp::Sum.code();
const PROD: u8 = ReduceOp::Prod.code();
const MAX: u8 = ReduceOp::Max.code();
const MIN: u8 = ReduceOp::Min.code();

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
        let (op, divisor) = match reduction {
            ReduceOp::Avg => (SUM, ranks as u8),
            _ => (reduction.code(), 1),
        };
        let kernel = KERNELS[isa as usize][dtype as usize]?.get(usize::from(op)).copied()?;
        Some(Self { kernel, divisor })
    }

    /// For a result that more will be added to: an average is still a sum.
    pub fn partial(self) -> Self {
        Self { divisor: 1, ..self }
    }

    /// # Safety
    ///
    /// All must be valid for `bytes`. A source may be the output, but not otherwise overlap it.
    #[inline]
    pub(super) unsafe fn run(self, output: *mut u8, sources: &[*const u8], bytes: usize) {
        // SAFETY: the caller's promise, and the kernel was chosen for this CPU.
        unsafe { (self.kernel)(output, sources, bytes, self.divisor) }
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
        } else if is_x86_feature_detected!("avx2") {
            return Self::Avx2;
        }
        Self::Baseline
    }
}

/// For each dtype's code, a kernel for each reduction's code.
type Table = [Option<[Kernel; 4]>; 64];

macro_rules! table {
    ($($feature:literal)?) => {{
        $(#[target_feature(enable = $feature)])?
        unsafe fn kernel<T: Stored, const OP: u8, const LANES: usize>(
            output: *mut u8,
            sources: &[*const u8],
            bytes: usize,
            divisor: u8,
        ) {
            // SAFETY: the caller's promise.
            unsafe { reduce::<T, OP, LANES>(output.cast(), sources, bytes / size_of::<T>(), divisor) }
        }
        // Lanes make a cache line, or for a half type the line of f32 that it widens to.
        table!(@fill I8 i8 64, U8 u8 64, I16 i16 32, I32 i32 16, U32 u32 16, I64 i64 8, U64 u64 8,
            F16 F16 16, BF16 BF16 16, F32 f32 16, F64 f64 8)
    }};
    (@fill $($dtype:ident $type:ident $lanes:literal),+) => {{
        let mut table: Table = [None; 64];
        $(table[DType::$dtype as usize] = Some([
            kernel::<$type, SUM, $lanes>,
            kernel::<$type, PROD, $lanes>,
            kernel::<$type, MAX, $lanes>,
            kernel::<$type, MIN, $lanes>,
        ]);)+
        table
    }};
}

static KERNELS: &[Table] = &[
    table!(),
    #[cfg(target_arch = "x86_64")]
    table!("avx2"),
    #[cfg(target_arch = "x86_64")]
    table!("avx512bw,avx512vl"),
];

#[inline(always)]
unsafe fn reduce<T: Stored, const OP: u8, const LANES: usize>(
    output: *mut T,
    sources: &[*const u8],
    count: usize,
    divisor: u8,
) {
    let whole = count - count % LANES;
    // SAFETY: the ranges make up the count.
    unsafe {
        match *sources {
            // With a fixed number of sources, their addresses stay in registers.
            [a, b] => blocks::<T, OP, LANES>(output, &[a, b], 0, whole, divisor),
            _ => blocks::<T, OP, LANES>(output, sources, 0, whole, divisor),
        }
        blocks::<T, OP, 1>(output, sources, whole, count, divisor);
    }
}

/// Reduces elements `at..end`. It reads all of a block before it writes any, for calls in place.
#[inline(always)]
unsafe fn blocks<T: Stored, const OP: u8, const LANES: usize>(
    output: *mut T,
    sources: &[*const u8],
    mut at: usize,
    end: usize,
    divisor: u8,
) {
    // Iterators would make a debug build several times slower.
    macro_rules! each_lane {
        ($lane:ident => $statement:expr) => {
            let mut $lane = 0;
            while $lane < LANES {
                $statement;
                $lane += 1;
            }
        };
    }
    let [first, rest @ ..] = sources else { return };
    while at < end {
        let mut total = [T::Wide::default(); LANES];
        // SAFETY: the block is within the count.
        let mut block = unsafe { first.cast::<T>().add(at).cast::<[T; LANES]>().read_unaligned() };
        each_lane!(lane => total[lane] = block[lane].widen());
        for source in rest {
            // SAFETY: as above.
            block = unsafe { source.cast::<T>().add(at).cast::<[T; LANES]>().read_unaligned() };
            each_lane!(lane => total[lane] = combine::<_, OP>(total[lane], block[lane].widen()));
        }
        if OP == SUM && divisor > 1 {
            each_lane!(lane => total[lane] = total[lane].divided_by(divisor));
        }
        each_lane!(lane => block[lane] = T::narrow(total[lane]));
        // SAFETY: as above.
        unsafe { output.add(at).cast::<[T; LANES]>().write_unaligned(block) };
        at += LANES;
    }
}

#[inline(always)]
fn combine<N: Number, const OP: u8>(a: N, b: N) -> N {
    match OP {
        SUM => a.sum(b),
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
                        output.as_mut_ptr(),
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
