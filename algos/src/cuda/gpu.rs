//! The machine's GPUs, as both GPU backends use them.

use collscope_profiler::gpu::GpuError;
use collscope_profiler::gpu::driver::{self, Context, Stream, call, sys};
use parking_lot::Mutex;
use sys::CUdevice_attribute as Attribute;

use crate::transport::Setup;
use crate::{Backend, Error, ErrorKind};

impl From<GpuError> for Error {
    fn from(error: GpuError) -> Self {
        Self::new(ErrorKind::System, error.to_string())
    }
}

pub(crate) fn unavailable(backend: Backend, why: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Unavailable, format!("the {backend} backend cannot run: {why}"))
}

pub(crate) fn gpu_count(backend: Backend) -> Result<u32, Error> {
    let mut count = 0;
    // SAFETY: the driver is loaded, and the pointer is valid.
    let counted = driver::load().and_then(|()| unsafe { call!(cuDeviceGetCount(&mut count)) });
    counted.map_err(|error| unavailable(backend, error))?;
    if count > 0 { Ok(count as u32) } else { Err(unavailable(backend, "there is no GPU")) }
}

/// A device and its primary context. It lasts as long as the process.
pub(crate) struct Gpu {
    pub ordinal: u32,
    pub device: sys::CUdevice,
    pub context: Context,
    /// Copies to and from the host have a stream of their own. On a stream with a collective in
    /// it they would wait inside the driver, where no timeout can reach them.
    copies: Mutex<Stream>,
}

impl Gpu {
    /// The builder's device; else ranks take the machine's in turn.
    pub fn for_rank(backend: Backend, setup: &Setup) -> Result<&'static Self, Error> {
        let gpus = backend.gpus()?;
        let local_rank = setup.launcher.as_ref().and_then(|launcher| launcher.local_rank);
        match setup.device {
            Some(device) if device >= gpus => {
                Err(Error::invalid(format!("there is no device {device} among {gpus} GPUs")))
            }
            Some(device) => Self::get(device),
            None => Self::get(local_rank.unwrap_or(setup.place()?.0) % gpus),
        }
    }

    pub fn get(ordinal: u32) -> Result<&'static Self, Error> {
        static GPUS: Mutex<Vec<&Gpu>> = Mutex::new(Vec::new());
        let mut gpus = GPUS.lock();
        if let Some(gpu) = gpus.iter().find(|gpu| gpu.ordinal == ordinal) {
            return Ok(gpu);
        }
        let mut device = 0;
        // SAFETY: the pointer is valid.
        unsafe { call!(cuDeviceGet(&mut device, ordinal as i32))? };
        let context = Context::primary(device)?;
        let _inside = context.enter_beside_captures()?;
        let copies = Mutex::new(Stream::create()?);
        let gpu = Box::leak(Box::new(Self { ordinal, device, context, copies }));
        gpus.push(gpu);
        Ok(gpu)
    }

    pub fn attribute(&self, attribute: Attribute) -> Result<u32, Error> {
        let mut value = 0;
        // SAFETY: the pointer is valid.
        unsafe { call!(cuDeviceGetAttribute(&mut value, attribute, self.device))? };
        Ok(value as u32)
    }

    /// The same in every process, whatever `CUDA_VISIBLE_DEVICES` says.
    pub fn uuid(&self) -> Result<[u8; 16], Error> {
        let mut uuid = sys::CUuuid { bytes: [0; 16] };
        // SAFETY: the pointer is valid.
        unsafe { call!(cuDeviceGetUuid(&mut uuid, self.device))? };
        Ok(uuid.bytes.map(|byte| byte.to_ne_bytes()[0]))
    }

    /// The error that a kernel's fault has left in the context, if any.
    pub fn fault(&self) -> Option<Error> {
        let copies = self.copies.try_lock()?;
        let query = self.context.enter_beside_captures().and_then(|_inside| copies.is_idle());
        query.err().map(|error| Error::system(&format!("use GPU {}", self.ordinal), error))
    }

    /// Enqueues something on the stream for copies, and waits for it.
    pub fn on_copy_stream(
        &self,
        enqueue: impl FnOnce(sys::CUstream) -> Result<(), GpuError>,
    ) -> Result<(), Error> {
        let _inside = self.context.enter_beside_captures()?;
        let stream = self.copies.lock();
        enqueue(stream.raw())?;
        Ok(stream.synchronize()?)
    }

    /// Uses the rank's own stream if that is idle. A small upload goes through the GPU's queues
    /// for kernels, and the stream for copies may share one with a peer that is waiting for us.
    ///
    /// # Safety
    ///
    /// `to` must have room on this device, and `from` must be readable.
    pub unsafe fn upload(
        &self,
        own: Option<Stream>,
        to: u64,
        from: *const u8,
        bytes: usize,
    ) -> Result<(), Error> {
        // SAFETY: the caller's promise.
        let copy = |on| unsafe { call!(cuMemcpyHtoDAsync_v2(to, from.cast(), bytes, on)) };
        let _inside = self.context.enter_beside_captures()?;
        match own {
            _ if bytes == 0 => Ok(()),
            Some(own) if !own.is_capturing()? && own.is_idle()? => {
                Ok(copy(own.raw()).and_then(|()| own.synchronize())?)
            }
            _ => self.on_copy_stream(copy),
        }
    }

    /// # Safety
    ///
    /// `from` must lie on this device, and `to` must be writable.
    pub unsafe fn download(&self, to: *mut u8, from: u64, bytes: usize) -> Result<(), Error> {
        if bytes == 0 {
            return Ok(());
        }
        // SAFETY: the caller's promise.
        self.on_copy_stream(|on| unsafe { call!(cuMemcpyDtoHAsync_v2(to.cast(), from, bytes, on)) })
    }
}
