//! The words that every crate shares. The numeric codes are stored in files and never change.

use std::fmt;
use std::str::FromStr;

/// Text that names none of a type's values. The message lists them.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct ParseError(String);

/// Defines an enum whose variants each have a stable code and a name.
macro_rules! coded_enum {
    (
        $(#[$doc:meta])*
        $name:ident, $what:literal {
            $($(#[$variant_doc:meta])* $variant:ident = $code:literal => $text:literal,)+
        }
    ) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        #[non_exhaustive]
        #[repr(u8)]
        pub enum $name {
            $($(#[$variant_doc])* $variant = $code,)+
        }

        impl $name {
            /// Every value, in the order of its code.
            pub const ALL: &'static [Self] = &[$(Self::$variant,)+];

            /// The number that stands for this value in files.
            #[inline]
            pub const fn code(self) -> u8 {
                self as u8
            }

            /// The value with this code, if there is one.
            #[inline]
            pub const fn from_code(code: u8) -> Option<Self> {
                match code {
                    $($code => Some(Self::$variant),)+
                    _ => None,
                }
            }

            /// The name used in output and on the command line.
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $text,)+
                }
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(self.name())
            }
        }

        impl FromStr for $name {
            type Err = ParseError;

            /// Case, `_` and `-` do not matter.
            fn from_str(text: &str) -> Result<Self, ParseError> {
                let found = Self::ALL.iter().find(|value| letters(value.name()).eq(letters(text)));
                found.copied().ok_or_else(|| {
                    let names: Vec<&str> = Self::ALL.iter().map(|value| value.name()).collect();
                    let (what, names) = ($what, names.join(", "));
                    ParseError(format!("unknown {what} {text:?}: expected one of {names}"))
                })
            }
        }
    };
}

fn letters(text: &str) -> impl Iterator<Item = char> {
    let kept = text.trim().chars().filter(|c| !matches!(c, '_' | '-'));
    kept.map(|c| c.to_ascii_lowercase())
}

coded_enum! {
    /// What an op does. Its element count means what it does in NCCL, as noted for each kind.
    OpKind, "op" {
        /// A collective that has no kind of its own here. Its tag is its name.
        Other = 0 => "other",
        /// The count is that of the whole buffer.
        AllReduce = 1 => "allreduce",
        /// The count is what one rank contributes.
        AllGather = 2 => "allgather",
        /// The count is what one rank receives.
        ReduceScatter = 3 => "reduce_scatter",
        /// The count is that of the whole buffer.
        Broadcast = 4 => "broadcast",
        /// The count is that of the whole buffer.
        Reduce = 5 => "reduce",
        /// The count is what one rank contributes.
        Gather = 6 => "gather",
        /// The count is what one rank receives.
        Scatter = 7 => "scatter",
        /// The count is what goes to each peer.
        AllToAll = 8 => "alltoall",
        /// The count is all that this rank sends.
        AllToAllV = 9 => "alltoallv",
        /// The count is 0.
        Barrier = 10 => "barrier",
        /// The count is that of the message.
        Send = 11 => "send",
        /// The count is that of the message.
        Recv = 12 => "recv",
    }
}

impl OpKind {
    /// Whether only two ranks take part.
    #[inline]
    pub const fn is_p2p(self) -> bool {
        matches!(self, Self::Send | Self::Recv)
    }

    /// Whether the op names a root rank.
    #[inline]
    pub const fn has_root(self) -> bool {
        matches!(self, Self::Broadcast | Self::Reduce | Self::Gather | Self::Scatter)
    }

    /// Whether the op combines values with a [`ReduceOp`].
    #[inline]
    pub const fn reduces(self) -> bool {
        matches!(self, Self::AllReduce | Self::ReduceScatter | Self::Reduce)
    }

    /// The op's size as nccl-tests states it: the bytes of the larger buffer.
    #[inline(always)]
    pub const fn bytes(self, count: u64, dtype: DType, ranks: u32) -> u64 {
        let per_rank = matches!(
            self,
            Self::AllGather | Self::ReduceScatter | Self::Gather | Self::Scatter | Self::AllToAll
        );
        let parts = if per_rank { ranks as u64 } else { 1 };
        count.saturating_mul(dtype.size() as u64 * parts)
    }

    /// What turns bytes per second into bus bandwidth, as nccl-tests defines it.
    pub fn bus_factor(self, ranks: u32) -> f64 {
        let share = f64::from(ranks.saturating_sub(1)) / f64::from(ranks.max(1));
        match self {
            Self::AllReduce => 2.0 * share,
            Self::AllGather | Self::ReduceScatter | Self::Gather | Self::Scatter => share,
            Self::AllToAll | Self::AllToAllV => share,
            _ => 1.0,
        }
    }
}

coded_enum! {
    /// The type of an op's elements. Codes 0 to 11 are NCCL's.
    DType, "dtype" {
        /// 8-bit signed integer.
        I8 = 0 => "i8",
        /// 8-bit unsigned integer.
        U8 = 1 => "u8",
        /// 32-bit signed integer.
        I32 = 2 => "i32",
        /// 32-bit unsigned integer.
        U32 = 3 => "u32",
        /// 64-bit signed integer.
        I64 = 4 => "i64",
        /// 64-bit unsigned integer.
        U64 = 5 => "u64",
        /// IEEE half precision.
        F16 = 6 => "f16",
        /// IEEE single precision.
        F32 = 7 => "f32",
        /// IEEE double precision.
        F64 = 8 => "f64",
        /// bfloat16.
        BF16 = 9 => "bf16",
        /// 8-bit float with 4 exponent bits.
        F8E4M3 = 10 => "f8e4m3",
        /// 8-bit float with 5 exponent bits.
        F8E5M2 = 11 => "f8e5m2",
        /// 16-bit signed integer.
        I16 = 32 => "i16",
        /// A boolean in one byte.
        Bool = 33 => "bool",
        /// A pair of `F32`.
        C64 = 34 => "c64",
        /// A pair of `F64`.
        C128 = 35 => "c128",
    }
}

impl DType {
    /// Bytes in one element.
    #[inline]
    pub const fn size(self) -> usize {
        match self {
            Self::I8 | Self::U8 | Self::F8E4M3 | Self::F8E5M2 | Self::Bool => 1,
            Self::F16 | Self::BF16 | Self::I16 => 2,
            Self::I32 | Self::U32 | Self::F32 => 4,
            Self::I64 | Self::U64 | Self::F64 | Self::C64 => 8,
            Self::C128 => 16,
        }
    }
}

coded_enum! {
    /// How a reduction combines values. The codes are NCCL's.
    ReduceOp, "reduction" {
        /// The sum.
        Sum = 0 => "sum",
        /// The product.
        Prod = 1 => "prod",
        /// The largest.
        Max = 2 => "max",
        /// The smallest.
        Min = 3 => "min",
        /// The sum divided by the number of ranks.
        Avg = 4 => "avg",
    }
}

coded_enum! {
    /// How an op ended. The codes are those of PyTorch's `WorkResult`.
    WorkResult, "result" {
        /// It finished in time.
        Success = 0 => "success",
        /// It was still unfinished at its timeout.
        Timeout = 1 => "timeout",
        /// The communicator failed.
        CommError = 2 => "comm_error",
        /// Nobody said how it ended.
        Unknown = 100 => "unknown",
    }
}

coded_enum! {
    /// A part of an op. Phases may overlap and repeat.
    Phase, "phase" {
        /// Buffer registration (CTRAN's `BUF_REG`).
        BufReg = 0 => "buf_reg",
        /// Control synchronisation with peers (CTRAN's `ALGO_CTRL`).
        Ctrl = 1 => "ctrl",
        /// Data transfer (CTRAN's `ALGO_DATA`).
        Data = 2 => "data",
    }
}

coded_enum! {
    /// What measured an op's running time.
    Timer, "timer" {
        /// The host's monotonic clock.
        Host = 0 => "host",
        /// A pair of GPU events around the launch.
        GpuEvents = 1 => "gpu_events",
        /// Timestamps that the GPU wrote itself.
        GpuClock = 2 => "gpu_clock",
    }
}

/// Sizes above one power of two, up to and including the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct SizeClass(u8);

impl SizeClass {
    /// The class of an op of this many bytes. Empty ops have a class of their own.
    #[inline]
    pub const fn of(bytes: u64) -> Self {
        match bytes {
            0 => Self(0),
            _ => Self(65 - (bytes - 1).leading_zeros() as u8),
        }
    }

    /// The largest size in the class.
    pub const fn max_bytes(self) -> u64 {
        match self.0 {
            0 => 0,
            1..=64 => 1 << (self.0 - 1),
            _ => u64::MAX,
        }
    }

    /// The number that stands for this class in files.
    #[inline]
    pub const fn code(self) -> u8 {
        self.0
    }

    /// The class with this code, if there is one.
    pub const fn from_code(code: u8) -> Option<Self> {
        if code <= 65 { Some(Self(code)) } else { None }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn results_have_pytorchs_values() {
        let codes: Vec<u8> = WorkResult::ALL.iter().map(|r| r.code()).collect();
        assert_eq!(codes, [0, 1, 2, 100]);
    }

    #[test]
    fn names_parse_however_they_are_spelled() {
        assert_eq!(" All_Reduce".parse(), Ok(OpKind::AllReduce));
        assert_eq!("reducescatter".parse(), Ok(OpKind::ReduceScatter));
        assert!("f33".parse::<DType>().unwrap_err().to_string().contains("f32, f64"));
    }

    #[test]
    fn a_power_of_two_tops_its_size_class() {
        let tops = [0, 1, 2, 3, 1024, 1025, u64::MAX].map(|n| SizeClass::of(n).max_bytes());
        assert_eq!(tops, [0, 1, 2, 4, 1024, 2048, u64::MAX]);
    }
}
