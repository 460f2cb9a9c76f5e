//! The op that stands for a rank's polling, from its first probe until one finds a message.

use collscope_profiler::{ActiveOp, Moment};

/// A peer and a tag, each `None` for any.
pub(crate) type Envelope = (Option<u32>, Option<u32>);

pub(crate) struct OpenProbe {
    pub wanted: Envelope,
    pub op: Option<ActiveOp>,
}

impl Drop for OpenProbe {
    fn drop(&mut self) {
        let now = Moment::now();
        self.op.take().into_iter().for_each(|op| op.finish_wait(Some(now), now, 1));
    }
}
