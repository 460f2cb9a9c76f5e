//! The collscope profiler as an NCCL profiler plugin.
