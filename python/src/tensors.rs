//! How much data an op's tensors hold.

use collscope_profiler::DType;
use parking_lot::Mutex;

use crate::cpython::{Object, Owned, attr};

const NAMES: [(&str, DType); 16] = [
    ("torch.int8", DType::I8),
    ("torch.uint8", DType::U8),
    ("torch.int16", DType::I16),
    ("torch.int32", DType::I32),
    ("torch.uint32", DType::U32),
    ("torch.int64", DType::I64),
    ("torch.uint64", DType::U64),
    ("torch.float8_e4m3fn", DType::F8E4M3),
    ("torch.float8_e5m2", DType::F8E5M2),
    ("torch.float16", DType::F16),
    ("torch.bfloat16", DType::BF16),
    ("torch.float32", DType::F32),
    ("torch.float64", DType::F64),
    ("torch.bool", DType::Bool),
    ("torch.complex64", DType::C64),
    ("torch.complex128", DType::C128),
];

/// Each `torch.dtype` that has been seen, and our name for it.
#[derive(Default)]
pub struct DTypes(Mutex<Vec<(Owned, Option<DType>)>>);

impl DTypes {
    /// The elements of a list of tensors, and their type. Those of an unknown type count as bytes.
    pub fn measure(&self, tensors: &Object) -> Option<(usize, DType)> {
        let (mut count, mut first) = (0usize, None);
        for tensor in tensors.list()? {
            count = count.saturating_add(attr!(tensor.numel)?.call(&[]).ok()?.as_int()? as usize);
            first.get_or_insert(tensor);
        }
        let Some(first) = first else { return Some((0, DType::U8)) };
        Some(match self.of(attr!(first.dtype)?) {
            Some(dtype) => (count, dtype),
            None => {
                let size = attr!(first.element_size)?.call(&[]).ok()?.as_int()?;
                (count.saturating_mul(size as usize), DType::U8)
            }
        })
    }

    fn of(&self, theirs: Owned) -> Option<DType> {
        if let Some(&(_, ours)) = self.0.lock().iter().find(|seen| seen.0.id() == theirs.id()) {
            return ours;
        }
        let name = theirs.to_text()?;
        let ours = NAMES.iter().find(|known| known.0 == name).map(|known| known.1);
        self.0.lock().push((theirs, ours));
        ours
    }
}
