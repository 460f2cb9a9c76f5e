//! As much of CPython's C API as is needed. Everything here needs the GIL unless it says otherwise.
//!
//! The library is also loaded by programs that have no Python, so it cannot link to these functions
//! as PyO3 would. They are those that every version from 3.9 on exports alike.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::ptr::{NonNull, null, null_mut};
use std::sync::OnceLock;

/// A `PyObject`. Only references to it exist.
#[repr(C)]
pub struct Object([u8; 0]);

type Raw = *mut Object;

macro_rules! api {
    ($($name:ident($($arg:ty),*) $(-> $result:ty)?;)+) => {
        #[allow(non_snake_case)]
        struct Api {
            $($name: unsafe extern "C" fn($($arg),*) $(-> $result)?,)+
            none: usize,
        }

        impl Api {
            fn find() -> Option<Self> {
                Some(Self {
                    // SAFETY: each has the signature that Python's headers give it.
                    $($name: unsafe {
                        std::mem::transmute::<usize, unsafe extern "C" fn($($arg),*) $(-> $result)?>(
                            symbol(concat!(stringify!($name), "\0"))?,
                        )
                    },)+
                    none: symbol("_Py_NoneStruct\0")?,
                })
            }
        }
    };
}

api! {
    Py_IncRef(Raw);
    Py_DecRef(Raw);
    Py_AddPendingCall(extern "C" fn(*mut c_void) -> c_int, *mut c_void) -> c_int;
    PyCFunction_NewEx(*const Function, Raw, Raw) -> Raw;
    PyInstanceMethod_New(Raw) -> Raw;
    PyDict_New() -> Raw;
    PyDict_SetItemString(Raw, *const c_char, Raw) -> c_int;
    PyErr_Occurred() -> Raw;
    PyErr_Clear();
    PyErr_Fetch(*mut Raw, *mut Raw, *mut Raw);
    PyErr_Restore(Raw, Raw, Raw);
    PyFrame_GetBack(Raw) -> Raw;
    PyFrame_GetCode(Raw) -> Raw;
    PyList_GetItem(Raw, isize) -> Raw;
    PyList_Size(Raw) -> isize;
    PyLong_AsLongLong(Raw) -> i64;
    PyLong_FromLongLong(i64) -> Raw;
    PyObject_Call(Raw, Raw, Raw) -> Raw;
    PyObject_GetAttr(Raw, Raw) -> Raw;
    PyObject_Str(Raw) -> Raw;
    PySys_GetObject(*const c_char) -> Raw;
    PyThreadState_Get() -> *mut c_void;
    PyThreadState_GetFrame(*mut c_void) -> Raw;
    PyTuple_New(isize) -> Raw;
    PyTuple_SetItem(Raw, isize, Raw) -> c_int;
    PyTuple_GetItem(Raw, isize) -> Raw;
    PyUnicode_FromStringAndSize(*const c_char, isize) -> Raw;
    PyUnicode_InternFromString(*const c_char) -> Raw;
    PyUnicode_AsEncodedString(Raw, *const c_char, *const c_char) -> Raw;
    PyBytes_AsString(Raw) -> *const c_char;
}

static API: OnceLock<Api> = OnceLock::new();

fn symbol(name: &str) -> Option<usize> {
    // SAFETY: the name ends in a zero.
    NonNull::new(unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr().cast()) })
        .map(|address| address.as_ptr() as usize)
}

pub fn load() -> Option<()> {
    let _ = API.set(Api::find()?);
    Some(())
}

#[inline]
fn api() -> &'static Api {
    API.get().expect("it is loaded before Python has any function of ours")
}

/// A reference that is ours to release.
pub struct Owned(NonNull<Object>);

// SAFETY: other threads only move it. It is used and dropped under the GIL.
unsafe impl Send for Owned {}
// SAFETY: as above.
unsafe impl Sync for Owned {}

impl Owned {
    /// Takes a call's result. If the call raised, the exception is dropped.
    #[inline]
    fn new(result: Raw) -> Option<Self> {
        NonNull::new(result).map(Self).or_else(|| {
            // SAFETY: the call has no arguments.
            unsafe { (api().PyErr_Clear)() };
            None
        })
    }

    pub fn int(value: i64) -> Option<Self> {
        // SAFETY: it takes a number.
        Self::new(unsafe { (api().PyLong_FromLongLong)(value) })
    }

    pub fn text(text: &str) -> Option<Self> {
        let (start, length) = (text.as_ptr().cast(), text.len() as isize);
        // SAFETY: the text has that length.
        Self::new(unsafe { (api().PyUnicode_FromStringAndSize)(start, length) })
    }

    pub fn into_raw(self) -> Raw {
        ManuallyDrop::new(self).0.as_ptr()
    }
}

impl Deref for Owned {
    type Target = Object;

    #[inline]
    fn deref(&self) -> &Object {
        // SAFETY: our reference keeps it alive.
        unsafe { self.0.as_ref() }
    }
}

impl Drop for Owned {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: the reference is ours.
        unsafe { (api().Py_DecRef)(self.0.as_ptr()) };
    }
}

/// The name of an attribute, interned at its first use.
pub struct Name(&'static CStr, OnceLock<Option<Owned>>);

impl Name {
    pub const fn new(name: &'static CStr) -> Self {
        Self(name, OnceLock::new())
    }
}

/// `attr!(object.name)` is Python's `object.name`, or `None` if that raises.
macro_rules! attr {
    ($object:ident . $name:ident) => {{
        static NAME: $crate::cpython::Name = $crate::cpython::Name::new(
            match std::ffi::CStr::from_bytes_with_nul(concat!(stringify!($name), "\0").as_bytes()) {
                Ok(name) => name,
                Err(_) => unreachable!(),
            },
        );
        $object.attr(&NAME)
    }};
}
pub(crate) use attr;

impl Object {
    #[inline]
    fn raw(&self) -> Raw {
        std::ptr::from_ref(self).cast_mut()
    }

    /// Python's `id`.
    #[inline]
    pub fn id(&self) -> usize {
        self.raw() as usize
    }

    #[inline]
    pub fn is_none(&self) -> bool {
        self.id() == api().none
    }

    #[inline]
    pub fn keep(&self) -> Owned {
        // SAFETY: the object is alive.
        unsafe { (api().Py_IncRef)(self.raw()) };
        Owned(NonNull::from(self))
    }

    #[inline]
    pub fn attr(&self, name: &Name) -> Option<Owned> {
        // SAFETY: the name is a C string, and both objects are alive.
        unsafe {
            let intern = || Owned::new((api().PyUnicode_InternFromString)(name.0.as_ptr()));
            Owned::new((api().PyObject_GetAttr)(
                self.raw(),
                name.1.get_or_init(intern).as_ref()?.raw(),
            ))
        }
    }

    #[inline]
    pub fn as_int(&self) -> Option<i64> {
        // SAFETY: the object is alive.
        unsafe {
            let value = (api().PyLong_AsLongLong)(self.raw());
            if value == -1 && !(api().PyErr_Occurred)().is_null() {
                (api().PyErr_Clear)();
                return None;
            }
            Some(value)
        }
    }

    /// Python's `str`, up to its first zero.
    pub fn to_text(&self) -> Option<String> {
        // SAFETY: the objects are alive, and a `bytes` ends in a zero.
        unsafe {
            let text = Owned::new((api().PyObject_Str)(self.raw()))?;
            let errors = c"backslashreplace".as_ptr();
            let bytes = Owned::new((api().PyUnicode_AsEncodedString)(text.raw(), null(), errors))?;
            Some(
                CStr::from_ptr((api().PyBytes_AsString)(bytes.raw()))
                    .to_string_lossy()
                    .into_owned(),
            )
        }
    }

    /// An item of a tuple.
    #[inline]
    pub fn item(&self, index: usize) -> Option<&Self> {
        // SAFETY: the call checks the type and the index, and a tuple keeps its items.
        unsafe {
            let item = (api().PyTuple_GetItem)(self.raw(), index as isize).as_ref();
            item.or_else(|| Owned::new(null_mut()).and(None))
        }
    }

    /// The items of a tuple.
    pub fn items(&self) -> impl Iterator<Item = &Self> {
        (0..).map_while(|index| self.item(index))
    }

    /// The items of a list.
    #[inline]
    pub fn list(&self) -> Option<impl Iterator<Item = Owned>> {
        // SAFETY: the calls check the type and the index, and each item is kept at once.
        let (size, item) = unsafe {
            let item = |index| (api().PyList_GetItem)(self.raw(), index).as_ref().map(Self::keep);
            ((api().PyList_Size)(self.raw()), item)
        };
        if size < 0 {
            return Owned::new(null_mut()).and(None);
        }
        Some((0..size).map_while(move |index| item(index).or_else(|| Owned::new(null_mut()))))
    }

    /// Calls it.
    pub fn call(&self, args: &[&Self]) -> Result<Owned, Raised> {
        // SAFETY: each place of the new tuple takes over one reference.
        let tuple = unsafe {
            let tuple = Raised::check((api().PyTuple_New)(args.len() as isize))?;
            for (index, arg) in args.iter().enumerate() {
                (api().PyTuple_SetItem)(tuple.raw(), index as isize, arg.keep().into_raw());
            }
            tuple
        };
        self.call_with(Args { own: None, positional: &tuple, keywords: None })
    }

    /// Calls it with the arguments that one of our functions got.
    #[inline]
    pub fn call_with(&self, args: Args<'_>) -> Result<Owned, Raised> {
        let keywords = args.keywords.map_or(null_mut(), Self::raw);
        // SAFETY: they are a tuple, and a dictionary or null.
        Raised::check(unsafe { (api().PyObject_Call)(self.raw(), args.positional.raw(), keywords) })
    }

    /// How many references there are to it.
    pub fn references(&self) -> i64 {
        // SAFETY: the name is a C string, and `sys` keeps the function.
        let count = unsafe { (api().PySys_GetObject)(c"getrefcount".as_ptr()).as_ref() };
        // The call's arguments refer to it too.
        count
            .and_then(|count| count.call(&[self]).ok()?.as_int())
            .map_or(i64::MAX, |count| count - 1)
    }

    /// The function as a method, for a class's attribute.
    pub fn as_method(&self) -> Option<Owned> {
        // SAFETY: the object is alive.
        Owned::new(unsafe { (api().PyInstanceMethod_New)(self.raw()) })
    }
}

/// An exception that a call raised: its type, value and traceback.
pub struct Raised([Option<Owned>; 3]);

impl Raised {
    #[inline]
    fn check(result: Raw) -> Result<Owned, Self> {
        NonNull::new(result).map(Owned).ok_or_else(|| {
            let [mut kind, mut value, mut traceback] = [null_mut(); 3];
            // SAFETY: it writes three references or nulls.
            unsafe { (api().PyErr_Fetch)(&mut kind, &mut value, &mut traceback) };
            Self([kind, value, traceback].map(|part| NonNull::new(part).map(Owned)))
        })
    }

    pub fn message(&self) -> String {
        self.0[1].as_ref().and_then(|value| value.to_text()).unwrap_or_default()
    }

    /// Raises it again. Return the result to Python.
    pub fn restore(self) -> Raw {
        let [kind, value, traceback] = self.0.map(|part| part.map_or(null_mut(), Owned::into_raw));
        // SAFETY: it takes over the three references.
        unsafe { (api().PyErr_Restore)(kind, value, traceback) };
        null_mut()
    }
}

/// The arguments of one of our functions.
#[derive(Clone, Copy)]
pub struct Args<'a> {
    /// What the function was bound to.
    pub own: Option<&'a Object>,
    positional: &'a Object,
    keywords: Option<&'a Object>,
}

impl<'a> Args<'a> {
    #[inline]
    pub fn get(self, index: usize) -> Option<&'a Object> {
        self.positional.item(index)
    }

    #[inline]
    pub fn int(self, index: usize) -> Option<i64> {
        self.get(index)?.as_int()
    }

    pub fn text(self, index: usize) -> Option<String> {
        self.get(index)?.to_text()
    }
}

/// A `PyMethodDef`.
#[repr(C)]
pub struct Function {
    name: *const c_char,
    call: for<'a> extern "C" fn(Option<&'a Object>, &'a Object, Option<&'a Object>) -> Raw,
    flags: c_int,
    doc: *const c_char,
}

// SAFETY: it points only to constants.
unsafe impl Sync for Function {}

impl Function {
    pub const fn new(
        name: &'static CStr,
        call: for<'a> extern "C" fn(Option<&'a Object>, &'a Object, Option<&'a Object>) -> Raw,
    ) -> Self {
        const VARARGS_AND_KEYWORDS: c_int = 3;
        Self { name: name.as_ptr(), call, flags: VARARGS_AND_KEYWORDS, doc: null() }
    }

    /// A Python function, whose calls get `own` too.
    pub fn bind(&'static self, own: Option<&Object>) -> Option<Owned> {
        let own = own.map_or(null_mut(), Object::raw);
        // SAFETY: the definition lasts for ever.
        Owned::new(unsafe { (api().PyCFunction_NewEx)(self, own, null_mut()) })
    }
}

/// What one of our functions may return.
pub trait Reply {
    fn into_raw(self) -> Raw;
}

/// Nothing that goes wrong here is raised into the job: Python gets `None`.
impl Reply for Option<Owned> {
    #[inline]
    fn into_raw(self) -> Raw {
        // SAFETY: `None` lasts for ever.
        self.unwrap_or_else(|| unsafe { &*(api().none as Raw) }.keep()).into_raw()
    }
}

impl Reply for Result<Owned, Raised> {
    #[inline]
    fn into_raw(self) -> Raw {
        self.map_or_else(Raised::restore, Owned::into_raw)
    }
}

#[inline(always)]
pub fn answer<'a, R: Reply>(
    body: impl FnOnce(Args<'a>) -> R,
    own: Option<&'a Object>,
    positional: &'a Object,
    keywords: Option<&'a Object>,
) -> Raw {
    let reply = collscope_profiler::resident::guarded(|| body(Args { own, positional, keywords }));
    reply.map_or_else(|| None.into_raw(), Reply::into_raw)
}

/// The definition of a Python function with this name and body.
macro_rules! function {
    ($name:literal, $body:path) => {{
        use $crate::cpython::{Function, Object, answer};
        extern "C" fn call(
            own: Option<&Object>,
            args: &Object,
            keywords: Option<&Object>,
        ) -> *mut Object {
            answer($body, own, args, keywords)
        }
        static FUNCTION: Function = Function::new($name, call);
        &FUNCTION
    }};
}
pub(crate) use function;

pub fn dict(functions: &[&'static Function]) -> Option<Owned> {
    // SAFETY: the objects are alive, and the names are C strings.
    unsafe {
        let dict = Owned::new((api().PyDict_New)())?;
        for function in functions {
            (api().PyDict_SetItemString)(dict.raw(), function.name, function.bind(None)?.raw());
        }
        Some(dict)
    }
}

/// The interpreter's state for one thread.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Thread(usize);

impl Thread {
    #[inline]
    pub fn current() -> Self {
        // SAFETY: the call has no arguments.
        Self(unsafe { (api().PyThreadState_Get)() } as usize)
    }

    /// Its innermost frame.
    ///
    /// # Safety
    /// The thread has not ended.
    #[inline]
    pub unsafe fn frame(self) -> Option<Frame> {
        // SAFETY: the state is alive.
        Owned::new(unsafe { (api().PyThreadState_GetFrame)(self.0 as *mut c_void) }).map(Frame)
    }
}

/// A frame of Python's stack.
pub struct Frame(Owned);

impl Frame {
    #[inline]
    pub fn code(&self) -> Option<Owned> {
        // SAFETY: it is a frame, and alive.
        Owned::new(unsafe { (api().PyFrame_GetCode)(self.0.raw()) })
    }

    #[inline]
    pub fn caller(&self) -> Option<Self> {
        // SAFETY: it is a frame, and alive.
        Owned::new(unsafe { (api().PyFrame_GetBack)(self.0.raw()) }).map(Self)
    }

    #[inline]
    pub fn object(&self) -> &Object {
        &self.0
    }
}

/// Has the main thread run a function when it next runs Python. This needs no GIL, but the
/// interpreter must not be shutting down.
pub fn call_soon(function: extern "C" fn(*mut c_void) -> c_int) -> bool {
    // SAFETY: the function ignores its argument.
    unsafe { (api().Py_AddPendingCall)(function, null_mut()) == 0 }
}
