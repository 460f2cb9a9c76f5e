//! Element types and reductions as MPI knows them, and those that it lacks.

use std::ffi::{c_int, c_void};
use std::slice;
use std::sync::OnceLock;

use collscope_model::{DType, ReduceOp};
use mpi::ffi::{self, MPI_Datatype, MPI_Op};

use crate::{BF16, F16};

pub(super) fn reducible(dtype: DType) -> bool {
    use DType::*;
    matches!(dtype, I8 | U8 | I32 | U32 | I64 | U64 | F16 | BF16 | F32 | F64)
}

/// The type itself, or else one of its size.
pub(super) fn datatype(dtype: DType) -> MPI_Datatype {
    // SAFETY: the shim's constants never change.
    unsafe {
        match (dtype, dtype.size()) {
            (DType::I8, _) => ffi::RSMPI_INT8_T,
            (DType::I32, _) => ffi::RSMPI_INT32_T,
            (DType::I64, _) => ffi::RSMPI_INT64_T,
            (DType::F32, _) => ffi::RSMPI_FLOAT,
            (DType::F64, _) => ffi::RSMPI_DOUBLE,
            (_, 1) => ffi::RSMPI_UINT8_T,
            (_, 2) => ffi::RSMPI_UINT16_T,
            (_, 4) => ffi::RSMPI_UINT32_T,
            (_, 8) => ffi::RSMPI_UINT64_T,
            _ => ffi::RSMPI_DOUBLE_COMPLEX,
        }
    }
}

struct Made(MPI_Op);
// SAFETY: a handle is only a name.
unsafe impl Send for Made {}
// SAFETY: as above.
unsafe impl Sync for Made {}

/// A reduction of our own, made when first used. This thread must be allowed to call MPI.
macro_rules! ours {
    ($type:ty, $combine:expr) => {{
        unsafe extern "C" fn apply(
            from: *mut c_void,
            into: *mut c_void,
            len: *mut c_int,
            _: *mut MPI_Datatype,
        ) {
            let (from, into, combine) = (from.cast::<$type>(), into.cast::<$type>(), $combine);
            // SAFETY: MPI gives `len` elements in each, perhaps in a packet and so unaligned.
            unsafe {
                for i in 0..*len as usize {
                    let (a, b) = (from.add(i).read_unaligned(), into.add(i).read_unaligned());
                    into.add(i).write_unaligned(combine(a, b));
                }
            }
        }
        static MADE: OnceLock<Made> = OnceLock::new();
        // SAFETY: `operator`'s caller may call MPI.
        let make = || unsafe {
            let mut made = ffi::RSMPI_SUM;
            assert_eq!(ffi::MPI_Op_create(Some(apply), 1, &mut made), 0, "MPI_Op_create failed");
            Made(made)
        };
        MADE.get_or_init(make).0
    }};
}

macro_rules! half {
    ($type:ty, $reduction:ident) => {
        match $reduction {
            ReduceOp::Prod => half!($type, |a, b| a * b),
            ReduceOp::Max => half!($type, f32::max),
            ReduceOp::Min => half!($type, f32::min),
            _ => half!($type, |a, b| a + b),
        }
    };
    ($type:ty, $combine:expr) => {
        ours!($type, |a: $type, b: $type| {
            let combine: fn(f32, f32) -> f32 = $combine;
            <$type>::from_f32(combine(a.to_f32(), b.to_f32()))
        })
    };
}

/// An average is a sum here, which [`divide`] completes.
///
/// # Safety
///
/// This thread must be allowed to call MPI.
pub(super) unsafe fn operator(dtype: DType, reduction: ReduceOp) -> MPI_Op {
    // SAFETY: the shim's constants never change.
    let [sum, prod, max, min] =
        unsafe { [ffi::RSMPI_SUM, ffi::RSMPI_PROD, ffi::RSMPI_MAX, ffi::RSMPI_MIN] };
    match (dtype, reduction) {
        (DType::F16, _) => half!(F16, reduction),
        (DType::BF16, _) => half!(BF16, reduction),
        // MPICH 4.0 gets the extremes of unsigned integers wrong.
        (DType::U8, ReduceOp::Max) => ours!(u8, u8::max),
        (DType::U8, ReduceOp::Min) => ours!(u8, u8::min),
        (DType::U32, ReduceOp::Max) => ours!(u32, u32::max),
        (DType::U32, ReduceOp::Min) => ours!(u32, u32::min),
        (DType::U64, ReduceOp::Max) => ours!(u64, u64::max),
        (DType::U64, ReduceOp::Min) => ours!(u64, u64::min),
        (_, ReduceOp::Prod) => prod,
        (_, ReduceOp::Max) => max,
        (_, ReduceOp::Min) => min,
        // Open MPI 4's vector code saturates these sums, while its scalar code wraps them.
        (DType::I8 | DType::U8, _) => ours!(u8, u8::wrapping_add),
        _ => sum,
    }
}

/// Divides sums by the number of ranks. Integers round towards zero.
///
/// # Safety
///
/// The bytes must be aligned for the type, initialised, and not otherwise in use.
pub(super) unsafe fn divide(start: *mut u8, bytes: usize, dtype: DType, ranks: u32) {
    macro_rules! each {
        ($type:ty, $sum:ident => $average:expr) => {{
            // SAFETY: the caller's promise, and any bits are a value.
            let sums = unsafe { slice::from_raw_parts_mut(start.cast(), bytes / dtype.size()) };
            for place in sums {
                let $sum: $type = *place;
                *place = $average;
            }
        }};
    }
    match dtype {
        DType::I8 => each!(i8, sum => (i64::from(sum) / i64::from(ranks)) as i8),
        DType::U8 => each!(u8, sum => (u32::from(sum) / ranks) as u8),
        DType::I32 => each!(i32, sum => sum / ranks as i32),
        DType::U32 => each!(u32, sum => sum / ranks),
        DType::I64 => each!(i64, sum => sum / i64::from(ranks)),
        DType::U64 => each!(u64, sum => sum / u64::from(ranks)),
        DType::F16 => each!(F16, sum => F16::from_f32(sum.to_f32() / ranks as f32)),
        DType::BF16 => each!(BF16, sum => BF16::from_f32(sum.to_f32() / ranks as f32)),
        DType::F32 => each!(f32, sum => sum / ranks as f32),
        _ => each!(f64, sum => sum / f64::from(ranks)),
    }
}
