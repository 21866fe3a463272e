/* Two-rank workloads of one-sided calls. Each checks what arrived.
 *
 *   windows [--no-hop] [PREFIX...]
 */
#include "harness.h"

/* Over memory that the program owns, so that no library can simply map it. */
static MPI_Win exposed;

/* Rank 0 writes and reads back, flushing each; rank 1 waits in a barrier. */
static int put_get(int bytes)
{
    enum { TIMES = 16 };
    size_t last = bytes / 8 - 1;
    uint64_t *back = out + last + 1;
    if (rank == 0) MPI_Win_lock(MPI_LOCK_SHARED, peer, 0, exposed);
    for (int i = 0; i < TIMES; i++) {
        out[0] = out[last] = ++stamp;
        if (rank == 1) continue;
        MPI_Put(out, bytes, MPI_BYTE, peer, 0, bytes, MPI_BYTE, exposed);
        MPI_Win_flush(peer, exposed);
        MPI_Get(back, bytes, MPI_BYTE, peer, 0, bytes, MPI_BYTE, exposed);
        MPI_Win_flush(peer, exposed);
        require(back[0] == stamp && back[last] == stamp, "put and get");
    }
    if (rank == 0) MPI_Win_unlock(peer, exposed);
    MPI_Barrier(WORLD);
    return 2 * TIMES;
}

/* Both ranks draw tickets from one counter on rank 0. */
static int tickets(int draws)
{
    uint64_t one = 1, ticket, previous = 0;
    MPI_Win_lock(MPI_LOCK_SHARED, 0, 0, exposed);
    for (int i = 0; i < draws; i++, previous = ticket) {
        MPI_Fetch_and_op(&one, &ticket, MPI_UINT64_T, 0, 0, MPI_SUM, exposed);
        MPI_Win_flush(0, exposed);
        require(i == 0 || ticket > previous, "tickets");
    }
    MPI_Win_unlock(0, exposed);
    return draws;
}

/* Each rank adds a block into the other's memory between two fences. */
static int accumulate(int bytes)
{
    int last = bytes / 8 - 1;
    uint64_t before = in[last];
    out[last] = ++stamp;
    MPI_Win_fence(MPI_MODE_NOPRECEDE, exposed);
    MPI_Accumulate(out, last + 1, MPI_UINT64_T, peer, 0, last + 1, MPI_UINT64_T, MPI_SUM, exposed);
    MPI_Win_fence(MPI_MODE_NOSUCCEED, exposed);
    require(in[last] == before + stamp, "accumulate");
    return 1;
}

static const struct workload workloads[] = {
    {"window_put_get_8B", put_get, 8},
    {"window_put_get_256KiB", put_get, 256 * KIB},
    {"window_tickets", tickets, 64},
    {"window_accumulate_32KiB", accumulate, 32 * KIB},
};

int main(int argc, char **argv)
{
    char **prefixes = begin(argc, argv);
    MPI_Win_create(in, ARENA, 8, MPI_INFO_NULL, WORLD, &exposed);
    report_wanted(workloads, sizeof workloads / sizeof *workloads, prefixes);
    MPI_Win_free(&exposed);
    return MPI_Finalize();
}
