//! Where a rank's threads were at one moment.

use std::sync::Arc;

use super::{CodeAddress, Frame, Time};

/// Which of a rank's threads a stack is of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum ThreadRole {
    /// The thread that runs the rank's program.
    Main,
    /// The main thread of a child process, such as a data loader's worker.
    Worker,
    /// Any other thread.
    Other,
}

/// One call on a stack.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct StackFrame {
    /// Where it is in the source, as far as that is known.
    pub frame: Frame,
    /// Where it is in machine code; `None` for a Python frame.
    pub address: Option<Arc<CodeAddress>>,
}

/// One thread's stack.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stack {
    /// Which thread it is of.
    pub role: ThreadRole,
    /// The thread's name.
    pub thread: Option<Arc<str>>,
    /// Innermost first. A Python thread's native frames, if any, come before its Python frames.
    pub frames: Vec<StackFrame>,
}

/// The stacks that a rank saved last.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stacks {
    /// When they were taken, on the rank's clock.
    pub taken: Time,
    /// The rank has issued ops since, so it is no longer where they show it.
    pub outdated: bool,
    /// One for each thread and worker.
    pub threads: Vec<Stack>,
}
