//! How many GPUs a backend can use.

use crate::cuda::gpu_count;
use crate::{Backend, Error};

impl Backend {
    /// The number of GPUs that the backend can use: 0 for one that uses none.
    ///
    /// For `cuda` and `nccl` it loads their libraries, and fails with
    /// [`Unavailable`](crate::ErrorKind::Unavailable) if one is missing or there is no GPU.
    pub fn gpus(self) -> Result<u32, Error> {
        match self {
            Self::Cuda => gpu_count(self),
            #[cfg(feature = "nccl")]
            Self::Nccl => crate::nccl::Library::get().and_then(|_| gpu_count(self)),
            #[cfg(not(feature = "nccl"))]
            Self::Nccl => {
                Err(crate::cuda::unavailable(self, "this build lacks the feature `nccl`"))
            }
            _ => Ok(0),
        }
    }
}
