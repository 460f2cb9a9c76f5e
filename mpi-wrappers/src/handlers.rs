//! Which handler each function gets.

use std::sync::OnceLock;

use collscope_profiler::{Label, resident};

use crate::callers::Callers;
use crate::comms::Comms;
use crate::datatypes::Datatypes;
use crate::functions::{Action, Collective, Form, Function};
use crate::library::Library;
use crate::process::Process;
use crate::requests::Requests;
use crate::wrapper::{Handler, Mpi, Wrapper};
use crate::{collectives, constructors, probes, transfers, waits, world};

/// `name` is what follows `MPI_`. `None` if profiling is off.
pub(crate) fn new_wrapper(library: &'static Library, name: &str, real: usize) -> Option<Wrapper> {
    static MPI: OnceLock<Option<Mpi>> = OnceLock::new();
    let start = || {
        Some(Mpi {
            library,
            process: Process::new(library, resident::for_unmodified_program("MPI", 0)?),
            callers: Callers::new(library.addresses.clone()),
            datatypes: Datatypes::new(),
            comms: Comms::new(),
            requests: Requests::default(),
            messages: Requests::default(),
        })
    };
    let (mpi, function) = (MPI.get_or_init(start).as_ref()?, Function::parse(name)?);
    let handler: Handler = match (function.action, function.form) {
        (Action::Collective(Collective::AllReduce), Form::Blocking) => collectives::allreduce,
        (Action::Collective(_), Form::Blocking) => collectives::blocking,
        (Action::Collective(_), Form::Nonblocking) => collectives::nonblocking,
        (Action::Collective(_), Form::Persistent) => collectives::persistent,
        (Action::Transfer(_), Form::Blocking) => transfers::blocking,
        (Action::Transfer(_), Form::Nonblocking) => transfers::nonblocking,
        (Action::Transfer(_), Form::Persistent) => transfers::persistent,
        (Action::Exchange { .. }, _) => transfers::exchange,
        (Action::Probe { .. }, Form::Blocking) => probes::blocking,
        (Action::Probe { .. }, _) => probes::polling,
        (Action::MatchedReceive, _) => probes::receive_matched,
        (Action::Wait(_) | Action::Test(_), _) => waits::wait_or_test,
        (Action::Start { .. }, _) => waits::start,
        (Action::Cancel, _) => waits::cancel,
        (Action::FreeRequest, _) => waits::free,
        (Action::GetStatus, _) => waits::get_status,
        (Action::Construct { .. }, _) => constructors::construct,
        (Action::FreeComm, _) => constructors::free,
        (Action::Init, _) => world::init,
        (Action::Finalize, _) => world::finalize,
        (Action::Abort, _) => world::abort,
    };
    let is_plain = match function.action {
        _ if function.form != Form::Blocking => false,
        Action::Collective(collective) => collective.is_named_by_its_kind(),
        Action::Transfer(_) => matches!(function.base, "send" | "recv"),
        Action::Init | Action::Finalize => true,
        _ => false,
    };
    let algo =
        if is_plain { String::new() } else { format!("MPI_{}", name.trim_end_matches("_c")) };
    let name = match function.action {
        Action::Probe { .. } => "probe",
        Action::Init => "init",
        _ => function.base,
    };
    Some(Wrapper { handler, real, mpi, function, algo: Label::new(&algo), name: Label::new(name) })
}
