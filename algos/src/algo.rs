//! The choices that have names: backends and algorithms.

use std::fmt;
use std::str::FromStr;

use crate::{Error, ErrorKind};

/// What moves a communicator's data.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Backend {
    /// Shared memory, between 1 to 64 processes or threads on one machine.
    #[default]
    Host,
    /// Our own CUDA kernels, on one machine. Needs the feature `cuda`.
    Cuda,
    /// NCCL, loaded at run time. Needs the feature `nccl`.
    Nccl,
    /// MPI. Needs the feature `mpi`.
    Mpi,
}

impl Backend {
    /// Every backend, whether or not this build has it.
    pub const ALL: &'static [Self] = &[Self::Host, Self::Cuda, Self::Nccl, Self::Mpi];

    /// The name used in output and on the command line.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Host => "host",
            Self::Cuda => "cuda",
            Self::Nccl => "nccl",
            Self::Mpi => "mpi",
        }
    }
}

/// How a collective moves its data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Algo {
    /// Every rank reads what it needs from every other.
    Direct,
    /// Data travels round the ranks, one neighbour at a time.
    Ring,
    /// Pairs exchange all that they have, at twice the distance each round.
    RecursiveDoubling,
    /// Each rank takes all that another has, from twice as far ahead each round.
    Bruck,
    /// Whatever NCCL or MPI chooses.
    Native,
}

impl Algo {
    /// Every algorithm. [`Comm::algos`](crate::Comm::algos) lists those of one op.
    pub const ALL: &'static [Self] =
        &[Self::Direct, Self::Ring, Self::RecursiveDoubling, Self::Bruck, Self::Native];

    /// The name used in records, in output and on the command line.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Direct => "direct",
            Self::Ring => "ring",
            Self::RecursiveDoubling => "recursive_doubling",
            Self::Bruck => "bruck",
            Self::Native => "native",
        }
    }
}

macro_rules! named {
    ($type:ident, $what:literal) => {
        impl fmt::Display for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(self.name())
            }
        }

        impl FromStr for $type {
            type Err = Error;

            /// Case, `_` and `-` do not matter.
            fn from_str(text: &str) -> Result<Self, Error> {
                let plain = |name: &str| name.trim().replace(['_', '-'], "").to_ascii_lowercase();
                let found = Self::ALL.iter().find(|value| plain(value.name()) == plain(text));
                found.copied().ok_or_else(|| {
                    let names: Vec<&str> = Self::ALL.iter().map(|value| value.name()).collect();
                    let names = names.join(", ");
                    let message = format!("unknown {} {text:?}: expected one of {names}", $what);
                    Error::new(ErrorKind::InvalidArgument, message)
                })
            }
        }
    };
}

named!(Backend, "backend");
named!(Algo, "algorithm");

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_parse_however_they_are_spelled() {
        assert_eq!(" Recursive-Doubling".parse(), Ok(Algo::RecursiveDoubling));
        assert_eq!("NCCL".parse(), Ok(Backend::Nccl));
        assert!("tree".parse::<Algo>().unwrap_err().to_string().contains("direct, ring"));
    }
}
