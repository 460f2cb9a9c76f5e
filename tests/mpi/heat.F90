! Diffuses heat along a ring. Built once for each of Fortran's bindings: -DMPIF_H, -DUSE_MPI, -DMPI_F08.
program heat
#if defined(MPI_F08)
    use mpi_f08
#elif defined(USE_MPI)
    use mpi
#endif
    implicit none
#if defined(MPI_F08)
    type(MPI_Comm) :: ring
    type(MPI_Request) :: requests(2)
#else
#if defined(MPIF_H)
    include 'mpif.h'
#endif
    integer :: ring, requests(2)
#endif
    integer, parameter :: steps = 10
    integer :: rank, ranks, step, error
    double precision :: own(1), total(1)
    double precision, asynchronous :: left(1)

    call MPI_Init(error)
    call MPI_Comm_dup(MPI_COMM_WORLD, ring, error)
    call MPI_Comm_rank(ring, rank, error)
    call MPI_Comm_size(ring, ranks, error)
    own = rank
    do step = 1, steps
        call MPI_Irecv(left, 1, MPI_DOUBLE_PRECISION, MPI_ANY_SOURCE, step, ring, requests(1), error)
        call MPI_Isend(own, 1, MPI_DOUBLE_PRECISION, mod(rank + 1, ranks), step, ring, requests(2), error)
        call MPI_Waitall(2, requests, MPI_STATUSES_IGNORE, error)
        own = 0.75d0 * own + 0.25d0 * left
        total = own * own
        call MPI_Allreduce(MPI_IN_PLACE, total, 1, MPI_DOUBLE_PRECISION, MPI_SUM, ring, error)
    end do
    call MPI_Barrier(ring, error)
    if (rank == 0) then
        print '(a, f12.9)', 'result ', total
        print '(a, i0)', 'count allreduce ', ranks * steps, 'count barrier ', ranks
        print '(a, i0)', 'count send ', ranks * steps, 'count recv ', ranks * steps
    end if
    call MPI_Finalize(error)
end program
