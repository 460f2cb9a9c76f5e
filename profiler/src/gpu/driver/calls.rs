//! Loading the driver, and calling it.
//!
//! cudarc gives the library and each function's parameters, but its wrappers are not called. They
//! return an enum of CUDA 12.0's codes, for which a newer driver's code is undefined behaviour,
//! and they panic on a missing function.

use std::ffi::{CStr, c_char, c_int};
use std::ptr;
use std::sync::OnceLock;

use cudarc::driver::sys::{self, CUresult};

use crate::gpu::error::GpuError;

/// The oldest driver that has every function we call, and can compile our PTX.
const OLDEST_DRIVER: i32 = 12_000;

/// Makes a driver call, and names it in the error. It needs an `unsafe` block.
#[doc(hidden)]
#[macro_export]
macro_rules! cuda_call {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::gpu::driver::check(
            stringify!($function),
            $crate::gpu::driver::status!($function($($argument),*)),
        )
    };
}
pub use cuda_call as call;

/// Makes a driver call, and gives its code. It needs an `unsafe` block.
#[doc(hidden)]
#[macro_export]
macro_rules! cuda_status {
    (@type_of $argument:expr) => { _ };
    ($function:ident($($argument:expr),* $(,)?)) => {{
        use $crate::gpu::driver::{Symbol, sys};
        static SYMBOL: Symbol = Symbol::new(stringify!($function));
        let wrapper: unsafe fn($($crate::cuda_status!(@type_of $argument)),*) -> _ = sys::$function;
        match SYMBOL.like(wrapper) {
            Some(function) => function($($argument),*),
            None => sys::CUresult::CUDA_ERROR_NOT_FOUND as i32,
        }
    }};
}
pub use cuda_status as status;

/// The type of one of cudarc's wrappers.
pub trait Wrapper {
    /// The type of the driver's own function.
    type Wrapped;
}

macro_rules! impl_wrapper {
    () => {};
    ($first:ident $($rest:ident)*) => {
        impl<$first, $($rest),*> Wrapper for unsafe fn($first, $($rest),*) -> CUresult {
            type Wrapped = unsafe extern "C" fn($first, $($rest),*) -> c_int;
        }
        impl_wrapper!($($rest)*);
    };
}
impl_wrapper!(A B C D E F G H I J K);

/// A function of the driver, which is looked up at its first call.
pub struct Symbol {
    name: &'static str,
    function: OnceLock<Option<unsafe extern "C" fn()>>,
}

impl Symbol {
    /// Looks nothing up yet.
    pub const fn new(name: &'static str) -> Self {
        Self { name, function: OnceLock::new() }
    }

    /// The function, if the driver has it.
    ///
    /// # Safety
    ///
    /// The wrapper must have the function's parameters.
    #[inline]
    pub unsafe fn like<W: Wrapper>(&self, _wrapper: W) -> Option<W::Wrapped> {
        // SAFETY: the library is never unloaded, and the pointer gets its type before any call.
        let look_up = || unsafe { sys::culib().get(self.name).ok().map(|found| *found) };
        // SAFETY: both are function pointers, and the caller vouches for the type.
        self.function.get_or_init(look_up).map(|found| unsafe { std::mem::transmute_copy(&found) })
    }
}

/// Turns the code of a call into an error that names it.
#[inline]
pub fn check(function: &str, code: i32) -> Result<(), GpuError> {
    if code == 0 { Ok(()) } else { Err(describe(function, code)) }
}

#[cold]
fn describe(function: &str, code: i32) -> GpuError {
    type Describe = unsafe extern "C" fn(c_int, *mut *const c_char) -> c_int;
    let text = |name: &str| {
        let mut text = ptr::null();
        // SAFETY: the type is the one in cuda.h, and the driver leaves null or a static string.
        unsafe {
            sys::culib().get::<Describe>(name).ok()?(code, &mut text);
            (!text.is_null()).then(|| CStr::from_ptr(text).to_string_lossy())
        }
    };
    let message = match (text("cuGetErrorName"), text("cuGetErrorString")) {
        (Some(name), Some(meaning)) => format!("{function} failed with {name} ({meaning})"),
        _ => format!("{function} failed with error {code}"),
    };
    GpuError::new(code, message)
}

/// Loads and initialises the driver. Until this succeeds, any other call may panic.
pub fn load() -> Result<(), GpuError> {
    static LOADED: OnceLock<Result<(), GpuError>> = OnceLock::new();
    LOADED.get_or_init(load_once).clone()
}

fn load_once() -> Result<(), GpuError> {
    // SAFETY: loading the driver runs only its own initialisers.
    if !unsafe { sys::is_culib_present() } {
        return Err(GpuError::new(0, "no NVIDIA driver is installed (libcuda.so.1 was not found)"));
    }
    // SAFETY: the symbol is looked up, not used.
    if unsafe { sys::culib().get::<*const ()>("cuInit") }.is_err() {
        return Err(GpuError::new(0, "libcuda is not a CUDA driver: it lacks cuInit"));
    }
    let mut version = 0;
    // SAFETY: neither call needs a context.
    unsafe {
        call!(cuInit(0))?;
        call!(cuDriverGetVersion(&mut version))?;
    }
    if version < OLDEST_DRIVER {
        let (major, minor) = (version / 1000, version % 1000 / 10);
        let message = format!("the NVIDIA driver is for CUDA {major}.{minor}; 12.0 is the oldest");
        return Err(GpuError::new(0, message));
    }
    Ok(())
}
