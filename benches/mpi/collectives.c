/* Allreduce and alltoall on up to 64 ranks. Each checks the end of what arrived.
 *
 *   collectives [--no-hop] [PREFIX...]
 */
#include "harness.h"

static int ranks;

static int allreduce(int bytes)
{
    int words = bytes / 8;
    out[words - 1] = ++stamp + rank;
    MPI_Allreduce(out, in, words, MPI_UINT64_T, MPI_SUM, WORLD);
    require(in[words - 1] == stamp * ranks + ranks * (ranks - 1) / 2, "allreduce");
    return 1;
}

/* `bytes` go to each rank. */
static int alltoall(int bytes)
{
    int words = bytes / 8;
    stamp++;
    for (int to = 0; to < ranks; to++) out[(to + 1) * words - 1] = stamp + rank * ranks + to;
    MPI_Alltoall(out, bytes, MPI_BYTE, in, bytes, MPI_BYTE, WORLD);
    for (int from = 0; from < ranks; from++) require(in[(from + 1) * words - 1] == stamp + from * ranks + rank, "alltoall");
    return 1;
}

static const struct workload collectives[] = {
    {"allreduce_8B", allreduce, 8},
    {"allreduce_1KiB", allreduce, KIB},
    {"allreduce_32KiB", allreduce, 32 * KIB},
    {"allreduce_1MiB", allreduce, MIB},
    {"alltoall_8B", alltoall, 8},
    {"alltoall_1KiB", alltoall, KIB},
    {"alltoall_32KiB", alltoall, 32 * KIB},
    {"alltoall_256KiB", alltoall, 256 * KIB},
};

int main(int argc, char **argv)
{
    char **prefixes = begin(argc, argv);
    MPI_Comm_size(WORLD, &ranks);
    report_wanted(collectives, sizeof collectives / sizeof *collectives, prefixes);
    MPI_Finalize();
    return 0;
}
