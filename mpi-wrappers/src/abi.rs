//! The constants and layouts of the three ABIs.

use std::ffi::c_int;

use collscope_profiler::ReduceOp;

use crate::call::Call;

/// A communicator, datatype, request or other MPI object, as a word.
pub(crate) type Handle = usize;

/// Room for a status of any ABI.
pub(crate) type StatusBuffer = [u64; 4];

/// `MPI_ERR_COUNT` in every ABI.
pub(crate) const ERR_COUNT: c_int = 2;

pub(crate) struct Abi {
    /// Handles are `int`s, not pointers.
    int_handles: bool,
    pub comm_world: Handle,
    pub comm_null: Handle,
    pub datatype_null: Handle,
    pub byte: Handle,
    /// Sum, product, maximum and minimum.
    reductions: [Handle; 4],
    pub any_source: c_int,
    pub any_tag: c_int,
    pub root: c_int,
    pub in_place: usize,
    pub status_ignore: usize,
    pub status_size: usize,
    /// Where in a status its source is, which the tag and the error follow.
    pub status_source: usize,
    pub thread_multiple: c_int,
    pub cartesian: c_int,
    pub graph: c_int,
    pub err_unsupported: c_int,
}

impl Abi {
    /// MPICH's, which Intel MPI, Cray MPICH and MVAPICH share.
    pub const MPICH: Self = Self {
        int_handles: true,
        comm_world: 0x4400_0000,
        comm_null: 0x0400_0000,
        datatype_null: 0x0c00_0000,
        byte: 0x4c00_010d,
        reductions: [0x5800_0003, 0x5800_0004, 0x5800_0001, 0x5800_0002],
        any_source: -2,
        any_tag: -1,
        root: -3,
        in_place: usize::MAX,
        status_ignore: 1,
        status_size: 20,
        status_source: 8,
        thread_multiple: 3,
        cartesian: 2,
        graph: 1,
        err_unsupported: 44,
    };

    /// That of the MPI 5 standard.
    pub const STANDARD: Self = Self {
        int_handles: false,
        comm_world: 0x101,
        comm_null: 0x100,
        datatype_null: 0x200,
        byte: 0x247,
        reductions: [0x21, 0x24, 0x23, 0x22],
        any_source: -1,
        any_tag: -2,
        root: -4,
        in_place: 1,
        status_ignore: 0,
        status_size: 32,
        status_source: 0,
        thread_multiple: 4096,
        cartesian: 211,
        graph: 212,
        err_unsupported: 55,
    };

    /// Open MPI's, whose predefined handles are the addresses of its objects.
    pub fn open_mpi(address_of: impl Fn(&str) -> Option<usize>) -> Option<Self> {
        let object = |name: &str| address_of(&format!("ompi_mpi_{name}"));
        Some(Self {
            int_handles: false,
            comm_world: object("comm_world")?,
            comm_null: object("comm_null")?,
            datatype_null: object("datatype_null")?,
            byte: object("byte")?,
            reductions: [
                object("op_sum")?,
                object("op_prod")?,
                object("op_max")?,
                object("op_min")?,
            ],
            any_source: -1,
            any_tag: -1,
            root: -4,
            in_place: 1,
            status_ignore: 0,
            status_size: 24,
            status_source: 0,
            thread_multiple: 3,
            cartesian: 1,
            graph: 2,
            err_unsupported: 52,
        })
    }

    /// A handle that is passed by value.
    #[inline(always)]
    pub fn handle(&self, call: Call, arg: usize) -> Handle {
        if self.int_handles { call.word(arg) as u32 as usize } else { call.word(arg) }
    }

    /// A handle in the array, or the variable, that an argument points to.
    #[inline(always)]
    pub fn handle_at(&self, call: Call, arg: usize, index: usize) -> Option<Handle> {
        match self.int_handles {
            true => call.element::<u32>(arg, index).map(|handle| handle as usize),
            false => call.element(arg, index),
        }
    }

    #[inline(always)]
    pub fn reduction(&self, op: Handle) -> Option<ReduceOp> {
        let index = self.reductions.iter().position(|&known| known == op)?;
        Some([ReduceOp::Sum, ReduceOp::Prod, ReduceOp::Max, ReduceOp::Min][index])
    }
}
