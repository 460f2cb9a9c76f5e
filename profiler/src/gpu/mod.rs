//! Times ops on a GPU.

/// Collects the ops that the GPU has finished.
pub(crate) fn settle() {}
