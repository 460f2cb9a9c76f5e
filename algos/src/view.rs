//! Borrowed buffers whose element type is known at run time.

use std::marker::PhantomData;
use std::ops::Range;

use collscope_model::DType;

use crate::Element;
use crate::memory::Region;

/// Given as a call's input, says that the input lies in the output buffer.
///
/// That buffer is then the op's larger one. Where the other is a rank's share (the input of an
/// allgather or gather, the output of a reduce-scatter or scatter), it is this rank's part of it.
#[derive(Clone, Copy, Debug)]
pub struct InPlace;

/// What a call reads: made from `&[T]`, `&Vec<T>`, `&[T; N]`, `&Buffer<T>` or [`InPlace`].
#[derive(Clone, Copy, Debug)]
pub struct Input<'a> {
    pub(crate) region: Region<'a>,
    /// `None` for [`InPlace`].
    pub(crate) dtype: Option<DType>,
}

/// What a call writes: made from `&mut [T]`, `&mut Vec<T>`, `&mut [T; N]` or `&mut Buffer<T>`.
#[derive(Debug)]
pub struct Output<'a> {
    pub(crate) region: Region<'a>,
    pub(crate) dtype: DType,
    exclusive: PhantomData<&'a mut [u8]>,
}

impl<'a> Input<'a> {
    /// `len` elements at an address in the backend's memory: a device pointer on `cuda` and `nccl`.
    ///
    /// # Safety
    ///
    /// The memory must stay readable and unchanged until the op has finished. On a backend with
    /// a stream, that is later than the call's return.
    #[inline]
    pub unsafe fn from_raw(address: u64, len: usize, dtype: DType) -> Self {
        Self { region: Region::raw(address, len, dtype), dtype: Some(dtype) }
    }

    /// The same bytes as elements of another type. Bytes left over at the end are dropped.
    #[inline]
    pub fn cast(self, dtype: DType) -> Self {
        Self { region: self.region.whole_elements(dtype), dtype: self.dtype.and(Some(dtype)) }
    }

    /// These elements only.
    ///
    /// # Panics
    ///
    /// If the range is out of bounds.
    #[inline]
    #[track_caller]
    pub fn slice(self, range: Range<usize>) -> Self {
        Self { region: self.region.elements(range, self.dtype.unwrap_or(DType::U8)), ..self }
    }
}

impl<'a> Output<'a> {
    #[inline]
    pub(crate) fn new(region: Region<'a>, dtype: DType) -> Self {
        Self { region, dtype, exclusive: PhantomData }
    }

    /// `len` elements at an address in the backend's memory: a device pointer on `cuda` and `nccl`.
    ///
    /// # Safety
    ///
    /// The memory must stay writable and otherwise unused until the op has finished. It may
    /// overlap the call's input only as [`InPlace`] describes.
    #[inline]
    pub unsafe fn from_raw(address: u64, len: usize, dtype: DType) -> Self {
        Self::new(Region::raw(address, len, dtype), dtype)
    }

    /// The same bytes as elements of another type. Bytes left over at the end are dropped.
    #[inline]
    pub fn cast(self, dtype: DType) -> Self {
        Self::new(self.region.whole_elements(dtype), dtype)
    }

    /// These elements only.
    ///
    /// # Panics
    ///
    /// If the range is out of bounds.
    #[inline]
    #[track_caller]
    pub fn slice(self, range: Range<usize>) -> Self {
        Self::new(self.region.elements(range, self.dtype), self.dtype)
    }

    /// The first `mid` elements and the rest, so that the calls of a group can share a buffer.
    ///
    /// # Panics
    ///
    /// If there are fewer than `mid` elements.
    #[track_caller]
    pub fn split_at(self, mid: usize) -> (Self, Self) {
        let part = |range| Self::new(self.region.elements(range, self.dtype), self.dtype);
        (part(0..mid), part(mid..self.region.bytes / self.dtype.size()))
    }
}

impl From<InPlace> for Input<'_> {
    #[inline]
    fn from(_: InPlace) -> Self {
        Self { region: Region::EMPTY, dtype: None }
    }
}

impl<'a, T: Element> From<&'a [T]> for Input<'a> {
    #[inline]
    fn from(slice: &'a [T]) -> Self {
        Self { region: Region::host(slice.as_ptr(), slice.len()), dtype: Some(T::DTYPE) }
    }
}

impl<'a, T: Element> From<&'a mut [T]> for Output<'a> {
    #[inline]
    fn from(slice: &'a mut [T]) -> Self {
        Self::new(Region::host(slice.as_mut_ptr(), slice.len()), T::DTYPE)
    }
}

macro_rules! as_slices {
    ($([$($generics:tt)*] $type:ty),+) => {$(
        impl<'a, T: Element, $($generics)*> From<&'a $type> for Input<'a> {
            #[inline]
            fn from(values: &'a $type) -> Self {
                values.as_slice().into()
            }
        }

        impl<'a, T: Element, $($generics)*> From<&'a mut $type> for Output<'a> {
            #[inline]
            fn from(values: &'a mut $type) -> Self {
                values.as_mut_slice().into()
            }
        }
    )+};
}

as_slices!([] Vec<T>, [const N: usize] [T; N]);

// The closure given to `Comm::start` sees all its buffers as `&mut`, inputs too.
impl<'a, B: ?Sized> From<&'a mut B> for Input<'a>
where
    &'a B: Into<Input<'a>>,
{
    #[inline]
    fn from(buffer: &'a mut B) -> Self {
        <&'a B>::into(buffer)
    }
}
