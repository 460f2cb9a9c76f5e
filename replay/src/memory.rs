//! A call's buffer: the process's own memory, or the communicator's.

use std::borrow::Cow;
use std::fs;
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result};
use collscope_algos::{Backend, Buffer, Comm, DType, Input, Output};
use collscope_config::parse_size;
use collscope_model::text;

const PAGE: usize = 4096;

/// The bytes that this machine has free, or the limit of a job or container if that is less.
pub fn available() -> Option<u64> {
    let read = |path: &Path| fs::read_to_string(path).unwrap_or_default();
    let (info, groups) = (read("/proc/meminfo".as_ref()), read("/proc/self/cgroup".as_ref()));
    let free = info.lines().filter_map(|line| line.strip_prefix("MemAvailable:")).map(String::from);
    let groups =
        groups.lines().filter_map(|line| match line.split_once(':')?.1.split_once(":/")? {
            ("", group) => Some(("/sys/fs/cgroup", group, "memory.max")),
            ("memory", group) => Some(("/sys/fs/cgroup/memory", group, "memory.limit_in_bytes")),
            _ => None,
        });
    let limits = groups.flat_map(|(root, group, file)| {
        Path::new(group).ancestors().map(move |group| read(&Path::new(root).join(group).join(file)))
    });
    free.chain(limits).filter_map(|size| parse_size(&size).ok()).min()
}

/// Where buffers come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Buffers {
    /// Ordinary memory of each rank
    Private,
    /// The communicator's allocator: shared memory, or device memory on a GPU
    Shared,
}

impl Buffers {
    /// Only `host` is built for ordinary memory; the others pay a copy each way for it.
    pub fn usual(comm: &Comm) -> Self {
        if comm.backend() == Backend::Host { Self::Private } else { Self::Shared }
    }
}

/// Bytes that calls see as elements. Every range is in elements.
pub struct Memory {
    dtype: DType,
    store: Store,
}

enum Store {
    /// The bytes, and where the first whole page begins.
    Private(Vec<u8>, usize),
    Shared(Buffer<u8>),
}

impl Memory {
    /// Zeroed room for `len` elements.
    pub fn new(comm: &Comm, buffers: Buffers, dtype: DType, len: usize) -> Result<Self> {
        let bytes = len * dtype.size();
        let store = match buffers {
            Buffers::Shared => Store::Shared(comm.alloc(bytes)?),
            Buffers::Private => {
                let mut all = Vec::new();
                all.try_reserve_exact(bytes + PAGE)
                    .with_context(|| format!("cannot allocate {}", text::bytes(bytes as u64)))?;
                all.resize(bytes + PAGE, 0);
                let start = all.as_ptr().align_offset(PAGE);
                Store::Private(all, start)
            }
        };
        Ok(Self { dtype, store })
    }

    #[inline]
    pub fn input(&self, range: Range<usize>) -> Input<'_> {
        let all = match &self.store {
            Store::Private(all, start) => Input::from(&all[*start..]),
            Store::Shared(buffer) => buffer.input(),
        };
        all.cast(self.dtype).slice(range)
    }

    #[inline]
    pub fn output(&mut self, range: Range<usize>) -> Output<'_> {
        let all = match &mut self.store {
            Store::Private(all, start) => Output::from(&mut all[*start..]),
            Store::Shared(buffer) => buffer.output(),
        };
        all.cast(self.dtype).slice(range)
    }

    /// The bytes of these elements, unless they are on a device.
    #[inline]
    pub fn on_host(&mut self, range: Range<usize>) -> Option<&mut [u8]> {
        let range = self.bytes(range);
        match &mut self.store {
            Store::Private(all, start) => Some(&mut all[*start..][range]),
            Store::Shared(buffer) => Some(&mut buffer.as_mut_slice()?[range]),
        }
    }

    /// Has `fill` write all the bytes of these elements.
    pub fn write(&mut self, range: Range<usize>, fill: impl FnOnce(&mut [u8])) -> Result<()> {
        let bytes = self.bytes(range.clone());
        if let Some(own) = self.on_host(range) {
            fill(own);
        } else if let Store::Shared(buffer) = &mut self.store {
            let mut staged = vec![0; bytes.len()];
            fill(&mut staged);
            buffer.upload(bytes.start, &staged)?;
        }
        Ok(())
    }

    /// The bytes of these elements, once the calls made so far have finished.
    pub fn read(&self, range: Range<usize>) -> Result<Cow<'_, [u8]>> {
        let range = self.bytes(range);
        let buffer = match &self.store {
            Store::Private(all, start) => return Ok(all[*start..][range].into()),
            Store::Shared(buffer) => buffer,
        };
        if let Some(all) = buffer.as_slice() {
            return Ok(all[range].into());
        }
        let mut copy = vec![0; range.len()];
        buffer.download(range.start, &mut copy)?;
        Ok(copy.into())
    }

    #[inline]
    fn bytes(&self, range: Range<usize>) -> Range<usize> {
        range.start * self.dtype.size()..range.end * self.dtype.size()
    }
}
