/* Prints the nanoseconds from before MPI_Init to after MPI_Finalize on rank 0, with one checked allreduce between. */
#include <mpi.h>
#include <stdio.h>
#include <time.h>

int main(int argc, char **argv)
{
    struct timespec start, end;
    int rank, ranks, sum = 1;
    clock_gettime(CLOCK_MONOTONIC, &start);
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    MPI_Finalize();
    clock_gettime(CLOCK_MONOTONIC, &end);
    if (rank == 0) printf("init_to_finalize %.0f 0 0\n", (end.tv_sec - start.tv_sec) * 1e9 + (end.tv_nsec - start.tv_nsec));
    return sum != ranks;
}
