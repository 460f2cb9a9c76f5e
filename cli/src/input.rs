//! Loads the paths that a command was given.
