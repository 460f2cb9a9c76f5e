//! PyTorch's process groups. One that has gloo is a communicator; any other lends its name, its
//! timeout and the call site to the ops that the NCCL plugin records.

use std::hash::{Hash, Hasher};
use std::time::Duration;

use collscope_profiler::resident::{self, OuterCall};
use collscope_profiler::{CommInfo, Communicator, Label};
use rustc_hash::FxHasher;

use crate::cpython::{Args, Object, Owned};
use crate::{ops, session};

/// By the number that Python has for each.
pub type Groups = Vec<Option<Group>>;

pub struct Group {
    pub gloo: Option<Communicator>,
    /// All but what belongs to one call.
    call: OuterCall,
}

pub fn add(args: Args<'_>) -> Option<Owned> {
    let session = session()?;
    let (key, name, rank) = (args.text(0)?, args.text(1)?, args.int(2)? as u32);
    let members = args.get(3)?.items().map(|member| Some(member.as_int()? as u32));
    let members: Vec<u32> = members.collect::<Option<_>>()?;
    let timeout = |index| {
        let theirs =
            args.get(index).and_then(Object::as_int).map(|ms| Duration::from_millis(ms as u64));
        let ours = session.profiler.config().timeout;
        theirs.map(|theirs| if theirs.is_zero() { ours } else { ops::ahead_of(theirs).min(ours) })
    };
    let (gloo_timeout, global_rank) = (timeout(4), *members.get(rank as usize)?);
    let call = OuterCall {
        comm_name: Label::new(&name),
        global_rank,
        timeout: timeout(5),
        site: None,
        tag: None,
    };
    let number = {
        let mut groups = session.groups.lock();
        groups.push(None);
        groups.len() - 1
    };
    let gloo = gloo_timeout.map(|timeout| {
        let mut id = FxHasher::default();
        (&key, &members).hash(&mut id);
        let info = CommInfo::new("gloo", id.finish(), rank, members.len() as u32);
        let info = info.name(&name).global_rank(global_rank).members(&members);
        let poll = move || {
            ops::poll(session, number);
            None
        };
        session.profiler.communicator(info).timeout(timeout).poll_errors(poll).register()
    });
    session.groups.lock()[number] = Some(Group { gloo, call });
    Owned::int(number as i64)
}

pub fn remove(args: Args<'_>) -> Option<Owned> {
    let (session, number) = (session()?, args.int(0)? as usize);
    ops::let_go(session, Some(number));
    let _destroyed = session.groups.lock().get_mut(number)?.take();
    None
}

pub fn enter(args: Args<'_>) -> Option<Owned> {
    let (session, number) = (session()?, args.int(0)? as usize);
    let call = session.groups.lock().get(number)?.as_ref()?.call;
    let site = session.call_sites.caller().site;
    resident::set_outer_call(Some(OuterCall { site, tag: *session.tag.lock(), ..call }));
    None
}

pub fn leave(_: Args<'_>) -> Option<Owned> {
    resident::set_outer_call(None);
    None
}
