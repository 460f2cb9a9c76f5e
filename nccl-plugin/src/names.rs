//! NCCL's names for functions, types and algorithms.
//!
//! They are string literals, so each is read once and from then on known by its address.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use collscope_profiler::{DType, Label, OpKind};
use rustc_hash::FxHashMap;

use crate::text::Text;

/// NCCL has 7 algorithms, 3 protocols and some 20 symmetric-memory kernels.
const MAX_ALGOS: usize = 64;
/// A label is kept for the life of the process, and a tag may well be new at every call.
const MAX_USER_TAGS: usize = 1024;

/// Recent names, each as `address << 8 | meaning`. A null name means 0.
struct Memo([AtomicU64; 128]);

static KINDS: Memo = Memo([const { AtomicU64::new(0) }; _]);
static DTYPES: Memo = Memo([const { AtomicU64::new(0) }; _]);

impl Memo {
    #[inline(always)]
    fn get(&self, name: Text<'_>, read: fn(&[u8]) -> u8) -> u8 {
        #[cold]
        fn learn(place: &AtomicU64, name: Text<'_>, read: fn(&[u8]) -> u8) -> u8 {
            let meaning = read(name.bytes());
            place.store((name.address() as u64) << 8 | u64::from(meaning), Relaxed);
            meaning
        }
        // Literals lie side by side, and none is shorter than four bytes.
        let place = &self.0[name.address() / 4 % self.0.len()];
        let known = place.load(Relaxed) ^ (name.address() as u64) << 8;
        u8::try_from(known).unwrap_or_else(|_| learn(place, name, read))
    }
}

/// NCCL may have been unloaded, and other strings may lie at its addresses.
pub(crate) fn forget() {
    KINDS.0.iter().chain(&DTYPES.0).for_each(|place| place.store(0, Relaxed));
}

#[inline(always)]
pub(crate) fn kind(func: Text<'_>) -> OpKind {
    OpKind::from_code(KINDS.get(func, |func| read_kind(func).code())).unwrap_or(OpKind::Other)
}

/// A type as one more than its code, or 0 for none. It fits in a handle.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct TypeByte(pub u8);

impl TypeByte {
    /// NCCL has no name for `ncclUint8`, so that is what an unknown type is.
    #[inline(always)]
    pub fn of(name: Text<'_>) -> Self {
        Self(DTYPES.get(name, |name| read_dtype(name).unwrap_or(DType::U8).code() + 1))
    }

    #[inline(always)]
    pub fn dtype(self) -> DType {
        static TYPES: [DType; 256] = {
            let (mut types, mut index) = ([DType::U8; 256], 0);
            while index < DType::ALL.len() {
                types[DType::ALL[index].code() as usize + 1] = DType::ALL[index];
                index += 1;
            }
            types
        };
        TYPES[usize::from(self.0)]
    }
}

fn read_kind(func: &[u8]) -> OpKind {
    match func {
        b"AllReduce" => OpKind::AllReduce,
        b"AllGather" => OpKind::AllGather,
        b"ReduceScatter" => OpKind::ReduceScatter,
        b"Broadcast" => OpKind::Broadcast,
        b"Reduce" => OpKind::Reduce,
        b"Send" => OpKind::Send,
        b"Recv" => OpKind::Recv,
        b"AlltoAll" | b"AllToAll" => OpKind::AllToAll,
        b"Gather" => OpKind::Gather,
        b"Scatter" => OpKind::Scatter,
        _ => OpKind::Other,
    }
}

fn read_dtype(name: &[u8]) -> Option<DType> {
    Some(match name.strip_prefix(b"nccl")? {
        b"Float32" => DType::F32,
        b"Bfloat16" => DType::BF16,
        b"Float16" => DType::F16,
        b"Float64" => DType::F64,
        b"Int8" => DType::I8,
        b"Uint8" => DType::U8,
        b"Int32" => DType::I32,
        b"Uint32" => DType::U32,
        b"Int64" => DType::I64,
        b"Uint64" => DType::U64,
        b"Float8e4m3" => DType::F8E4M3,
        b"Float8e5m2" => DType::F8E5M2,
        _ => return None,
    })
}

/// The labels, such as `ring/ll128`, that one communicator has used.
#[derive(Default)]
pub(crate) struct Algos(Vec<([usize; 2], Option<Label>)>);

impl Algos {
    #[inline(always)]
    pub fn label(&mut self, algo: Text<'_>, protocol: Text<'_>) -> Option<Label> {
        let is_it = |[a, p]: [usize; 2]| a == algo.address() && p == protocol.address();
        match self.0.iter().find(|known| is_it(known.0)) {
            Some(known) => known.1,
            None => self.add(algo, protocol),
        }
    }

    #[cold]
    fn add(&mut self, algo: Text<'_>, protocol: Text<'_>) -> Option<Label> {
        if self.0.len() == MAX_ALGOS {
            return None;
        }
        let joined = [algo.bytes(), protocol.bytes()].join(&b'/').to_ascii_lowercase();
        let joined = String::from_utf8_lossy(&joined);
        let label = Some(joined.trim_matches('/')).filter(|name| !name.is_empty()).map(Label::new);
        self.0.push(([algo.address(), protocol.address()], label));
        label
    }
}

/// The labels of the `userProfilerTag`s that one communicator has used.
#[derive(Default)]
pub(crate) struct UserTags(FxHashMap<u64, Label>);

impl UserTags {
    #[inline(never)]
    pub fn label(&mut self, tag: u64) -> Option<Label> {
        if self.0.len() == MAX_USER_TAGS {
            return self.0.get(&tag).copied();
        }
        Some(*self.0.entry(tag).or_insert_with(|| Label::new(&tag.to_string())))
    }
}
