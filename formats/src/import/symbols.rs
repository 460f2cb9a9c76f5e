//! Turns the addresses that a record keeps into functions, files and lines.
//!
//! A binary is used only if it is the one that ran, by its build id. Its separate debug file, where
//! a distribution installs those, comes first.

use std::borrow::Cow;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use addr2line::Loader;
use collscope_model::job::{Call, CodeAddress, Frame, JobBuilder, StackFrame};
use object::{Object, ObjectSymbol, ReadCache, SymbolKind};
use rustc_hash::FxHashMap;

const DEBUG_FILES: &str = "/usr/lib/debug/.build-id";

/// Gives every call and stack frame that has only an address the frames that it stands for.
pub(super) fn resolve(job: &mut JobBuilder) {
    let mut symbols = Symbols::default();
    for rank in job.ranks_mut().iter_mut().filter(|rank| rank.source.is_own_file()) {
        // Many ops share one call. The old one is kept, so that its address is not used again.
        let mut done: FxHashMap<*const Call, [Arc<Call>; 2]> = FxHashMap::default();
        let sites = rank.members.iter_mut().flat_map(|member| &mut member.sites);
        for call in rank.ops.iter_mut().map(|op| &mut op.call).chain(sites.map(|it| &mut it.call)) {
            let Some(address) = &call.return_address else { continue };
            let [_, named] = done.entry(Arc::as_ptr(call)).or_insert_with(|| {
                let stack = Some(symbols.frames(address));
                [call.clone(), Arc::new(Call { stack, ..Call::clone(call) })]
            });
            *call = named.clone();
        }
        for stack in rank.stacks.iter_mut().flat_map(|stacks| &mut stacks.threads) {
            let named = |frame: StackFrame| match &frame.address {
                Some(address) => {
                    let at = |found: &Frame| StackFrame { frame: found.clone(), ..frame.clone() };
                    symbols.frames(address).iter().map(at).collect()
                }
                None => vec![frame],
            };
            stack.frames = std::mem::take(&mut stack.frames).into_iter().flat_map(named).collect();
        }
    }
    symbols.warnings.into_iter().for_each(|warning| job.warn(warning));
}

#[derive(Default)]
struct Symbols {
    binaries: FxHashMap<[Arc<str>; 2], Option<Binary>>,
    frames: FxHashMap<CodeAddress, Arc<[Frame]>>,
    warnings: Vec<String>,
}

impl Symbols {
    /// The frames of the call that returns to an address, innermost first. There is at least one.
    fn frames(&mut self, address: &CodeAddress) -> Arc<[Frame]> {
        if let Some(frames) = self.frames.get(address) {
            return frames.clone();
        }
        let key = [address.module.clone(), address.build_id.clone()];
        let binary = self.binaries.entry(key).or_insert_with(|| {
            let binary = Binary::find(address);
            if binary.is_none() && Path::new(&*address.module).is_file() {
                self.warnings.push(format!(
                    "{} is not the build that ran, so its call sites are given as addresses",
                    address.module
                ));
            }
            binary
        });
        // The call is the instruction before the one that it returns to.
        let call = address.offset.saturating_sub(1);
        let frames: Arc<[Frame]> = match binary.as_ref().and_then(|binary| binary.lines(call)) {
            Some(frames) => frames.into(),
            None => {
                let function = binary.as_ref().and_then(|binary| binary.function(call));
                [Frame { function, ..address.frame() }].into()
            }
        };
        self.frames.entry(address.clone()).or_insert(frames).clone()
    }
}

struct Binary {
    dwarf: Option<Loader>,
    /// Each function's first address, size and name, by address.
    functions: Vec<(u64, u64, Box<str>)>,
}

impl Binary {
    fn find(address: &CodeAddress) -> Option<Self> {
        let id = &*address.build_id;
        let is_hex = id.len() > 2 && id.bytes().all(|byte| byte.is_ascii_hexdigit());
        let debug = is_hex.then(|| format!("{DEBUG_FILES}/{}/{}.debug", &id[..2], &id[2..]));
        let paths = debug.as_deref().into_iter().chain([&*address.module]).map(PathBuf::from);
        paths.filter(|path| path.is_file()).find_map(|path| Self::open(&path, id))
    }

    fn open(path: &Path, build_id: &str) -> Option<Self> {
        let cache = ReadCache::new(File::open(path).ok()?);
        let file = object::File::parse(&cache).ok()?;
        let id = file.build_id().ok()?.unwrap_or_default();
        if id.iter().map(|byte| format!("{byte:02x}")).collect::<String>() != build_id {
            return None;
        }
        let mut functions: Vec<_> = (file.symbols().chain(file.dynamic_symbols()))
            .filter(|symbol| symbol.kind() == SymbolKind::Text && symbol.size() > 0)
            .filter_map(|symbol| {
                Some((symbol.address(), symbol.size(), symbol.name().ok()?.into()))
            })
            .collect();
        functions.sort_unstable();
        Some(Self { dwarf: Loader::new(path).ok(), functions })
    }

    /// A stripped library names only some functions, so the nearest name may be another's.
    fn function(&self, address: u64) -> Option<Arc<str>> {
        let after = self.functions.partition_point(|&(start, ..)| start <= address);
        let (start, size, name) = &self.functions[after.checked_sub(1)?];
        let name = addr2line::demangle_auto(Cow::from(&**name), None);
        (address - start < *size).then(|| name.into())
    }

    fn lines(&self, address: u64) -> Option<Vec<Frame>> {
        let (mut found, mut frames) = (self.dwarf.as_ref()?.find_frames(address).ok()?, Vec::new());
        while let Some(frame) = found.next().ok()? {
            let named = frame.function.as_ref().and_then(|name| name.demangle().ok());
            let place = frame.location.and_then(|place| place.file.zip(place.line));
            frames.extend(place.map(|(file, line)| Frame {
                function: named.map(Into::into).or_else(|| self.function(address)),
                file: file.into(),
                line,
            }));
        }
        (!frames.is_empty()).then_some(frames)
    }
}
