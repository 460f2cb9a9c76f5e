//! `MPI_Init` and `MPI_Finalize`: the first and the last collective on `MPI_COMM_WORLD`.
//! And `MPI_Abort`, the other way to end.

use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use collscope_config::{Launcher, LauncherKind};
use collscope_profiler::resident;

use crate::call::Call;
use crate::comms::Comm;
use crate::library::Place;
use crate::wrapper::{Wrapper, end};

/// What an MPI launcher says that the world will be, so that a hang in `MPI_Init` is recorded.
fn expected_place() -> Option<Place> {
    let launcher = Launcher::detect()?;
    let is_mpi = matches!(launcher.kind, LauncherKind::OpenMpi | LauncherKind::Mpich);
    is_mpi.then_some(Place { rank: launcher.rank, size: launcher.size?, remote_size: None })
}

pub(crate) extern "C-unwind" fn init(wrapper: &Wrapper, call: Call) -> c_int {
    let (mpi, library) = (wrapper.mpi, wrapper.mpi.library);
    let begin = |place, site| {
        let world = Comm::world(library, place);
        let op = world.begin_rare(&mpi.process, wrapper.named_op(site).setup());
        (world, op)
    };
    wrapper.around(
        call,
        |site| {
            let is_first = !library.is_running() && !library.is_finalized();
            is_first.then(|| (site, expected_place().map(|place| begin(place, site))))
        },
        |(site, expected), code| {
            let place = (code == 0).then(|| library.place_in(library.abi.comm_world)).flatten();
            let Some(place) = place else {
                return expected.into_iter().for_each(|(_world, op)| end(op, code));
            };
            let (world, op) = match expected {
                Some((world, op)) if (world.rank(), world.peers()) == (place.rank, place.size) => {
                    (world, op)
                }
                wrong => {
                    wrong.into_iter().for_each(|(_world, op)| end(op, 0));
                    begin(place, site)
                }
            };
            end(op, 0);
            // Not earlier, or Open MPI would not install the handler that prints a backtrace.
            resident::keep_last_words(mpi.process.profiler);
            mpi.process.thread_multiple.store(library.is_thread_multiple(), Relaxed);
            mpi.process.world_rank.get_or_init(|| place.rank);
            mpi.comms.insert(Arc::new(world));
        },
    )
}

pub(crate) extern "C-unwind" fn finalize(wrapper: &Wrapper, call: Call) -> c_int {
    let mpi = wrapper.mpi;
    wrapper.around(
        call,
        |site| {
            let world = mpi.comms.get(mpi.library, mpi.library.abi.comm_world)?;
            Some(world.begin_rare(&mpi.process, wrapper.named_op(site).setup()))
        },
        |op, code| {
            mpi.requests.clear(mpi.library);
            mpi.messages.clear(mpi.library);
            end(op, code);
            mpi.comms.clear();
        },
    )
}

/// Open MPI sometimes loses its own message about this, which is the only one that names the rank.
pub(crate) extern "C-unwind" fn abort(wrapper: &Wrapper, call: Call) -> c_int {
    let note = |_| {
        let text = format!("the program called MPI_Abort with code {}", call.int(1));
        resident::note_exception(&text, "", 0, "");
        Some(())
    };
    wrapper.around(call, note, |(), _| ())
}
