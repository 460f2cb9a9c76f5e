//! Finds the user's line behind an op: the innermost frame that is not PyTorch's or Python's own.

use collscope_profiler::CallSite;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use crate::cpython::{Object, Owned, Thread, attr};

/// Programs that compile code without end must not fill memory.
const MAX_CODES: usize = 1 << 14;
/// It holds `all_reduce` and its like, which wait for their `Work` or hand it to their caller.
const COLLECTIVES_FILE: &str = "/distributed/distributed_c10d.py";

/// Whose a function is.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Owner {
    Collscope,
    Collectives,
    Framework,
    User,
}

#[derive(Clone, Copy, Default)]
pub struct Caller {
    pub site: Option<CallSite>,
    /// Python code has the op's `Work`. Otherwise C++ may wait for it, unseen.
    pub waits_in_python: bool,
}

pub struct CallSites {
    /// How the paths of PyTorch's and Python's files begin. The first is our own package's.
    folders: Vec<String>,
    /// It runs `backward` while, on a GPU, a thread with no Python frames issues the ops.
    main_thread: Option<Thread>,
    /// By `id`. Each code object is kept, so that no other gets its `id`.
    codes: Mutex<FxHashMap<usize, (Owner, Owned)>>,
    /// By the code's `id`, and the instruction.
    sites: Mutex<FxHashMap<(usize, i64), CallSite>>,
}

impl CallSites {
    pub fn new(folders: &Object, on_main_thread: bool) -> Option<Self> {
        let folders = folders.items().map(Object::to_text).collect::<Option<_>>()?;
        let (codes, sites) = Default::default();
        Some(Self { folders, main_thread: on_main_thread.then(Thread::current), codes, sites })
    }

    pub fn caller(&self) -> Caller {
        let own = self.caller_on(Thread::current());
        match self.main_thread.filter(|&main| own.site.is_none() && main != Thread::current()) {
            Some(main) => Caller { site: self.caller_on(main).site, ..own },
            None => own,
        }
    }

    fn caller_on(&self, thread: Thread) -> Caller {
        let mut innermost = None;
        let mut search = || {
            // SAFETY: it is this thread, or the main one, which outlasts the others.
            let mut frame = unsafe { thread.frame() }?;
            loop {
                let code = frame.code()?;
                let owner = self.owner(&code)?;
                innermost = innermost.or(Some(owner).filter(|&owner| owner != Owner::Collscope));
                if owner == Owner::User {
                    return self.site(frame.object(), &code);
                }
                frame = frame.caller()?;
            }
        };
        Caller { site: search(), waits_in_python: innermost == Some(Owner::Collectives) }
    }

    fn owner(&self, code: &Object) -> Option<Owner> {
        if let Some(&(owner, _)) = self.codes.lock().get(&code.id()) {
            return Some(owner);
        }
        let owner = self.owner_of_file(&attr!(code.co_filename)?.to_text()?);
        if self.codes.lock().len() >= MAX_CODES {
            self.sites.lock().clear();
            let _released = std::mem::take(&mut *self.codes.lock());
        }
        let _replaced = self.codes.lock().insert(code.id(), (owner, code.keep()));
        Some(owner)
    }

    fn owner_of_file(&self, file: &str) -> Owner {
        // Installed packages may lie inside Python's own folder.
        let holds = |folder: &String| {
            file.strip_prefix(folder).is_some_and(|rest| !rest.contains("-packages/"))
        };
        let is_generated = file.starts_with('<') && !["<string>", "<stdin>"].contains(&file);
        match self.folders.iter().position(holds) {
            Some(0) => Owner::Collscope,
            Some(_) if file.ends_with(COLLECTIVES_FILE) => Owner::Collectives,
            Some(_) => Owner::Framework,
            None if is_generated || file.contains("/torchinductor_") => Owner::Framework,
            None => Owner::User,
        }
    }

    fn site(&self, frame: &Object, code: &Object) -> Option<CallSite> {
        let key = (code.id(), attr!(frame.f_lasti)?.as_int()?);
        if let Some(&site) = self.sites.lock().get(&key) {
            return Some(site);
        }
        let (file, function) =
            (attr!(code.co_filename)?.to_text()?, attr!(code.co_name)?.to_text()?);
        let line = attr!(frame.f_lineno)?.as_int().unwrap_or(0) as u32;
        let site = CallSite::with_function(&file, line, &function);
        self.sites.lock().insert(key, site);
        Some(site)
    }
}
