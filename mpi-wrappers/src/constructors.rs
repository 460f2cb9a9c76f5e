//! The calls that make and free communicators.
//!
//! Every member must give a new communicator the same id, and no message may be sent. So the id is
//! a hash of what all members know: the parent, how many it has had before, and who is in it.

use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use crate::call::Call;
use crate::comms::{Comm, Members, id_from};
use crate::functions::{Action, Constructor, Form};
use crate::requests::Pending;
use crate::wrapper::{Wrapper, end};

pub(crate) extern "C-unwind" fn construct(wrapper: &Wrapper, call: Call) -> c_int {
    let (mpi, function) = (wrapper.mpi, wrapper.function);
    let Action::Construct { how, made } = function.action else { unreachable!("by its handler") };
    wrapper.around(
        call,
        |site| {
            let parent = mpi.comms.shared(mpi.library, wrapper.handle(call, 0))?;
            let op = match (how, function.form) {
                (Constructor::FromGroup, _) => wrapper.named_op(site).unmatched(),
                (_, Form::Nonblocking) => wrapper.named_op(site).nonblocking(),
                _ => wrapper.named_op(site),
            };
            // A rank that joins no part counts the call too.
            let earlier =
                parent.children.fetch_add((how != Constructor::FromGroup).into(), Relaxed);
            Some((parent.begin_rare(&mpi.process, op), parent, earlier + 1))
        },
        |(op, parent, number), code| {
            match function.form {
                Form::Nonblocking => Pending::new(op).posted(wrapper, call, made + 1, code),
                _ => end(op, code),
            }
            let handle = (code == 0).then(|| wrapper.handle_behind(call, made)).flatten();
            let Some(handle) = handle.filter(|&it| it != mpi.library.abi.comm_null) else { return };
            let members = match how {
                // Nothing may be asked of it until a nonblocking call has completed.
                Constructor::Duplicate => Some(parent.members.clone()),
                _ => Members::of(mpi.library, handle, parent.id.is_some()),
            };
            let Some(members) = members else { return };
            let id = parent.id.zip(members.hash).map(|(parent, members)| match how {
                Constructor::Duplicate | Constructor::FromParent => {
                    id_from((parent, number, members))
                }
                Constructor::FromGroup => mpi.comms.next_id((parent, call.int(2), members)),
                Constructor::BetweenGroups => mpi.comms.next_id(members),
            });
            let name = match how {
                Constructor::Duplicate | Constructor::FromParent => {
                    format!("{} {number}", function.base)
                }
                _ => function.base.to_owned(),
            };
            mpi.comms.insert(Arc::new(Comm::new(handle, id, name, members)));
        },
    )
}

/// Freeing does not wait for the other ranks in any MPI that we know, so it is not compared.
pub(crate) extern "C-unwind" fn free(wrapper: &Wrapper, call: Call) -> c_int {
    let mpi = wrapper.mpi;
    wrapper.around(
        call,
        |site| {
            let handle = wrapper.handle_behind(call, 0)?;
            // Callbacks of its attributes may still use it, so it stays in the table for now.
            let comm = mpi.comms.shared(mpi.library, handle)?;
            let op = wrapper.named_op(site).unmatched();
            Some((comm.is_recorded().then(|| comm.begin_rare(&mpi.process, op)), comm))
        },
        |(op, comm), code| {
            op.into_iter().for_each(|op| end(op, code));
            if code == 0 {
                mpi.comms.forget(&comm);
            }
        },
    )
}
