/* Rank 0 sends a message to every other rank, and then receives one from each, as in a stencil. For callgrind.
 *
 *   neighbours BYTES...
 *
 * Each size is a dump, labelled with it and with its number of messages in each direction. Ranks wait for each other
 * outside MPI and uncounted, so the count does not depend on how many cores there are. */
#include "harness.h"

#include <sched.h>
#include <valgrind/callgrind.h>

/* Long enough for every neighbour to count as busy, and for several laps of the memory that they share. */
enum { WARM_UPS = 40, MESSAGES = 1024 };

static int ranks;
/* The last round that rank 0 has sent, and all the answers so far. */
static atomic_long *sent, *answers;

static void await(atomic_long *counter, long value)
{
    while (*counter < value) sched_yield();
}

static void take_turns(int bytes)
{
    MPI_Request request;
    size_t words = (size_t)bytes / 8;
    long round = (long)++stamp;
    if (rank > 0) {
        await(sent, round);
        MPI_Recv(in, bytes, MPI_BYTE, 0, 0, WORLD, MPI_STATUS_IGNORE);
        MPI_Isend(in, bytes, MPI_BYTE, 0, 0, WORLD, &request);
        ++*answers;
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        return;
    }
    out[words - 1] = stamp;
    CALLGRIND_TOGGLE_COLLECT;
    for (int other = 1; other < ranks; other++) MPI_Send(out, bytes, MPI_BYTE, other, 0, WORLD);
    CALLGRIND_TOGGLE_COLLECT;
    *sent = round;
    await(answers, round * (ranks - 1));
    CALLGRIND_TOGGLE_COLLECT;
    for (int other = 1; other < ranks; other++) MPI_Recv(in, bytes, MPI_BYTE, other, 0, WORLD, MPI_STATUS_IGNORE);
    CALLGRIND_TOGGLE_COLLECT;
    require(in[words - 1] == stamp, "a neighbour's answer");
}

int main(int argc, char **argv)
{
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &ranks);
    require(ranks > 1, "give at least two ranks");
    out = calloc(1, MIB);
    in = calloc(1, MIB);
    sent = map_shared(4096);
    answers = sent + 64;
    CALLGRIND_START_INSTRUMENTATION;
    for (int i = 1; i < argc; i++) {
        int bytes = atoi(argv[i]), rounds = MESSAGES / (ranks - 1);
        require(bytes >= 8 && bytes <= 16 * KIB, "give sizes from 8 to 16384 bytes");
        for (int round = 0; round < WARM_UPS; round++) take_turns(bytes);
        CALLGRIND_ZERO_STATS;
        for (int round = 0; round < rounds; round++) take_turns(bytes);
        char label[64];
        snprintf(label, sizeof label, "%d %d", bytes, rounds * (ranks - 1));
        CALLGRIND_DUMP_STATS_AT(label);
    }
    CALLGRIND_STOP_INSTRUMENTATION;
    MPI_Finalize();
    return 0;
}
