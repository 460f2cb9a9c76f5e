//! The program and the shared libraries that are loaded.

use std::ffi::{CStr, OsStr, c_int, c_void};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use collscope_model::job::CodeAddress;

const NT_GNU_BUILD_ID: usize = 3;

pub(crate) struct Module {
    pub path: PathBuf,
    pub addresses: Range<usize>,
    /// What the loader added to the file's addresses.
    bias: usize,
    build_id: String,
}

impl Module {
    /// The one that holds an address.
    pub fn at(address: usize) -> Option<Self> {
        type Search = (usize, Option<Module>);
        unsafe extern "C" fn visit(
            info: *mut libc::dl_phdr_info,
            _: usize,
            it: *mut c_void,
        ) -> c_int {
            // SAFETY: the loader gives a valid record, and `it` is the search below.
            let (info, (address, found)) = unsafe { (&*info, &mut *it.cast::<Search>()) };
            *found = Module::holding(*address, info);
            found.is_some().into()
        }
        let mut search: Search = (address, None);
        // SAFETY: the callback gets the type that it expects.
        unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut search).cast()) };
        search.1
    }

    fn holding(address: usize, info: &libc::dl_phdr_info) -> Option<Self> {
        let bias = info.dlpi_addr as usize;
        // SAFETY: the loader's record points to this many headers, and to a C string.
        let (headers, name) = unsafe {
            let headers = std::slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into());
            (headers, CStr::from_ptr(info.dlpi_name))
        };
        let segments = |kind: u32| {
            headers.iter().filter(move |header| header.p_type == kind).map(|header| {
                let start = bias.wrapping_add(header.p_vaddr as usize);
                start..start + header.p_memsz as usize
            })
        };
        let loaded = || segments(libc::PT_LOAD);
        let addresses = loaded().next()?.start..loaded().next_back()?.end;
        loaded().find(|segment| segment.contains(&address))?;
        let mapped = |notes: &Range<usize>| loaded().any(|segment| segment.contains(&notes.start));
        let build_id = segments(libc::PT_NOTE).filter(mapped).find_map(|notes| {
            // SAFETY: the notes lie in a loaded segment.
            build_id(unsafe { std::slice::from_raw_parts(notes.start as *const u8, notes.len()) })
        });
        let path = match name.to_bytes() {
            [] => std::env::current_exe().unwrap_or_default(),
            name => OsStr::from_bytes(name).into(),
        };
        Some(Self { path, addresses, bias, build_id: build_id.unwrap_or_default() })
    }

    pub fn file_name(&self) -> &str {
        self.path.file_name().and_then(OsStr::to_str).unwrap_or_default()
    }

    /// An address in it, as a reader in another process can find it again.
    pub fn locate(&self, address: usize) -> CodeAddress {
        let path = std::path::absolute(&self.path).unwrap_or_default();
        CodeAddress {
            module: path.to_string_lossy().into(),
            build_id: self.build_id.as_str().into(),
            offset: address.wrapping_sub(self.bias) as u64,
        }
    }
}

/// Each note is the sizes of its name and its value, its type, the name and the value.
fn build_id(mut notes: &[u8]) -> Option<String> {
    loop {
        let (header, rest) = notes.split_first_chunk::<12>()?;
        let [name, value, kind] =
            [0, 1, 2].map(|n| u32::from_ne_bytes(header.as_chunks().0[n]) as usize);
        let (name, rest) = rest.split_at_checked(name.next_multiple_of(4))?;
        if kind == NT_GNU_BUILD_ID && name == b"GNU\0" {
            return Some(rest.get(..value)?.iter().map(|byte| format!("{byte:02x}")).collect());
        }
        notes = rest.get(value.next_multiple_of(4)..)?;
    }
}
