//! What identifies a communicator.

/// What identifies a communicator and this rank's place in it.
#[derive(Clone, Debug)]
#[must_use]
pub struct CommInfo {
    pub(crate) library: String,
    pub(crate) id: u64,
    pub(crate) rank: u32,
    pub(crate) size: u32,
    pub(crate) name: Option<String>,
    pub(crate) device: Option<u32>,
    pub(crate) global_rank: Option<u32>,
    pub(crate) members: Vec<u32>,
    /// The parent's serial, the colour and the key.
    pub(crate) split: Option<(u32, i64, i64)>,
    pub(crate) mpi_rules: bool,
}

impl CommInfo {
    /// `id` must be the same on all ranks of the communicator, and differ from that of the
    /// library's other communicators in the job. `library` selects the sampling weight.
    pub fn new(library: &str, id: u64, rank: u32, size: u32) -> Self {
        let (library, members) = (library.to_owned(), Vec::new());
        Self {
            library,
            id,
            rank,
            size,
            name: None,
            device: None,
            global_rank: None,
            members,
            split: None,
            mpi_rules: false,
        }
    }

    /// A name for people, such as `dp`.
    pub fn name(self, name: &str) -> Self {
        Self { name: Some(name.to_owned()), ..self }
    }

    /// The ordinal of its device.
    pub fn device(self, device: u32) -> Self {
        Self { device: Some(device), ..self }
    }

    /// This rank's number in the whole job. Without it, the launcher's is used, or else this
    /// rank's place in its largest communicator.
    pub fn global_rank(self, rank: u32) -> Self {
        Self { global_rank: Some(rank), ..self }
    }

    /// The global rank of each of its ranks, so that one that leaves no record can be named.
    pub fn members(self, global_ranks: &[u32]) -> Self {
        Self { members: global_ranks.to_vec(), ..self }
    }

    /// MPI's rules hold on it.
    #[doc(hidden)]
    pub fn mpi_rules(self) -> Self {
        Self { mpi_rules: true, ..self }
    }
}
