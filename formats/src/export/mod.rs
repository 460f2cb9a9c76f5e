//! Writes a `Job` in the formats of other tools.
