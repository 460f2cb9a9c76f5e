//! Counts of MPI's datatypes, as counts of ours. A type that has no match counts as its bytes.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use collscope_profiler::DType;

use crate::abi::Handle;
use crate::library::Library;

const ENTRIES: usize = 256;
const NO_MATCH: u8 = u8::MAX;

/// Each entry is `handle << 8 | code`. The handle of a freed type is reused, but never for a
/// predefined one, so an entry stays true.
pub(crate) struct Datatypes([AtomicU64; ENTRIES]);

impl Datatypes {
    pub fn new() -> Self {
        Self([const { AtomicU64::new(NO_MATCH as u64) }; ENTRIES])
    }

    #[inline(always)]
    pub fn elements(&self, library: &Library, count: u64, datatype: Handle) -> (usize, DType) {
        // With no elements the type may be anything.
        if count == 0 {
            return (0, DType::U8);
        }
        let entry = &self.0[datatype.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56];
        let known = entry.load(Relaxed);
        match DType::from_code(known as u8) {
            Some(dtype) if known >> 8 == datatype as u64 => (count as usize, dtype),
            _ => look_up(entry, library, count, datatype),
        }
    }
}

#[inline(never)]
fn look_up(entry: &AtomicU64, library: &Library, count: u64, datatype: Handle) -> (usize, DType) {
    // Asking about no type would end the job, where the program's own call might return an error.
    let is_type = datatype != 0 && datatype != library.abi.datatype_null;
    let Some(size) = is_type.then(|| library.type_size(datatype)).flatten() else {
        return (0, DType::U8);
    };
    if entry.load(Relaxed) >> 8 != datatype as u64 {
        let dtype = library.type_name(datatype).and_then(|name| predefined(&name, size));
        entry.store(
            (datatype as u64) << 8 | u64::from(dtype.map_or(NO_MATCH, DType::code)),
            Relaxed,
        );
        if let Some(dtype) = dtype {
            return (count as usize, dtype);
        }
    }
    (count.saturating_mul(size) as usize, DType::U8)
}

/// The sizes of Fortran's types and of `long` depend on the build, so MPI is asked for them.
fn predefined(name: &str, size: u64) -> Option<DType> {
    let name = name.strip_prefix("MPI_")?;
    let name = name.strip_prefix("C_").or(name.strip_prefix("CXX_")).unwrap_or(name);
    let family = name.trim_end_matches("_T").trim_end_matches(|c: char| c.is_ascii_digit());
    let choices: &[DType] = match family {
        "BYTE" | "PACKED" | "UNSIGNED_CHAR" => &[DType::U8],
        "SIGNED_CHAR" | "SHORT" | "INT" | "LONG" | "LONG_LONG" | "LONG_LONG_INT" | "INTEGER" => {
            &[DType::I8, DType::I16, DType::I32, DType::I64]
        }
        "UNSIGNED" | "UNSIGNED_LONG" | "UNSIGNED_LONG_LONG" | "UINT" => {
            &[DType::U8, DType::U32, DType::U64]
        }
        "FLOAT" | "DOUBLE" | "REAL" | "DOUBLE_PRECISION" => &[DType::F16, DType::F32, DType::F64],
        "COMPLEX" | "FLOAT_COMPLEX" | "DOUBLE_COMPLEX" => &[DType::C64, DType::C128],
        "BOOL" => &[DType::Bool],
        _ => &[],
    };
    choices.iter().copied().find(|dtype| dtype.size() as u64 == size)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_predefined_type_is_known_by_its_family_and_size() {
        assert_eq!(predefined("MPI_REAL", 8), Some(DType::F64));
        assert_eq!(predefined("MPI_UINT64_T", 8), Some(DType::U64));
        assert_eq!(predefined("MPI_C_DOUBLE_COMPLEX", 16), Some(DType::C128));
        for other in ["MPI_FLOAT_INT", "MPI_2INT", "Dup MPI_DOUBLE", "particle"] {
            assert_eq!(predefined(other, 8), None);
        }
    }
}
