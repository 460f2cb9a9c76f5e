//! The hooks that PyTorch calls before and after each op of a group that has gloo.

use std::cell::Cell;
use std::mem::ManuallyDrop;

use collscope_profiler::OpKind;

use crate::cpython::{Args, Object, Owned, attr, function};
use crate::{groups, ops, session};

thread_local! {
    /// The `PreHookArgs` of the op that this thread is issuing. A thread ends without the GIL, so
    /// it must not release them.
    static CALL: Cell<Option<ManuallyDrop<Owned>>> = const { Cell::new(None) };
}

fn replace_call(call: Option<Owned>) -> Option<Owned> {
    CALL.replace(call.map(ManuallyDrop::new)).map(ManuallyDrop::into_inner)
}

pub fn before_gloo(args: Args<'_>) -> Option<Owned> {
    replace_call(args.get(0).filter(|call| !call.is_none()).map(Object::keep));
    None
}

pub fn post_hook(args: Args<'_>) -> Option<Owned> {
    function!(c"after", after).bind(args.get(0))
}

fn after(args: Args<'_>) -> Option<Owned> {
    let Some(call) = replace_call(None) else { return groups::leave(args) };
    let own = args.own?;
    if session().is_some() && record(own, &call, args.get(0)?).is_none() {
        let _ = own.item(2)?.call(&[]);
    }
    None
}

/// `None` if PyTorch's objects are not as they are known to be.
fn record(own: &Object, call: &Object, after: &Object) -> Option<()> {
    let (group, kinds) = (own.item(0)?.as_int()? as usize, own.item(1)?);
    let kind = kinds.item(attr!(call.name)?.as_int()? as usize)?;
    if kind.is_none() {
        return Some(());
    }
    let kind = OpKind::from_code(kind.as_int()? as u8)?;
    let tensors = match kind {
        OpKind::ReduceScatter | OpKind::Scatter | OpKind::Recv => attr!(call.output_tensors)?,
        _ => attr!(call.input_tensors)?,
    };
    let peer = if kind.is_p2p() || kind.has_root() { attr!(call.root)?.as_int()? } else { -1 };
    let (size, work) = (session()?.dtypes.measure(&tensors)?, attr!(after.work)?);
    ops::record(group, kind, size, peer, &work);
    Some(())
}
