//! The types that buffers hold.

use std::fmt;

use collscope_model::DType;

mod sealed {
    pub trait Sealed {}
}

/// A type that collectives can move and reduce: one of NCCL's integers and floats.
///
/// For another crate's half types, pass their bits and [`cast`](crate::Input::cast) them.
// Every implementor is plain data: it has no padding, and any bits are a value.
pub trait Element: sealed::Sealed + Copy + Default + Send + Sync + 'static {
    /// The type's name in records.
    const DTYPE: DType;
}

macro_rules! elements {
    ($($type:ty => $dtype:ident),+) => {$(
        impl sealed::Sealed for $type {}
        impl Element for $type {
            const DTYPE: DType = DType::$dtype;
        }
    )+};
}

elements!(i8 => I8, u8 => U8, i32 => I32, u32 => U32, i64 => I64, u64 => U64);
elements!(F16 => F16, BF16 => BF16, f32 => F32, f64 => F64);

macro_rules! half_float {
    ($(#[$doc:meta])* $name:ident, $inner:ty) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Default, PartialEq, PartialOrd)]
        #[repr(transparent)]
        pub struct $name($inner);

        impl $name {
            /// The nearest value, with ties to even.
            #[inline]
            pub fn from_f32(value: f32) -> Self {
                Self(<$inner>::from_f32(value))
            }

            /// The same value, exactly.
            #[inline]
            pub fn to_f32(self) -> f32 {
                self.0.to_f32()
            }

            /// The value with these bits.
            #[inline]
            pub const fn from_bits(bits: u16) -> Self {
                Self(<$inner>::from_bits(bits))
            }

            /// The value's bits.
            #[inline]
            pub const fn to_bits(self) -> u16 {
                self.0.to_bits()
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.to_f32().fmt(f)
            }
        }
    };
}

half_float! {
    /// An IEEE half-precision float, for storage.
    F16, half::f16
}

half_float! {
    /// A bfloat16, for storage.
    BF16, half::bf16
}
