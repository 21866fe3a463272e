/* Which way each message went, and what it cost in calls to the driver. */
#include "rig.h"

#define WORLD MPI_COMM_WORLD

static void move(memory_t memory, int count, MPI_Datatype type)
{
    if (sends) MPI_Send(memory.start, count, type, peer, 0, WORLD);
    else MPI_Recv(memory.start, count, type, peer, 0, WORLD, MPI_STATUS_IGNORE);
}

static void pass(memory_t memory, unsigned seed)
{
    if (sends) fill(memory, seed);
    move(memory, memory.len, MPI_BYTE);
    expect(memory, 0, memory.len, seed);
}

/* Checks that all of a message takes `path` at this end, and none of it another. */
static void pass_by(const char *path, kind_t from, kind_t to, size_t len)
{
    static const char *const paths[] = {"gpu_staged_bytes", "gpu_ipc_bytes", "gpu_direct_bytes"};
    long long before[LENGTH(paths)];
    snprintf(doing, sizeof doing, "%zu bytes from kind %d to kind %d by %s", len, from, to, path);
    memory_t memory = allocate(sends ? from : to, len);
    EACH(each, paths) before[each - paths] = counter(*each);
    pass(memory, len);
    EACH(each, paths) {
        bool staged = each == paths, taken = strstr(*each, path) && memory.kind != HOST && (staged || !sends);
        long long bytes = counter(*each) - before[each - paths];
        /* The first pieces go before the receive is known to be posted, and again if it was not. */
        CHECK(taken ? bytes >= (long long)len && bytes <= (long long)len + (sends ? 2 * MIB : 0) : bytes == 0, "%s is %lld", *each, bytes);
    }
    release(memory);
}

/* --path says how a long message between two plain allocations must go, and --by names the engine's counter for it. */
static void paths(void)
{
    const char *path = option("path"), *with_host = strcmp(path, "direct") == 0 ? "direct" : "staged";
    long long before = counter(option("by"));
    pass_by(path, DEVICE, DEVICE, 4 * MIB);
    pass_by(path, DEVICE, DEVICE, 900 * KIB);
    pass_by(with_host, DEVICE, HOST, 4 * MIB);
    pass_by(with_host, HOST, DEVICE, 4 * MIB);
    pass_by("staged", DEVICE, DEVICE, 8);
    pass_by("staged", MANAGED, MANAGED, 4 * MIB);
    pass_by("staged", POOLED, HOST, 4 * MIB);
    CHECK(!sends || counter(option("by")) - before >= 4 * MIB, "too little counts as %s", option("by"));
}

static void host_buffers_are_classified_once(void)
{
    enum { ROUNDS = 10 };
    MPI_Datatype column;
    MPI_Type_vector(4, 1, 2, MPI_INT, &column);
    MPI_Type_commit(&column);
    memory_t memory = allocate(HOST, 2 * MIB);
    MPI_Request request;
    long long before = driver_count("cu");
    for (int round = 0; round < ROUNDS; round++) {
        int count = round % 2 ? 8 : 2 * MIB;
        move(memory, count, MPI_BYTE);
        move(memory, 1, column);
        (sends ? MPI_Issend(memory.start, count, MPI_BYTE, peer, 0, WORLD, &request)
               : MPI_Irecv(memory.start, count, MPI_BYTE, peer, 0, WORLD, &request));
        MPI_Wait(&request, MPI_STATUS_IGNORE);
    }
    CHECK(driver_count("cu") - before == 3 * ROUNDS, "%lld calls to the driver", driver_count("cu") - before);
    before = driver_count("cu");
    (sends ? MPI_Send_init(memory.start, 8, MPI_BYTE, peer, 0, WORLD, &request)
           : MPI_Recv_init(memory.start, 8, MPI_BYTE, peer, 0, WORLD, &request));
    for (int round = 0; round < ROUNDS; round++) MPI_Start(&request), MPI_Wait(&request, MPI_STATUS_IGNORE);
    CHECK(driver_count("cu") - before == 1, "%lld calls for a persistent request", driver_count("cu") - before);
    MPI_Request_free(&request);
    MPI_Type_free(&column);
    release(memory);
}

/* Each copy of a long message but the first is asked for while the one before is unfinished, and from pinned memory. */
static void staging_overlaps(void)
{
    memory_t memory = allocate(MANAGED, 16 * MIB);
    long long copies = driver_count("copies_"), pinned = driver_count("copies_pinned"), overlaps = driver_count("overlapping");
    move(memory, memory.len, MPI_BYTE);
    copies = driver_count("copies_") - copies;
    CHECK(copies <= 40 && driver_count("copies_pinned") - pinned == copies, "%lld copies, or some from pageable memory", copies);
    CHECK(driver_count("overlapping") - overlaps >= copies - 4, "too few of %lld copies overlapped", copies);
    CHECK(driver_count("pinned_bytes") <= 17 * MIB, "%lld bytes are pinned", driver_count("pinned_bytes"));
    release(memory);
}

/* Needs mtl_rustmx_gpu_ipc_limit at 8m. */
static void mappings(void)
{
    enum { COUNT = 6, LEN = 2 * MIB };
    memory_t memory[COUNT];
    EACH(each, memory) *each = allocate(DEVICE, LEN);
    long long before = counter("gpu_ipc_opens");
    for (int round = 1; round <= 9; round++) pass(memory[round % 3], round);
    CHECK(sends || counter("gpu_ipc_opens") - before == 3, "%lld opens for three buffers", counter("gpu_ipc_opens") - before);
    EACH(each, memory) pass(*each, 10);
    CHECK(driver_count("mapped_bytes") <= 8 * MIB, "%lld bytes are mapped", driver_count("mapped_bytes"));
    EACH(each, memory) release(*each);
}

/* A mapping that is not used for a while is closed, so that memory which its owner has freed comes back. */
static void mappings_expire(void)
{
    memory_t memory = allocate(DEVICE, 2 * MIB);
    pass(memory, 1);
    release(memory);
    CHECK(sends || driver_count("mapped_bytes") > 0, "nothing is mapped");
    for (int found; driver_count("mapped_bytes") > 0;) MPI_Iprobe(peer, 0, WORLD, &found, MPI_STATUS_IGNORE);
}

/* Needs mtl_rustmx_gpu_direct. A whole allocation is registered once, whichever of its parts are sent. */
static void registrations(void)
{
    memory_t memory = allocate(DEVICE, 4 * MIB);
    long long before = counter("cache_misses");
    for (int part = 0; part < 4; part++) pass((memory_t){DEVICE, memory.start + part * MIB, MIB}, 1 + part);
    CHECK(counter("cache_misses") - before == 1, "%lld registrations", counter("cache_misses") - before);
    release(memory);
}

/* Prints a row of the table of costs: the mean over both ranks' calls together, once everything is warm. */
static void cost(const char *what, kind_t kind, size_t span, int count, MPI_Datatype type)
{
    enum { ROUNDS = 20 };
    static const char *const names[] = {"cu", "copies_", "bytes_"};
    long long counts[LENGTH(names)], sums[LENGTH(names)];
    memory_t memory = allocate(kind, span);
    for (int round = -ROUNDS; round < ROUNDS; round++) {
        if (round == 0) EACH(name, names) counts[name - names] = -driver_count(*name);
        MPI_Request request;
        if (!sends) MPI_Irecv(memory.start, count, type, peer, 0, WORLD, &request);
        MPI_Barrier(WORLD);
        if (sends) MPI_Send(memory.start, count, type, peer, 0, WORLD);
        else MPI_Wait(&request, MPI_STATUS_IGNORE);
    }
    EACH(name, names) counts[name - names] += driver_count(*name);
    MPI_Reduce(counts, sums, LENGTH(names), MPI_LONG_LONG, MPI_SUM, 0, WORLD);
    if (rank == 0) printf("%-28s %8.1f calls %8.1f copies %10lld bytes\n", what, 1. * sums[0] / ROUNDS, 1. * sums[1] / ROUNDS, sums[2] / ROUNDS);
    release(memory);
}

static void costs(void)
{
    MPI_Datatype column, face;
    MPI_Type_vector(4096, 1, 64, MPI_DOUBLE, &column);
    MPI_Type_create_subarray(3, (int[]){66, 66, 66}, (int[]){64, 64, 1}, (int[]){1, 1, 1}, MPI_ORDER_C, MPI_DOUBLE, &face);
    MPI_Type_commit(&column);
    MPI_Type_commit(&face);
    cost("no data", HOST, 8, 0, MPI_BYTE);
    cost("8 B, host", HOST, 8, 8, MPI_BYTE);
    cost("8 B", DEVICE, 8, 8, MPI_BYTE);
    cost("32 KiB", DEVICE, 32 * KIB, 32 * KIB, MPI_BYTE);
    cost("4 MiB", DEVICE, 4 * MIB, 4 * MIB, MPI_BYTE);
    cost("4 MiB, managed", MANAGED, 4 * MIB, 4 * MIB, MPI_BYTE);
    cost("column of 4,096 doubles", DEVICE, 2 * MIB, 1, column);
    cost("face of 64 by 64 doubles", DEVICE, 3 * MIB, 1, face);
    MPI_Type_free(&column);
    MPI_Type_free(&face);
}

const case_t path_cases[] = {
    {"paths", paths},
    {"classified_once", host_buffers_are_classified_once},
    {"staging_overlaps", staging_overlaps},
    {"mappings_are_kept", mappings},
    {"mappings_expire", mappings_expire},
    {"registrations", registrations},
    {"costs", costs},
    {NULL, NULL},
};
