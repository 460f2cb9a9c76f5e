//! The names that the preload defines.
//!
//! Each is defined as `PMPI_` too, because Fortran bindings call that form. Never add
//! `MPI_Get_version`: mpi4py takes a process that has it for one that has loaded its MPI.

use crate::stub::export;

macro_rules! functions {
    ($($name:expr),+ $(,)?) => {$(
        export!(concat!("MPI_", $name));
        export!(concat!("PMPI_", $name));
    )+};
}

/// Functions that have a form for large counts.
macro_rules! with_counts {
    ($($name:expr),+ $(,)?) => {
        functions!($($name, concat!($name, "_c")),+);
    };
}

/// Open MPI 4 has persistent collectives as an extension.
macro_rules! persistent_extension {
    ($name:literal) => {
        export!(concat!("MPIX_", $name, "_init"));
        export!(concat!("PMPIX_", $name, "_init"));
    };
}

macro_rules! collectives {
    ($($blocking:literal $nonblocking:literal,)+) => {$(
        with_counts!($blocking, $nonblocking, concat!($blocking, "_init"));
        persistent_extension!($blocking);
    )+};
}

functions!("Barrier", "Ibarrier", "Barrier_init");
persistent_extension!("Barrier");
collectives! {
    "Allgather" "Iallgather",
    "Allgatherv" "Iallgatherv",
    "Allreduce" "Iallreduce",
    "Alltoall" "Ialltoall",
    "Alltoallv" "Ialltoallv",
    "Alltoallw" "Ialltoallw",
    "Bcast" "Ibcast",
    "Exscan" "Iexscan",
    "Gather" "Igather",
    "Gatherv" "Igatherv",
    "Neighbor_allgather" "Ineighbor_allgather",
    "Neighbor_allgatherv" "Ineighbor_allgatherv",
    "Neighbor_alltoall" "Ineighbor_alltoall",
    "Neighbor_alltoallv" "Ineighbor_alltoallv",
    "Neighbor_alltoallw" "Ineighbor_alltoallw",
    "Reduce" "Ireduce",
    "Reduce_scatter" "Ireduce_scatter",
    "Reduce_scatter_block" "Ireduce_scatter_block",
    "Scan" "Iscan",
    "Scatter" "Iscatter",
    "Scatterv" "Iscatterv",
}

with_counts!("Send", "Isend", "Send_init", "Bsend", "Ibsend", "Bsend_init");
with_counts!("Ssend", "Issend", "Ssend_init", "Rsend", "Irsend", "Rsend_init");
with_counts!("Recv", "Irecv", "Recv_init", "Mrecv", "Imrecv");
with_counts!("Sendrecv", "Isendrecv", "Sendrecv_replace", "Isendrecv_replace");
functions!("Probe", "Iprobe", "Mprobe", "Improbe");

functions!("Wait", "Waitall", "Waitany", "Waitsome", "Test", "Testall", "Testany", "Testsome");
functions!("Start", "Startall", "Cancel", "Request_free", "Request_get_status");

functions!("Init", "Init_thread", "Finalize", "Abort", "Comm_free", "Comm_disconnect");
functions!("Comm_dup", "Comm_dup_with_info", "Comm_idup", "Comm_idup_with_info");
functions!("Comm_create", "Comm_create_group", "Comm_split", "Comm_split_type");
functions!("Cart_create", "Cart_sub", "Intercomm_create", "Intercomm_merge");
functions!("Graph_create", "Dist_graph_create", "Dist_graph_create_adjacent");
