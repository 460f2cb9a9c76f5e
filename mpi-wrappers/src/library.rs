//! The MPI that the process has loaded: its ABI, and the local questions that the wrappers ask it.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ops::Range;

use collscope_profiler::resident::{self, LoadedFile};

use crate::abi::{Abi, Handle};
use crate::call::Call;

/// The preload's look-up of a symbol that it does not define itself.
pub type Find = unsafe extern "C" fn(*const c_char) -> *mut c_void;

/// Its arguments are words, as in [`Call::pass_to`].
#[derive(Clone, Copy)]
struct Query(unsafe extern "C" fn(usize, usize, usize, usize, usize) -> c_int);

impl Query {
    #[inline(always)]
    fn ask<const N: usize>(self, args: [usize; N]) -> Option<()> {
        let [a, b, c, d, e] = std::array::from_fn(|index| args.get(index).copied().unwrap_or(0));
        // SAFETY: each use in this module follows the function's prototype.
        (unsafe { self.0(a, b, c, d, e) } == 0).then_some(())
    }

    /// Asks about one object, for one value. An `int` handle fills the low half of a zeroed word.
    #[inline(always)]
    fn about<T: Default>(self, object: Handle) -> Option<T> {
        let mut answer = T::default();
        self.ask([object, out(&mut answer)]).map(|()| answer)
    }

    fn int(self) -> Option<c_int> {
        let mut answer = 0;
        self.ask([out(&mut answer)]).map(|()| answer)
    }

    fn name_of(self, object: Handle) -> Option<String> {
        let (mut name, mut length) = ([0u8; 256], 0 as c_int);
        self.ask([object, out(&mut name), out(&mut length)])?;
        let name = CStr::from_bytes_until_nul(&name).ok()?.to_string_lossy();
        (!name.is_empty()).then(|| name.into_owned())
    }
}

#[inline(always)]
fn out<T>(value: &mut T) -> usize {
    std::ptr::from_mut(value) as usize
}

macro_rules! queries {
    ($($field:ident: $name:literal,)+) => {
        struct Queries {
            $($field: Query,)+
        }

        impl Queries {
            fn find(find: Find) -> Option<Self> {
                Some(Self { $($field: query(find, concat!("PMPI_", $name))?,)+ })
            }
        }
    };
}

queries! {
    initialized: "Initialized",
    finalized: "Finalized",
    query_thread: "Query_thread",
    comm_rank: "Comm_rank",
    comm_size: "Comm_size",
    comm_remote_size: "Comm_remote_size",
    comm_test_inter: "Comm_test_inter",
    comm_group: "Comm_group",
    comm_remote_group: "Comm_remote_group",
    comm_get_name: "Comm_get_name",
    translate_ranks: "Group_translate_ranks",
    group_free: "Group_free",
    type_size: "Type_size_x",
    type_get_name: "Type_get_name",
    get_count: "Get_count",
    test_cancelled: "Test_cancelled",
    topo_test: "Topo_test",
    cartdim_get: "Cartdim_get",
    graph_neighbors_count: "Graph_neighbors_count",
    dist_graph_neighbors_count: "Dist_graph_neighbors_count",
}

fn symbol(find: Find, name: &str) -> Option<usize> {
    let name = CString::new(name).ok()?;
    // SAFETY: the name is a C string.
    Some(unsafe { find(name.as_ptr()) } as usize).filter(|&address| address != 0)
}

fn query(find: Find, name: &str) -> Option<Query> {
    // SAFETY: it is the address of an MPI function.
    symbol(find, name).map(|address| unsafe { std::mem::transmute::<usize, Query>(address) })
}

/// A rank's place in a communicator.
#[derive(Clone, Copy)]
pub(crate) struct Place {
    pub rank: u32,
    pub size: u32,
    /// Only an intercommunicator has one.
    pub remote_size: Option<u32>,
}

/// A status that MPI has filled in.
#[derive(Clone, Copy)]
pub(crate) struct Status {
    address: usize,
    pub source: c_int,
    pub tag: c_int,
    pub error: c_int,
}

pub(crate) struct Library {
    pub abi: Abi,
    /// Where it is loaded.
    pub addresses: Range<usize>,
    queries: Queries,
    find: Find,
}

impl Library {
    /// `None` if the process has no MPI, or one with an unknown ABI.
    pub fn detect(find: Find) -> Option<Self> {
        // A serial stand-in for MPI has no `PMPI_` names, and deserves no warning.
        let module = LoadedFile::at(symbol(find, "PMPI_Comm_rank")?)?;
        // A layer that translates between ABIs has another MPI's symbols below it.
        let defines = |name| symbol(find, name).is_some_and(|at| module.addresses.contains(&at));
        let (mut major, mut minor) = (0 as c_int, 0 as c_int);
        query(find, "PMPI_Abi_get_version")
            .and_then(|version| version.ask([out(&mut major), out(&mut minor)]));
        let abi = if defines("OMPI_C_MPI_DUP_FN") {
            // A program has its own copy of each object that it names.
            Abi::open_mpi(|name| global_symbol(name).or_else(|| symbol(find, name)))
        } else if defines("MPIR_Dup_fn") {
            Some(Abi::MPICH)
        } else {
            (major == 1).then_some(Abi::STANDARD)
        };
        let Some((abi, queries)) = abi.zip(Queries::find(find)) else {
            let _ = resident::profiler();
            log::warn!(
                "MPI calls are not recorded: {} has neither Open MPI's ABI, nor MPICH's, nor the \
                 standard one",
                module.place.module
            );
            return None;
        };
        Some(Self { abi, addresses: module.addresses, queries, find })
    }

    pub fn symbol(&self, name: &str) -> Option<usize> {
        symbol(self.find, name)
    }

    /// Whether it is between `MPI_Init` and `MPI_Finalize`.
    pub fn is_running(&self) -> bool {
        self.queries.initialized.int().is_some_and(|yes| yes != 0) && !self.is_finalized()
    }

    pub fn is_finalized(&self) -> bool {
        self.queries.finalized.int() != Some(0)
    }

    pub fn is_thread_multiple(&self) -> bool {
        self.queries.query_thread.int().is_none_or(|level| level >= self.abi.thread_multiple)
    }

    pub fn place_in(&self, comm: Handle) -> Option<Place> {
        let queries = &self.queries;
        let remote_size = match queries.comm_test_inter.about::<c_int>(comm)? {
            0 => None,
            _ => Some(queries.comm_remote_size.about(comm)?),
        };
        let (rank, size) = (queries.comm_rank.about(comm)?, queries.comm_size.about(comm)?);
        Some(Place { rank, size, remote_size })
    }

    pub fn comm_name(&self, comm: Handle) -> Option<String> {
        self.queries.comm_get_name.name_of(comm)
    }

    /// The world rank of each of a communicator's `size` own or remote ranks, if all have one.
    pub fn world_ranks(&self, comm: Handle, remote: bool, size: u32) -> Option<Vec<u32>> {
        let queries = &self.queries;
        let group_of = if remote { queries.comm_remote_group } else { queries.comm_group };
        let mut group: Handle = group_of.about(comm)?;
        let mut world: Handle = queries.comm_group.about(self.abi.comm_world)?;
        let (own, mut found) = (Vec::from_iter(0..size), vec![0 as c_int; size as usize]);
        let args = [group, own.len(), own.as_ptr() as usize, world, found.as_mut_ptr() as usize];
        let translated = queries.translate_ranks.ask(args);
        queries.group_free.ask([out(&mut group)]);
        queries.group_free.ask([out(&mut world)]);
        translated.and(found.into_iter().map(|rank| rank.try_into().ok()).collect())
    }

    /// How many neighbours a rank receives from and sends to.
    pub fn degrees(&self, comm: Handle, rank: u32) -> Option<(u32, u32)> {
        let (queries, mut from, mut to, mut weighted) = (&self.queries, 0u32, 0u32, 0u32);
        let topology: c_int = queries.topo_test.about(comm)?;
        if topology == self.abi.cartesian {
            queries.cartdim_get.about(comm).map(|dimensions: u32| (2 * dimensions, 2 * dimensions))
        } else if topology == self.abi.graph {
            queries
                .graph_neighbors_count
                .ask([comm, rank as usize, out(&mut to)])
                .map(|()| (to, to))
        } else if topology > 0 {
            let args = [comm, out(&mut from), out(&mut to), out(&mut weighted)];
            queries.dist_graph_neighbors_count.ask(args).map(|()| (from, to))
        } else {
            None
        }
    }

    #[inline]
    pub fn type_size(&self, datatype: Handle) -> Option<u64> {
        self.queries.type_size.about::<i64>(datatype)?.try_into().ok()
    }

    pub fn type_name(&self, datatype: Handle) -> Option<String> {
        self.queries.type_get_name.name_of(datatype)
    }

    /// A status in the array, or the variable, that an argument points to.
    #[inline]
    pub fn status(&self, call: Call, arg: usize, index: usize) -> Option<Status> {
        let offset = index * self.abi.status_size;
        let field = |n| call.element(arg, (offset + self.abi.status_source) / 4 + n);
        let address = Some(call.word(arg)).filter(|&array| array != self.abi.status_ignore)?;
        Some(Status {
            address: address + offset,
            source: field(0)?,
            tag: field(1)?,
            error: field(2)?,
        })
    }

    /// `None` for a message of 2 GiB or more.
    #[inline]
    pub fn bytes_received(&self, status: Status) -> Option<u64> {
        let mut bytes: c_int = 0;
        self.queries.get_count.ask([status.address, self.abi.byte, out(&mut bytes)])?;
        bytes.try_into().ok()
    }

    pub fn was_cancelled(&self, status: Status) -> bool {
        self.queries.test_cancelled.about::<c_int>(status.address).is_some_and(|yes| yes != 0)
    }
}

fn global_symbol(name: &str) -> Option<usize> {
    let name = CString::new(name).ok()?;
    // SAFETY: the name is a C string.
    Some(unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) } as usize).filter(|&at| at != 0)
}
