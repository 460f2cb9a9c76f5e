//! Asks a `c10d::Work` whether it has completed, without the GIL.
//!
//! Python's own way needs the GIL, so a rank that holds it would seem not to have finished its last
//! op. The two methods are found by their mangled names, which spell out their signatures, and are
//! used only on an object whose table of virtual methods has them. Without them, ops still end in
//! `Work.wait` and in their futures' callbacks.

use std::ffi::{CStr, c_void};
use std::sync::OnceLock;

use crate::cpython::Object;

type Method = unsafe extern "C" fn(*const c_void) -> bool;

/// How many virtual methods every `Work` has, at the least. These two are among them.
const FIRST_METHODS: usize = 10;
/// A pybind11 instance has its C++ object's address right after Python's two words.
const VALUE_WORD: usize = 2;

fn methods() -> Option<[Method; 2]> {
    static METHODS: OnceLock<Option<[Method; 2]>> = OnceLock::new();
    // SAFETY: the names are C strings, and each is that of a `bool Work::method()`.
    *METHODS.get_or_init(|| unsafe {
        let library =
            libc::dlopen(c"libtorch_cpu.so".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        let find = |name: &CStr| {
            std::mem::transmute::<*mut c_void, Option<Method>>(libc::dlsym(library, name.as_ptr()))
        };
        Some([find(c"_ZN4c10d4Work11isCompletedEv")?, find(c"_ZNK4c10d4Work9isSuccessEv")?])
    })
}

/// The C++ side of a Python `Work`.
#[derive(Clone, Copy)]
pub struct NativeWork(usize, [Method; 2]);

impl NativeWork {
    /// # Safety
    /// `work` is an instance of pybind11's class `Work` itself, on a build of Python with a GIL.
    pub unsafe fn of(work: &Object) -> Option<Self> {
        let methods = methods()?;
        // SAFETY: such an instance points to a `Work`, which begins with its table's address.
        let (object, table) = unsafe {
            let object = *(work.id() as *const usize).add(VALUE_WORD);
            (object, *(object as *const &[usize; FIRST_METHODS]).as_ref()?)
        };
        methods
            .iter()
            .all(|&method| table.contains(&(method as usize)))
            .then_some(Self(object, methods))
    }

    /// Whether it succeeded, once it has completed.
    ///
    /// # Safety
    /// Its Python object is alive.
    pub unsafe fn outcome(self) -> Option<bool> {
        let Self(object, [is_completed, is_success]) = self;
        // SAFETY: they are the object's own methods, and take its lock.
        unsafe { is_completed(object as _).then(|| is_success(object as _)) }
    }
}
