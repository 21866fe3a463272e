/* What the timed programs share. Each prints a line for a workload: the name, nanoseconds per message, and the bare
 * cache-line hop between two ranks just before and just after. Measuring the hop takes two ranks on two cores, so a
 * first argument of --no-hop prints zeros for it. With THREAD_MULTIPLE in the environment, MPI starts at that level. */
#include <fcntl.h>
#include <mpi.h>
#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { WINDOW = 64, DEPTH = 4096, BATCHES = 9, ARENA = 64 << 20, KIB = 1024, MIB = 1024 * 1024 };
#define WORLD MPI_COMM_WORLD

/* A step runs one round and returns the number of messages it stands for. */
struct workload { const char *name; int (*step)(int); int argument; };

static int rank, peer;
static atomic_long *hop_page;
static uint64_t *out, *in;
static uint64_t stamp; /* advances in step on both ranks, so stale data never passes a check */

static void require(int holds, const char *what)
{
    if (holds) return;
    fprintf(stderr, "wrong data: %s\n", what);
    MPI_Abort(WORLD, 1);
}

static double batch(const struct workload *workload, long rounds, long *messages)
{
    *messages = 0;
    MPI_Barrier(WORLD);
    double start = MPI_Wtime();
    for (long i = 0; i < rounds; i++) *messages += workload->step(workload->argument);
    double seconds = MPI_Wtime() - start;
    MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, WORLD);
    return seconds;
}

static int ascending(const void *a, const void *b)
{
    double x = *(const double *)a, y = *(const double *)b;
    return (x > y) - (x < y);
}

/* Warms up while growing a batch to 5 ms, then returns the median of BATCHES batches. */
static double measure(const struct workload *workload)
{
    long rounds = 1, messages;
    double costs[BATCHES];
    batch(workload, 2, &messages);
    while (batch(workload, rounds, &messages) < 0.005) rounds *= 2;
    for (int i = 0; i < BATCHES; i++) {
        double seconds = batch(workload, rounds, &messages);
        costs[i] = seconds * 1e9 / messages;
    }
    qsort(costs, BATCHES, sizeof *costs, ascending);
    return costs[BATCHES / 2];
}

static atomic_long *map_shared(size_t bytes)
{
    char name[32];
    snprintf(name, sizeof name, "/workloads.%d", getpid());
    MPI_Bcast(name, sizeof name, MPI_CHAR, 0, WORLD);
    int fd = shm_open(name, O_CREAT | O_RDWR, 0600);
    require(fd >= 0 && ftruncate(fd, bytes) == 0, "no shared page");
    MPI_Barrier(WORLD);
    shm_unlink(name);
    MPI_Barrier(WORLD); /* The next mapping has the same name. */
    return mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
}

/* The floor under any latency: one cache line written here and read there, without MPI. */
static double hop(atomic_long *page)
{
    enum { ROUNDS = 500 };
    static long turn;
    atomic_long *mine = page + rank * 32, *theirs = page + peer * 32;
    double costs[BATCHES];
    for (int batch = 0; batch < BATCHES; batch++) {
        double start = MPI_Wtime();
        for (int i = 0; i < ROUNDS; i++) {
            turn++;
            if (rank == 0) atomic_store_explicit(mine, turn, memory_order_release);
            while (atomic_load_explicit(theirs, memory_order_acquire) != turn) {}
            if (rank == 1) atomic_store_explicit(mine, turn, memory_order_release);
        }
        costs[batch] = (MPI_Wtime() - start) * 1e9 / (2 * ROUNDS);
    }
    qsort(costs, BATCHES, sizeof *costs, ascending);
    return costs[BATCHES / 2];
}

static double hop_now(void) { return hop_page ? hop(hop_page) : 0; }

static void print_sample(const char *name, double cost, double hop_before, double hop_after)
{
    if (rank == 0) printf("%s %.1f %.1f %.1f\n", name, cost, hop_before, hop_after);
}

static void report(const struct workload *workload)
{
    double before = hop_now(), cost = measure(workload);
    print_sample(workload->name, cost, before, hop_now());
}

static int wanted(const char *name, char **prefixes)
{
    for (char **prefix = prefixes; *prefix; prefix++)
        if (strncmp(name, *prefix, strlen(*prefix)) == 0) return 1;
    return !*prefixes;
}

static inline void report_wanted(const struct workload *workloads, size_t count, char **prefixes)
{
    for (size_t i = 0; i < count; i++)
        if (wanted(workloads[i].name, prefixes)) report(&workloads[i]);
}

static int take_option(char ***arguments, const char *option)
{
    int found = **arguments && strcmp(**arguments, option) == 0;
    *arguments += found;
    return found;
}

/* Returns the arguments that are the program's own. */
static char **begin(int argc, char **argv)
{
    int provided, level = getenv("THREAD_MULTIPLE") ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE;
    MPI_Init_thread(&argc, &argv, level, &provided);
    require(provided >= level, "no MPI_THREAD_MULTIPLE");
    MPI_Comm_rank(WORLD, &rank);
    peer = 1 - rank;
    out = memset(aligned_alloc(4096, ARENA), 1, ARENA);
    in = memset(aligned_alloc(4096, ARENA), 2, ARENA);
    char **arguments = argv + 1;
    if (!take_option(&arguments, "--no-hop")) hop_page = map_shared(4096);
    return arguments;
}
