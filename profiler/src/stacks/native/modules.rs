//! The program and the shared libraries that are loaded, and their unwinding tables.

use std::ffi::{CStr, c_int, c_void};
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};

use collscope_model::job::CodeAddress;
use framehop::ExplicitModuleSectionInfo;
use libc::{Elf64_Phdr, dl_phdr_info};

/// Version 1 of `.eh_frame_hdr`, which then gives `.eh_frame` as a 32-bit distance from itself.
const TABLE_START: [u8; 2] = [1, 0x1b];
const BUILD_ID_NOTE: u32 = 3;

pub(super) struct Module<'a> {
    path: &'a CStr,
    /// What is added to an address in the file.
    bias: u64,
    segments: &'a [Elf64_Phdr],
}

/// Runs `work` under the loader's lock, so that no module is unloaded meanwhile.
pub(super) fn while_loaded<T>(mut work: impl FnMut(&[Module<'_>]) -> T) -> Option<T> {
    let mut result = None;
    each_module(&mut |_| {
        let mut modules = Vec::new();
        each_module(&mut |info| {
            // SAFETY: the loader's data lasts while its lock is held, which the outer call does.
            modules.push(unsafe {
                let segments = std::slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into());
                Module { path: CStr::from_ptr(info.dlpi_name), bias: info.dlpi_addr, segments }
            });
            true
        });
        result = catch_unwind(AssertUnwindSafe(|| work(&modules))).ok();
        false
    });
    result
}

/// A file that is loaded, and an address in it.
pub struct LoadedFile {
    /// Where the whole file is in memory.
    pub addresses: Range<usize>,
    /// The address, as a reader in another process can find it again.
    pub place: CodeAddress,
}

impl LoadedFile {
    /// The file that holds an address.
    pub fn at(address: usize) -> Option<Self> {
        let holding = |module: &Module<'_>| {
            let (place, memory) = (module.locate(address as u64)?, module.memory());
            Some(Self { addresses: memory.start as usize..memory.end as usize, place })
        };
        while_loaded(|modules| modules.iter().find_map(holding))?
    }

    /// Its name, without the folder.
    pub fn name(&self) -> &str {
        self.place.module.rsplit('/').next().unwrap_or_default()
    }
}

/// Calls `visit` until it says false.
fn each_module(mut visit: &mut dyn FnMut(&dl_phdr_info) -> bool) {
    unsafe extern "C" fn call(info: *mut dl_phdr_info, _: usize, visit: *mut c_void) -> c_int {
        // SAFETY: the loader passes a valid `info`, and the pointer that it was given below.
        unsafe { (!(*visit.cast::<&mut dyn FnMut(&dl_phdr_info) -> bool>())(&*info)).into() }
    }
    // SAFETY: the callback is used only during the call.
    unsafe { libc::dl_iterate_phdr(Some(call), (&raw mut visit).cast()) };
}

impl<'a> Module<'a> {
    /// The addresses in the file of each segment of one kind.
    fn spans(&self, kind: u32) -> impl Iterator<Item = Range<u64>> {
        let segments = self.segments.iter().filter(move |segment| segment.p_type == kind);
        segments.map(|segment| segment.p_vaddr..segment.p_vaddr + segment.p_filesz)
    }

    /// The memory from an address in the file to the end of its segment.
    fn bytes_from(&self, start: u64) -> Option<&'a [u8]> {
        let end = self.spans(libc::PT_LOAD).find(|span| span.contains(&start))?.end;
        let first = self.bias.wrapping_add(start) as *const u8;
        // SAFETY: it lies in a segment that is loaded for 'a.
        Some(unsafe { std::slice::from_raw_parts(first, (end - start) as usize) })
    }

    fn memory(&self) -> Range<u64> {
        let start = self.spans(libc::PT_LOAD).map(|span| span.start).min().unwrap_or(0);
        let end = self.spans(libc::PT_LOAD).map(|span| span.end).max().unwrap_or(0);
        self.bias.wrapping_add(start)..self.bias.wrapping_add(end)
    }

    fn tables(&self) -> Option<ExplicitModuleSectionInfo<&'a [u8]>> {
        let span = self.spans(libc::PT_GNU_EH_FRAME).next()?;
        let index = self.bytes_from(span.start).filter(|index| index.starts_with(&TABLE_START))?;
        let distance = i32::from_ne_bytes(*index.get(4..)?.first_chunk()?);
        let start = (span.start + 4).wrapping_add_signed(distance.into());
        let table = self.bytes_from(start)?;
        Some(ExplicitModuleSectionInfo {
            eh_frame_svma: Some(start..start + table.len() as u64),
            eh_frame: Some(table),
            eh_frame_hdr_svma: Some(span),
            eh_frame_hdr: Some(index),
            ..Default::default()
        })
    }

    pub fn for_unwinding(&self) -> framehop::Module<&'a [u8]> {
        framehop::Module::new(
            String::new(),
            self.memory(),
            self.bias,
            self.tables().unwrap_or_default(),
        )
    }

    fn build_id(&self) -> Option<&'a [u8]> {
        self.spans(libc::PT_NOTE).find_map(|span| {
            let mut notes = self.bytes_from(span.start)?.get(..(span.end - span.start) as usize)?;
            loop {
                let field = |at: usize| Some(u32::from_ne_bytes(*notes.get(at..)?.first_chunk()?));
                let (name, body) = (field(0)? as usize, field(4)? as usize);
                let start = 12 + name.next_multiple_of(4);
                if field(8)? == BUILD_ID_NOTE && notes.get(12..start)? == b"GNU\0" {
                    return notes.get(start..start + body);
                }
                notes = notes.get(start + body.next_multiple_of(4)..)?;
            }
        })
    }

    /// The address as it is in the file, if it is in this module.
    pub fn locate(&self, address: u64) -> Option<CodeAddress> {
        self.memory().contains(&address).then(|| {
            let path = match self.path.to_string_lossy() {
                name if name.is_empty() => std::env::current_exe().unwrap_or_default(),
                name => std::fs::canonicalize(&*name).unwrap_or_else(|_| (*name).into()),
            };
            let build_id = self.build_id().unwrap_or_default().iter();
            CodeAddress {
                module: path.to_string_lossy().into(),
                build_id: build_id.map(|byte| format!("{byte:02x}")).collect::<String>().into(),
                offset: address.wrapping_sub(self.bias),
            }
        })
    }
}
