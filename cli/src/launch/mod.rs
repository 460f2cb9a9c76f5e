//! Starts ranks as child processes.
