/* An ordinary MPI program that knows nothing of the model.
 *   mpi check    every pair exchanges every size, and checks every byte
 *   mpi self N   N short messages from a rank to itself
 *   mpi ping N   N round trips between two ranks */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static int rank, ranks;

static unsigned char pattern(int from, int to, int round, size_t at)
{
    return (unsigned char)(from * 31 + to * 17 + round * 7 + at * 13 + (at >> 8) + (at >> 16));
}

static void exchange(size_t len, int round)
{
    for (int shift = 1; shift < ranks; shift++) {
        int to = (rank + shift) % ranks, from = (rank + ranks - shift) % ranks;
        unsigned char *out = malloc(len + 1), *in = calloc(len + 1, 1);
        for (size_t at = 0; at < len; at++)
            out[at] = pattern(rank, to, round, at);
        MPI_Sendrecv(out, len, MPI_BYTE, to, 0, in, len, MPI_BYTE, from, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        for (size_t at = 0; at < len; at++) {
            if (in[at] != pattern(from, rank, round, at)) {
                fprintf(stderr, "byte %zu of %zu is wrong\n", at, len);
                MPI_Abort(MPI_COMM_WORLD, 1);
            }
        }
        free(out);
        free(in);
    }
}

int main(int argc, char **argv)
{
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    long count = argc > 2 ? atol(argv[2]) : 0, got = -1;
    if (strcmp(argv[1], "check") == 0) {
        /* Every short length, often enough to wrap the rings; then up to 5 MiB. */
        for (int round = 0; round < 600; round++)
            exchange(round % 300, round);
        for (size_t len = 300; len < 5 << 20; len = len * 2 + 1)
            exchange(len, 0);
    }
    for (long sent = 0; sent < count; sent++) {
        int peer = strcmp(argv[1], "self") == 0 ? rank : 1 - rank;
        MPI_Request request;
        MPI_Irecv(&got, 1, MPI_LONG, peer, 0, MPI_COMM_WORLD, &request);
        if (rank == 1)
            MPI_Wait(&request, MPI_STATUS_IGNORE);
        MPI_Send(&sent, 1, MPI_LONG, peer, 0, MPI_COMM_WORLD);
        if (rank == 0)
            MPI_Wait(&request, MPI_STATUS_IGNORE);
        if (got != sent)
            MPI_Abort(MPI_COMM_WORLD, 1);
    }
    puts("all bytes are right");
    fflush(stdout);
    MPI_Finalize();
    return 0;
}
