//! NCCL's functions, found at run time.
//!
//! cudarc gives the types. Its loader is not used, since it never tries `libnccl.so.2`, which is
//! the only name that NCCL has in a Python environment or a run-time container.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::OnceLock;

pub(super) use cudarc::nccl::sys::{ncclComm_t as RawComm, ncclUniqueId as UniqueId};

use crate::cuda::unavailable;
use crate::{Backend, Error, ErrorKind};

/// The first with `ncclCommSplit`.
const OLDEST: c_int = 21_800;

// Results, types and reductions are plain integers here: a newer NCCL has more of each.
type Code = c_int;
type Stream = *mut c_void;

/// Not an error: a thread of NCCL's is still working on the call.
pub(super) const IN_PROGRESS: Code = 7;

/// `ncclConfig_t` as NCCL 2.18 has it. A later one takes its defaults for the rest.
#[repr(C)]
pub(super) struct Config {
    size: usize,
    magic: u32,
    version: c_int,
    blocking: c_int,
    cga_cluster_size: c_int,
    min_ctas: c_int,
    max_ctas: c_int,
    net_name: *const c_char,
    split_share: c_int,
}

impl Config {
    const UNSET: c_int = c_int::MIN;

    pub const NON_BLOCKING: Self = Self {
        size: size_of::<Self>(),
        magic: 0xcafe_beef,
        version: OLDEST,
        blocking: 0,
        cga_cluster_size: Self::UNSET,
        min_ctas: Self::UNSET,
        max_ctas: Self::UNSET,
        net_name: std::ptr::null(),
        split_share: Self::UNSET,
    };
}

macro_rules! functions {
    ($($field:ident = $name:literal: fn($($argument:ty),*) -> $result:ty;)+) => {
        pub(crate) struct Library {
            $(pub(super) $field: unsafe extern "C" fn($($argument),*) -> $result,)+
        }

        impl Library {
            /// The error is the name of a missing function.
            fn resolve(nccl: &'static libloading::Library) -> Result<Self, &'static str> {
                Ok(Self {$(
                    // SAFETY: the type is the one in nccl.h.
                    $field: *unsafe { nccl.get($name) }.map_err(|_| $name)?,
                )+})
            }
        }
    };
}

functions! {
    version = "ncclGetVersion": fn(*mut c_int) -> Code;
    error_string = "ncclGetErrorString": fn(Code) -> *const c_char;
    last_error = "ncclGetLastError": fn(RawComm) -> *const c_char;
    unique_id = "ncclGetUniqueId": fn(*mut UniqueId) -> Code;
    init_rank = "ncclCommInitRankConfig": fn(*mut RawComm, c_int, UniqueId, c_int, *mut Config) -> Code;
    split = "ncclCommSplit": fn(RawComm, c_int, c_int, *mut RawComm, *mut Config) -> Code;
    destroy = "ncclCommDestroy": fn(RawComm) -> Code;
    abort = "ncclCommAbort": fn(RawComm) -> Code;
    async_error = "ncclCommGetAsyncError": fn(RawComm, *mut Code) -> Code;
    group_start = "ncclGroupStart": fn() -> Code;
    group_end = "ncclGroupEnd": fn() -> Code;
    all_reduce = "ncclAllReduce": fn(u64, u64, usize, c_int, c_int, RawComm, Stream) -> Code;
    reduce_scatter = "ncclReduceScatter": fn(u64, u64, usize, c_int, c_int, RawComm, Stream) -> Code;
    reduce = "ncclReduce": fn(u64, u64, usize, c_int, c_int, c_int, RawComm, Stream) -> Code;
    all_gather = "ncclAllGather": fn(u64, u64, usize, c_int, RawComm, Stream) -> Code;
    broadcast = "ncclBroadcast": fn(u64, u64, usize, c_int, c_int, RawComm, Stream) -> Code;
    send = "ncclSend": fn(u64, usize, c_int, c_int, RawComm, Stream) -> Code;
    recv = "ncclRecv": fn(u64, usize, c_int, c_int, RawComm, Stream) -> Code;
}

impl Library {
    pub fn get() -> Result<&'static Self, Error> {
        static LIBRARY: OnceLock<Result<Library, Error>> = OnceLock::new();
        let load = || Self::load().map_err(|why| unavailable(Backend::Nccl, why));
        LIBRARY.get_or_init(load).as_ref().map_err(Error::clone)
    }

    fn load() -> Result<Self, String> {
        // The versioned name comes first, so that we share an NCCL that is loaded already.
        // SAFETY: loading NCCL runs only its own initialisers.
        let open = |name: &str| unsafe { libloading::Library::new(name) };
        let nccl = open("libnccl.so.2").or_else(|error| open("libnccl.so").map_err(|_| error));
        let nccl = nccl.map_err(|error| {
            let why = std::error::Error::source(&error).unwrap_or(&error);
            format!("install NCCL, or add its folder to LD_LIBRARY_PATH ({why})")
        })?;
        let too_old = |why| format!("it needs NCCL 2.18 or later, but this one {why}");
        let library = Self::resolve(Box::leak(Box::new(nccl)));
        let library = library.map_err(|name| too_old(format!("lacks {name}")))?;
        let mut version = 0;
        // SAFETY: the pointer is valid.
        unsafe { (library.version)(&mut version) };
        if version < OLDEST { Err(too_old(format!("is version {version}"))) } else { Ok(library) }
    }

    #[inline]
    pub(super) fn check(&self, what: &str, code: Code) -> Result<(), Error> {
        if code == 0 || code == IN_PROGRESS { Ok(()) } else { Err(self.describe(what, code)) }
    }

    #[cold]
    fn describe(&self, what: &str, code: Code) -> Error {
        // SAFETY: both return strings that NCCL keeps, and the second ignores its argument.
        let (meaning, detail) = unsafe {
            (text((self.error_string)(code)), text((self.last_error)(std::ptr::null_mut())))
        };
        let separator = if detail.is_empty() { "" } else { ": " };
        let message = format!("{what}: NCCL error {code}, {meaning}{separator}{detail}");
        Error::new(ErrorKind::System, message)
    }

    pub(super) fn new_unique_id(&self) -> Result<[u8; 128], Error> {
        let mut id = UniqueId { internal: [0; 128] };
        // SAFETY: the pointer is valid.
        self.check("ncclGetUniqueId", unsafe { (self.unique_id)(&mut id) })?;
        Ok(id.internal.map(|byte| byte.to_ne_bytes()[0]))
    }
}

/// A C string as one line.
///
/// # Safety
///
/// The pointer must be null or a C string.
unsafe fn text(string: *const c_char) -> String {
    if string.is_null() {
        return String::new();
    }
    // SAFETY: the caller's promise.
    let string = unsafe { CStr::from_ptr(string) }.to_string_lossy();
    string.split_whitespace().collect::<Vec<_>>().join(" ")
}
