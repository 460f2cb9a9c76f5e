//! Stands in for functions that the preload defines and this MPI does not.
//!
//! mpi4py's wheels, for one, call a large-count function if the process has one by that name, and
//! else the ordinary function. With the preload it always has. So the call is made here as it would
//! have been made there, with its counts narrowed to `int`s.

use std::ffi::c_int;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use crate::abi::{ERR_COUNT, Handle};
use crate::call::Call;
use crate::functions::{Form, Function};
use crate::handlers::new_wrapper;
use crate::library::Library;
use crate::wrapper::{Entry, Handler, Wrapper};

type Arrays = Vec<Vec<c_int>>;

#[repr(C)]
struct StandIn {
    handler: Handler<StandIn>,
    library: &'static Library,
    function: Function,
    /// 0 if there is nothing to call.
    real: usize,
    /// `None` if profiling is off.
    wrapper: Option<Wrapper>,
    /// The arrays of requests, each kept until its handle is used again.
    kept: Mutex<FxHashMap<Handle, Arrays>>,
}

const DUPLICATE_WITH_INFO: &str = "comm_dup_with_info";

/// `name` is what follows `MPI_`.
pub(crate) fn stand_in(library: &'static Library, name: &str) -> Option<*const Entry> {
    let function = Function::parse(name)?;
    let ordinary = name.trim_end_matches("_c").trim_end_matches("_with_info");
    let real = ["PMPI", "PMPIX"].iter().find_map(|it| library.symbol(&format!("{it}_{ordinary}")));
    let wrapper = real.and_then(|real| new_wrapper(library, ordinary, real));
    let (real, kept) = (real.unwrap_or(0), Mutex::default());
    // SAFETY: a stand-in starts with its handler.
    Some(unsafe {
        Entry::leak(StandIn { handler: handle, library, function, real, wrapper, kept })
    })
}

extern "C-unwind" fn handle(stand_in: &StandIn, call: Call) -> c_int {
    let StandIn { library, function, real, wrapper, kept, .. } = stand_in;
    if *real == 0 {
        return library.abi.err_unsupported;
    }
    if function.base == DUPLICATE_WITH_INFO {
        // The info holds only hints.
        (1..3).for_each(|arg| call.set(arg, call.word(arg + 1)));
    }
    let Some(arrays) = narrow(library, function, call) else { return ERR_COUNT };
    let code = wrapper.as_ref().map_or_else(|| call.pass_to(*real), |it| (it.handler)(it, call));
    if code == 0 && !arrays.is_empty() && function.form != Form::Blocking {
        let request = function.comm_arg() + if function.form == Form::Persistent { 2 } else { 1 };
        kept.lock().insert(library.abi.handle_at(call, request, 0).unwrap_or(0), arrays);
    }
    code
}

/// Points the call to copies of its arrays. `None` if a count does not fit.
fn narrow(library: &Library, function: &Function, call: Call) -> Option<Arrays> {
    let mut arrays = Arrays::new();
    for (arg, letter) in function.counts.chars().enumerate().filter(|_| function.large) {
        if letter == 'c' {
            c_int::try_from(call.word(arg) as i64).ok()?;
        } else if letter != '-' && call.word(arg) != 0 {
            let length = array_length(library, function, call, letter).unwrap_or(0) as usize;
            let narrowed = (0..length).map(|at| call.element::<i64>(arg, at)?.try_into().ok());
            let array: Vec<c_int> = narrowed.collect::<Option<_>>()?;
            call.set(arg, array.as_ptr() as usize);
            arrays.push(array);
        }
    }
    Some(arrays)
}

/// `letter` is from [`Function::counts`].
fn array_length(library: &Library, function: &Function, call: Call, letter: char) -> Option<u32> {
    let abi = &library.abi;
    let comm = Some(abi.handle(call, function.comm_arg())).filter(|&comm| comm != abi.comm_null)?;
    let (place, root) = (library.place_in(comm)?, call.int(function.comm_arg() - 1));
    let is_root =
        if place.remote_size.is_some() { root == abi.root } else { root as u32 == place.rank };
    match letter {
        'l' => Some(place.size),
        'i' => library.degrees(comm, place.rank).map(|degrees| degrees.0),
        'o' => library.degrees(comm, place.rank).map(|degrees| degrees.1),
        'r' if !is_root => None,
        's' if call.word(0) == abi.in_place => None,
        _ => Some(place.remote_size.unwrap_or(place.size)),
    }
}
