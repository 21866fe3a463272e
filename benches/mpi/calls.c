/* Two-rank workloads of calls other than plain sends and receives. Each checks what arrived.
 *
 *   calls [--no-hop] [PREFIX...]    two_threads needs THREAD_MULTIPLE in the environment
 */
#include "harness.h"

#include <pthread.h>

enum { NEIGHBOURS = 26, ROWS = 16 };

static void bounce(void (*send)(int), void (*receive)(int), int argument)
{
    for (int sender = 0; sender < 2; sender++) {
        out[0] = ++stamp;
        (rank == sender ? send : receive)(argument);
        require(rank == sender || in[0] == stamp, "ping-pong");
    }
}

static void send_standard(int bytes) { MPI_Send(out, bytes, MPI_BYTE, peer, 0, WORLD); }
static void send_synchronous(int bytes) { MPI_Ssend(out, bytes, MPI_BYTE, peer, 0, WORLD); }
static void receive(int bytes) { MPI_Recv(in, bytes, MPI_BYTE, peer, 0, WORLD, MPI_STATUS_IGNORE); }

/* As bindings that send objects do. */
static void receive_probed(int bytes)
{
    MPI_Message message;
    MPI_Status status;
    int count;
    MPI_Mprobe(MPI_ANY_SOURCE, 0, WORLD, &message, &status);
    MPI_Get_count(&status, MPI_BYTE, &count);
    require(count == bytes, "a probed length");
    MPI_Mrecv(in, count, MPI_BYTE, &message, MPI_STATUS_IGNORE);
}

static int synchronous(int bytes) { return bounce(send_synchronous, receive, bytes), 2; }
static int probed(int bytes) { return bounce(send_standard, receive_probed, bytes), 2; }

static MPI_Datatype column = MPI_DATATYPE_NULL;

static void send_column(int count) { MPI_Send(out, count, column, peer, 0, WORLD); }
static void receive_column(int count) { MPI_Recv(in, count, column, peer, 0, WORLD, MPI_STATUS_IGNORE); }

static int typed(int once)
{
    if (column == MPI_DATATYPE_NULL) {
        MPI_Type_vector(ROWS, 1, 3, MPI_DOUBLE, &column);
        MPI_Type_commit(&column);
    }
    bounce(send_column, receive_column, 1);
    if (once) MPI_Type_free(&column);
    return 2;
}

/* A stencil's halo, set up once and restarted at every step. */
static int persistent(int bytes)
{
    static MPI_Request halo[2 * NEIGHBOURS];
    static int built_for;
    size_t words = bytes / 8;
    for (int i = 0; built_for != bytes && i < NEIGHBOURS; i++) {
        if (built_for) MPI_Request_free(&halo[i]), MPI_Request_free(&halo[NEIGHBOURS + i]);
        MPI_Recv_init(in + i * words, bytes, MPI_BYTE, peer, i, WORLD, &halo[i]);
        MPI_Send_init(out + i * words, bytes, MPI_BYTE, peer, i, WORLD, &halo[NEIGHBOURS + i]);
    }
    built_for = bytes;
    stamp++;
    for (int i = 0; i < NEIGHBOURS; i++) out[(i + 1) * words - 1] = stamp + i;
    MPI_Startall(2 * NEIGHBOURS, halo);
    MPI_Waitall(2 * NEIGHBOURS, halo, MPI_STATUSES_IGNORE);
    for (int i = 0; i < NEIGHBOURS; i++) require(in[(i + 1) * words - 1] == stamp + i, "a halo");
    return NEIGHBOURS;
}

/* Enough that each thread outlasts several time slices, so that the two overlap even on one core. */
enum { WINDOWS_PER_THREAD = 1024 };

static void *stream_windows(void *number)
{
    int tag = (int)(intptr_t)number;
    uint64_t words[WINDOW];
    MPI_Request requests[WINDOW];
    for (uint64_t base = 0; base < WINDOWS_PER_THREAD * WINDOW; base += WINDOW) {
        for (int i = 0; i < WINDOW; i++) {
            words[i] = rank == 0 ? base + i + tag : UINT64_MAX;
            if (rank == 0) MPI_Isend(words + i, 8, MPI_BYTE, peer, tag, WORLD, &requests[i]);
            else MPI_Irecv(words + i, 8, MPI_BYTE, peer, tag, WORLD, &requests[i]);
        }
        MPI_Waitall(WINDOW, requests, MPI_STATUSES_IGNORE);
        for (int i = 0; i < WINDOW; i++) require(words[i] == base + i + tag, "a thread's stream");
    }
    return NULL;
}

/* Two threads of each rank stream 8-byte messages, each with a tag of its own. */
static int two_threads(int unused)
{
    pthread_t other;
    require(pthread_create(&other, NULL, stream_windows, (void *)1) == 0, "no second thread");
    stream_windows(NULL);
    pthread_join(other, NULL);
    return (void)unused, 2 * WINDOWS_PER_THREAD * WINDOW;
}

static const struct workload workloads[] = {
    {"synchronous_8B", synchronous, 8},
    {"probed_96B", probed, 96},
    {"persistent_32B", persistent, 32},
    {"persistent_2KiB", persistent, 2 * KIB},
    {"type_short", typed, 0},
    {"type_once", typed, 1},
    {"two_threads_8B", two_threads, 0}, /* Last, since only threads may run it. */
};

int main(int argc, char **argv)
{
    char **prefixes = begin(argc, argv);
    report_wanted(workloads, sizeof workloads / sizeof *workloads - !getenv("THREAD_MULTIPLE"), prefixes);
    return MPI_Finalize();
}
