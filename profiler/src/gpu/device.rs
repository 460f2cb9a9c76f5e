//! What the timers of one CUDA context share. It lasts as long as the process.

use parking_lot::Mutex;

use super::GpuError;
use super::clock::Clock;
use super::driver::{Context, Kernel, Stream, check, status, sys};
use super::log::Log;

pub(super) struct Device {
    pub context: Context,
    /// Our own, and never behind the application's work.
    pub stream: Stream,
    pub op_begin: Kernel,
    pub op_end: Kernel,
    mark: Kernel,
    pub clock: Mutex<Clock>,
    /// Those of dropped timers.
    pub spare_logs: Mutex<Vec<Log>>,
}

impl Device {
    /// The context must be current.
    pub fn of(context: Context) -> Result<&'static Self, GpuError> {
        static DEVICES: Mutex<Vec<(u64, &Device)>> = Mutex::new(Vec::new());
        let id = context.id()?;
        let mut devices = DEVICES.lock();
        if let Some((_, device)) = devices.iter().find(|(known, _)| *known == id) {
            return Ok(device);
        }
        let names = [
            c"collscope_op_begin",
            c"collscope_op_end",
            c"collscope_mark",
            c"collscope_read_clock",
        ];
        let [op_begin, op_end, mark, read_clock] =
            Kernel::load(include_str!("kernels/timer.ptx"), names)?;
        let stream = Stream::create()?;
        let clock = Mutex::new(Clock::new(stream, read_clock)?);
        let spare_logs = Mutex::default();
        let device = Box::leak(Box::new(Self {
            context,
            stream,
            op_begin,
            op_end,
            mark,
            clock,
            spare_logs,
        }));
        devices.push((id, device));
        Ok(device)
    }

    pub fn empty_log(&self) -> Result<Log, GpuError> {
        let spare = self.spare_logs.lock().pop();
        let log = spare.map_or_else(Log::new, Ok)?;
        log.reset(self.stream)?;
        Ok(log)
    }

    /// Has the stream write a word when it gets here. Unlike an event, this needs no pool, and
    /// the collector can see it without taking the driver's locks.
    ///
    /// # Safety
    ///
    /// The address must be that of a mark.
    #[inline]
    pub unsafe fn mark(&self, stream: Stream, address: u64, token: u32) -> Result<(), GpuError> {
        let unsupported = sys::CUresult::CUDA_ERROR_NOT_SUPPORTED as i32;
        // SAFETY: the caller's promise. The kernel takes the address and the value.
        unsafe {
            match status!(cuStreamWriteValue32_v2(stream.raw(), address, token, 0)) {
                result if result == unsupported => {
                    self.mark.launch(stream, (1, 1), &[address, token.into()])
                }
                result => check("cuStreamWriteValue32", result),
            }
        }
    }
}
