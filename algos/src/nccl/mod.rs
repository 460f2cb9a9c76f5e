//! The `nccl` backend.

use std::sync::Arc;

use crate::transport::{Setup, Transport};
use crate::{Error, ErrorKind};

pub(crate) fn connect(_setup: &Setup) -> Result<Arc<dyn Transport>, Error> {
    Err(Error::new(ErrorKind::Unavailable, "the nccl backend is not written yet"))
}
