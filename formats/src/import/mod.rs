//! Reads records and logs of any supported kind into a `Job`.
