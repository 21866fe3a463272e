/* 4 MiB from a sender that calls MPI_Isend and then computes, until the receiver has finished or MILLISECONDS have passed.
 *
 *   computing [--no-hop] MILLISECONDS
 *
 * It prints `finish`, the median time from the call to the end of the receive, and `helped`, the number of messages that
 * were still unfinished when the sender came back to MPI. */
#include "harness.h"

#include <time.h>

enum { BYTES = 4 * MIB, WORDS = BYTES / 8, WARM_UPS = 2 };

/* Unlike MPI_Wtime, it is the same clock on both ranks. */
static long now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000L + time.tv_nsec;
}

/* On the sender, returns the nanoseconds until the receiver had it all. */
static long transfer(atomic_long *finished, long patience, int *helped)
{
    MPI_Request request;
    uint64_t base = ++stamp, difference = 0;
    if (rank == 0) {
        for (size_t i = 0; i < WORDS; i++) out[i] = base + i;
        *finished = 0;
    } else {
        MPI_Irecv(in, BYTES, MPI_BYTE, peer, 0, WORLD, &request);
    }
    MPI_Barrier(WORLD);
    long start = now();
    if (rank == 0) {
        MPI_Isend(out, BYTES, MPI_BYTE, peer, 0, WORLD, &request);
        while (!*finished && now() - start < patience) {}
        *helped += !*finished;
    }
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    if (rank == 1) {
        *finished = now();
        for (size_t i = 0; i < WORDS; i++) difference |= in[i] ^ (base + i);
        require(difference == 0, "a computing sender's message");
    }
    MPI_Barrier(WORLD);
    return *finished - start;
}

int main(int argc, char **argv)
{
    char **arguments = begin(argc, argv);
    require(*arguments && atol(*arguments) > 0, "give the milliseconds for which the sender computes");
    atomic_long *finished = map_shared(4096);
    double costs[BATCHES];
    int helped = 0, ignored = 0;
    /* These establish the connection, with a sender that helps at once. */
    for (int i = 0; i < WARM_UPS; i++) transfer(finished, 0, &ignored);
    double before = hop_now();
    for (int i = 0; i < BATCHES; i++) costs[i] = transfer(finished, atol(*arguments) * 1000000, &helped);
    double after = hop_now();
    qsort(costs, BATCHES, sizeof *costs, ascending);
    print_sample("finish", costs[BATCHES / 2], before, after);
    print_sample("helped", helped, 0, 0);
    MPI_Finalize();
    return 0;
}
