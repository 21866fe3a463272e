/* Short paths that rank 0 takes to itself, to be counted by callgrind or timed. Each checks what arrived.
 *
 *   paths NAME:SIZE...
 *
 * Under callgrind each batch is a dump, labelled with the path and its number of messages. Otherwise it prints the least
 * nanoseconds a message, as workloads.c does with --no-hop. Any other ranks talk to rank 0 first, and then stay idle. */
#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <valgrind/callgrind.h>

/* A batch is long enough to hold several of everything periodic, such as laps of a ring and returns of credit. */
enum { BATCH = 4096, BATCHES = 3, TIMED_BATCHES = 25, LARGEST = 1 << 16, OWN_TAG = LARGEST };
#define WORLD MPI_COMM_WORLD

static uint64_t out[LARGEST], in[LARGEST], stamp;
static MPI_Request requests[2 * LARGEST];
static MPI_Comm communicators[LARGEST];

static void require(int holds, const char *what)
{
    if (holds) return;
    fprintf(stderr, "paths: %s\n", what);
    MPI_Abort(WORLD, 1);
}

/* The software card's, where there is one. It works only when asked, so that a wait finds the message at its first poll. */
void hca_model_step(void) __attribute__((weak));

static inline void exchange_on(MPI_Comm communicator, int tag)
{
    out[0] = ++stamp;
    MPI_Irecv(in, 8, MPI_BYTE, 0, tag, communicator, requests);
    MPI_Send(out, 8, MPI_BYTE, 0, tag, communicator);
    if (hca_model_step) hca_model_step();
    MPI_Wait(requests, MPI_STATUS_IGNORE);
    require(in[0] == stamp, "wrong data in an exchange");
}

/* Each path runs once over `size` messages. */

static void exchange(int size)
{
    for (int i = 0; i < size; i++) exchange_on(WORLD, 0);
}

static void spread(int size)
{
    static int made;
    while (made < size) MPI_Comm_dup(MPI_COMM_SELF, &communicators[made++]);
    for (int i = 0; i < size; i++) exchange_on(communicators[i], 0);
}

static void window(int size)
{
    for (int i = 0; i < size; i++) MPI_Irecv(in + i, 8, MPI_BYTE, 0, 0, WORLD, &requests[i]);
    for (int i = 0; i < size; i++) {
        out[i] = stamp + i;
        MPI_Isend(out + i, 8, MPI_BYTE, 0, 0, WORLD, &requests[size + i]);
    }
    MPI_Waitall(2 * size, requests, MPI_STATUSES_IGNORE);
    for (int i = 0; i < size; i++) require(in[i] == stamp++, "wrong data in a window");
}

static void send_tag(int tag)
{
    out[0] = stamp + tag;
    MPI_Send(out, 8, MPI_BYTE, 0, tag, WORLD);
}

/* Messages arrive in the order opposite to that of their receives. */
static void posted_from(int source, int size)
{
    stamp++;
    for (int tag = 0; tag < size; tag++) MPI_Irecv(in + tag, 8, MPI_BYTE, source, tag, WORLD, &requests[tag]);
    for (int tag = size - 1; tag >= 0; tag--) send_tag(tag);
    MPI_Waitall(size, requests, MPI_STATUSES_IGNORE);
    for (int tag = 0; tag < size; tag++) require(in[tag] == stamp + tag, "wrong data in a posted receive");
}

static void unexpected_from(int source, int size, int backwards)
{
    uint64_t base = ++stamp;
    for (int tag = 0; tag < size; tag++) send_tag(tag);
    /* Until the last has been polled, a receive would be posted before its message is seen. A probe or a receive for
     * that one would search the whole queue, so one more message follows, on another communicator. */
    exchange_on(MPI_COMM_SELF, 0);
    for (int i = 0; i < size; i++) {
        int tag = backwards ? size - 1 - i : i;
        MPI_Recv(in, 8, MPI_BYTE, source, tag, WORLD, MPI_STATUS_IGNORE);
        require(in[0] == base + tag, "wrong data in an unexpected message");
    }
}

static void unexpected(int size) { unexpected_from(0, size, 0); }
static void deep_posted(int size) { posted_from(0, size); }
static void deep_posted_any(int size) { posted_from(MPI_ANY_SOURCE, size); }
static void deep_unexpected(int size) { unexpected_from(0, size, 1); }
static void deep_unexpected_any(int size) { unexpected_from(MPI_ANY_SOURCE, size, 1); }

/* Each of these leaves `size` synchronous sends unmatched, and ends them newest first. */
static void issend_all(int size, int bytes)
{
    for (int tag = 0; tag < size; tag++) MPI_Issend(out, bytes, MPI_BYTE, 0, tag, WORLD, &requests[tag]);
    MPI_Request first = requests[0]; /* The exchange uses its place. */
    exchange_on(MPI_COMM_SELF, 0);
    requests[0] = first;
}

static void cancelled(int size)
{
    int is_cancelled;
    MPI_Status status;
    issend_all(size, 8);
    for (int i = 0; i < size; i++) MPI_Irecv(in, 8, MPI_BYTE, 0, OWN_TAG, WORLD, &requests[size + i]);
    for (int i = 2 * size - 1; i >= 0; i--) MPI_Cancel(&requests[i]);
    MPI_Wait(requests, &status);
    MPI_Test_cancelled(&status, &is_cancelled);
    require(is_cancelled, "a send that was not cancelled");
    MPI_Waitall(2 * size, requests, MPI_STATUSES_IGNORE);
}

static void claimed(int size)
{
    static MPI_Message messages[LARGEST];
    issend_all(size, 8);
    for (int tag = size - 1; tag >= 0; tag--) MPI_Mprobe(0, tag, WORLD, &messages[tag], MPI_STATUS_IGNORE);
    for (int tag = 0; tag < size; tag++) MPI_Mrecv(in, 8, MPI_BYTE, &messages[tag], MPI_STATUS_IGNORE);
    MPI_Waitall(size, requests, MPI_STATUSES_IGNORE);
}

/* With no budget for unexpected messages, these are offered, and all are pulled before the first comes. */
static void held(int size)
{
    enum { BYTES = 128 };
    issend_all(size, BYTES);
    for (int tag = size - 1; tag >= 0; tag--) MPI_Irecv(in, BYTES, MPI_BYTE, 0, tag, WORLD, &requests[size + tag]);
    MPI_Waitall(2 * size, requests, MPI_STATUSES_IGNORE);
}

/* Here a "message" is an MPI_Test that finds nothing, and so makes one progress call. */
static void idle(int size)
{
    int done = 0;
    MPI_Irecv(NULL, 0, MPI_BYTE, MPI_ANY_SOURCE, OWN_TAG, WORLD, requests);
    for (int i = 0; i < size; i++) MPI_Test(requests, &done, MPI_STATUS_IGNORE);
    require(!done, "a message from nobody");
    MPI_Cancel(requests);
    MPI_Wait(requests, MPI_STATUS_IGNORE);
}

static const struct path { const char *name; void (*run)(int); } paths[] = {
    {"exchange", exchange},
    {"communicators", spread},
    {"window", window},
    {"unexpected", unexpected},
    {"deep_posted", deep_posted},
    {"deep_posted_any", deep_posted_any},
    {"deep_unexpected", deep_unexpected},
    {"deep_unexpected_any", deep_unexpected_any},
    {"cancelled", cancelled},
    {"claimed", claimed},
    {"held", held},
    {"idle", idle},
};

/* Callgrind would keep this system call of its own making, though it comes before the counters are zeroed. */
static double now(void) { return RUNNING_ON_VALGRIND ? 0 : MPI_Wtime(); }

static void measure(const char *wanted, const struct path *path, int size)
{
    int rounds = (BATCH + size - 1) / size, batches = RUNNING_ON_VALGRIND ? BATCHES : TIMED_BATCHES;
    char label[64];
    double least = 1e9;
    snprintf(label, sizeof label, "%s %d", wanted, rounds * size);
    /* Untimed, so that queues and free lists reach their size. */
    for (int round = 0; round < rounds; round++) path->run(size);
    for (int batch = 0; batch < batches; batch++) {
        double start = now();
        CALLGRIND_ZERO_STATS;
        for (int round = 0; round < rounds; round++) path->run(size);
        CALLGRIND_DUMP_STATS_AT(label);
        double seconds = now() - start;
        if (seconds < least) least = seconds;
    }
    printf("%s %.1f 0 0\n", wanted, least * 1e9 / (rounds * size));
}

static void take(const char *wanted)
{
    char name[32];
    int size;
    require(sscanf(wanted, "%31[^:]:%d", name, &size) == 2 && size > 0 && size <= LARGEST, "give NAME:1 to NAME:65536");
    const struct path *path = paths;
    while (strcmp(path->name, name)) require(++path < paths + sizeof paths / sizeof *paths, "there is no such path");
    measure(wanted, path, size);
}

/* There may be far more ranks than cores. */
static void receive_sleepily(int source, useconds_t nap)
{
    MPI_Irecv(NULL, 0, MPI_BYTE, source, 0, WORLD, requests);
    for (int done = 0; MPI_Test(requests, &done, MPI_STATUS_IGNORE), !done;) usleep(nap);
}

int main(int argc, char **argv)
{
    enum { GREETINGS = 64 }; /* Enough for a peer to count as busy. */
    int rank, ranks;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &ranks);
    if (rank > 0) {
        for (int i = 0; i < GREETINGS; i++) {
            receive_sleepily(0, i ? 100 : 5000);
            MPI_Send(NULL, 0, MPI_BYTE, 0, 0, WORLD);
        }
        receive_sleepily(0, 50000);
    } else {
        for (int peer = 1; peer < ranks; peer++) {
            for (int i = 0; i < GREETINGS; i++) {
                MPI_Send(NULL, 0, MPI_BYTE, peer, 0, WORLD);
                receive_sleepily(peer, 100);
            }
        }
        CALLGRIND_START_INSTRUMENTATION;
        for (int i = 1; i < argc; i++) take(argv[i]);
        CALLGRIND_STOP_INSTRUMENTATION;
        for (int peer = 1; peer < ranks; peer++) MPI_Send(NULL, 0, MPI_BYTE, peer, 0, WORLD);
    }
    MPI_Finalize();
    return 0;
}
