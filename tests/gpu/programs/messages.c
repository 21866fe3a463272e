/* Contiguous messages and collectives. ob1 must pass the cases whose names begin with "mpi" too. */
#include "rig.h"

#include <pthread.h>
#include <unistd.h>

#define WORLD MPI_COMM_WORLD

/* One size for each of a single frame, several eager ones, and a rendezvous of several staged chunks. */
static const size_t classes[] = {24, 30 * KIB + 1, MIB + 300 * KIB + 3};
static unsigned seed;

/* The message lies at an odd place in its allocation, and the sender overwrites it as soon as it may. */
static void pass(const kind_t kinds[2], size_t len)
{
    enum { MARGIN = 67 };
    snprintf(doing, sizeof doing, "%zu bytes from kind %d to kind %d", len, kinds[0], kinds[1]);
    memory_t memory = allocate(kinds[!sends], len + 2 * MARGIN);
    seed++;
    if (sends) {
        fill((memory_t){memory.kind, memory.start + MARGIN, len}, seed);
        MPI_Send(memory.start + MARGIN, len, MPI_BYTE, peer, 0, WORLD);
        fill(memory, 0);
    } else {
        MPI_Status status;
        int count;
        MPI_Recv(memory.start + MARGIN, len + MARGIN, MPI_BYTE, peer, 0, WORLD, &status);
        MPI_Get_count(&status, MPI_BYTE, &count);
        CHECK((size_t)count == len, "%d bytes came", count);
        expect(memory, MARGIN, len, seed);
    }
    release(memory);
}

static void sizes(void)
{
    EACH(kinds, pairings) {
        for (size_t len = 1; len <= 2 * MIB; len *= 2)
            for (size_t near = len - 1; near <= len + 1; near++) pass(*kinds, near);
        pass(*kinds, 5 * MIB + 11);
    }
}

static void longest(void)
{
    for (int i = 0; i < 3; i++) pass(pairings[i], 64 * MIB);
}

static void with_every_kind(kind_t one)
{
    for (kind_t other = HOST; other <= one; other++) EACH(len, classes) {
        pass((kind_t[]){one, other}, *len);
        pass((kind_t[]){other, one}, *len);
    }
}

static void managed(void)
{
    with_every_kind(MANAGED);
}

static void pooled(void)
{
    with_every_kind(POOLED);
}

typedef int (*blocking_t)(const void *, int, MPI_Datatype, int, int, MPI_Comm);
typedef int (*starting_t)(const void *, int, MPI_Datatype, int, int, MPI_Comm, MPI_Request *);
static const blocking_t blocking[] = {MPI_Send, MPI_Ssend, MPI_Rsend, MPI_Bsend};
static const starting_t immediate[] = {MPI_Isend, MPI_Issend, MPI_Irsend, MPI_Ibsend};
static const starting_t persistent[] = {MPI_Send_init, MPI_Ssend_init, MPI_Rsend_init, MPI_Bsend_init};

/* Each round sends new content: by the blocking call, by the immediate one, and then by one persistent request. */
static void in_mode(int mode, const kind_t kinds[2], size_t len, int rounds)
{
    snprintf(doing, sizeof doing, "mode %d, %zu bytes from kind %d to kind %d", mode, len, kinds[0], kinds[1]);
    memory_t memory = allocate(kinds[!sends], len);
    MPI_Request once = MPI_REQUEST_NULL, again;
    if (sends) persistent[mode](memory.start, len, MPI_BYTE, peer, 0, WORLD, &again);
    else MPI_Recv_init(memory.start, len, MPI_BYTE, peer, 0, WORLD, &again);
    for (int round = 0; round < rounds; round++) {
        seed++;
        if (sends) fill(memory, seed);
        else if (round < 2) MPI_Irecv(memory.start, len, MPI_BYTE, peer, 0, WORLD, &once);
        else MPI_Start(&again);
        MPI_Barrier(WORLD);
        if (sends && round == 0) blocking[mode](memory.start, len, MPI_BYTE, peer, 0, WORLD);
        if (sends && round == 1) immediate[mode](memory.start, len, MPI_BYTE, peer, 0, WORLD, &once);
        if (sends && round > 1) MPI_Start(&again);
        MPI_Wait(round < 2 ? &once : &again, MPI_STATUS_IGNORE);
        if (sends) fill(memory, 0);
        else expect(memory, 0, len, seed);
    }
    MPI_Request_free(&again);
    release(memory);
}

static void modes(void)
{
    for (int mode = 0; mode < 3; mode++) EACH(kinds, pairings) EACH(len, classes) in_mode(mode, *kinds, *len, 4);
}

static void buffered_for(int rounds)
{
    int room = 8 * MIB;
    void *attached = malloc(room);
    MPI_Buffer_attach(attached, room);
    EACH(kinds, pairings) EACH(len, classes) in_mode(3, *kinds, *len, rounds);
    MPI_Buffer_detach(&attached, &room);
    free(attached);
}

static void buffered(void)
{
    buffered_for(3);
}

static void restarted_bsend(void)
{
    buffered_for(4);
}

/* They are received last first: by a plain receive, or after either kind of matched probe. */
static void unexpected(void)
{
    enum { COUNT = 3 * LENGTH(classes) };
    EACH(kinds, pairings) {
        memory_t memory[COUNT];
        MPI_Request requests[COUNT];
        for (int i = 0; i < COUNT; i++) {
            memory[i] = allocate((*kinds)[!sends], classes[i / 3]);
            if (!sends) continue;
            fill(memory[i], seed + 1 + i);
            MPI_Isend(memory[i].start, memory[i].len, MPI_BYTE, peer, i, WORLD, &requests[i]);
        }
        if (sends) MPI_Waitall(COUNT, requests, MPI_STATUSES_IGNORE);
        for (int i = COUNT - 1; i >= 0 && !sends; i--) {
            MPI_Message message;
            if (i % 3 == 0) MPI_Recv(memory[i].start, memory[i].len, MPI_BYTE, MPI_ANY_SOURCE, i, WORLD, MPI_STATUS_IGNORE);
            else MPI_Mprobe(peer, i, WORLD, &message, MPI_STATUS_IGNORE);
            if (i % 3 == 1) MPI_Mrecv(memory[i].start, memory[i].len, MPI_BYTE, &message, MPI_STATUS_IGNORE);
            if (i % 3 == 2) MPI_Imrecv(memory[i].start, memory[i].len, MPI_BYTE, &message, requests);
            if (i % 3 == 2) MPI_Wait(requests, MPI_STATUS_IGNORE);
            expect(memory[i], 0, memory[i].len, seed + 1 + i);
        }
        seed += COUNT;
        EACH(each, memory) release(*each);
    }
}

static void truncation(void)
{
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    EACH(kinds, pairings) EACH(len, classes) {
        size_t rooms[] = {0, 5, *len / 2, *len - 1};
        EACH(room, rooms) {
            snprintf(doing, sizeof doing, "%zu bytes into %zu, from kind %d to kind %d", *len, *room, (*kinds)[0], (*kinds)[1]);
            memory_t memory = allocate((*kinds)[!sends], *len);
            int class;
            seed++;
            if (sends) fill(memory, seed);
            if (sends) MPI_Error_class(MPI_Send(memory.start, *len, MPI_BYTE, peer, 0, WORLD), &class);
            else MPI_Error_class(MPI_Recv(memory.start, *room, MPI_BYTE, peer, 0, WORLD, MPI_STATUS_IGNORE), &class);
            CHECK(class == (sends ? MPI_SUCCESS : MPI_ERR_TRUNCATE), "the error's class is %d", class);
            if (!sends) expect(memory, 0, *room, seed);
            release(memory);
        }
    }
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL);
}

static void cancel(MPI_Request *request)
{
    MPI_Status status;
    int cancelled;
    MPI_Cancel(request);
    MPI_Wait(request, &status);
    MPI_Test_cancelled(&status, &cancelled);
    CHECK(cancelled, "it was not cancelled");
}

/* The memory is freed at once, which the stand-in refuses while a copy still needs it. */
static void cancelled(bool send)
{
    EACH(len, classes) {
        MPI_Request request;
        memory_t memory = allocate(DEVICE, *len);
        if (send) MPI_Issend(memory.start, *len, MPI_BYTE, peer, 0, WORLD, &request);
        else MPI_Irecv(memory.start, *len, MPI_BYTE, peer, 0, WORLD, &request);
        cancel(&request);
        release(memory);
        MPI_Barrier(WORLD);
        pass(pairings[0], *len);
        MPI_Barrier(WORLD);
    }
}

static void cancelled_receives(void)
{
    cancelled(false);
}

static void cancelled_sends(void)
{
    cancelled(true);
}

static void to_self(void)
{
    EACH(kinds, pairings) EACH(len, classes) for (int posted = 0; posted < 2; posted++) {
        memory_t from = allocate((*kinds)[0], *len), to = allocate((*kinds)[1], *len + 1);
        MPI_Request requests[2];
        fill(from, ++seed);
        if (posted) MPI_Irecv(to.start, to.len, MPI_BYTE, rank, 0, WORLD, &requests[0]);
        MPI_Isend(from.start, from.len, MPI_BYTE, rank, 0, WORLD, &requests[1]);
        if (!posted) MPI_Irecv(to.start, to.len, MPI_BYTE, rank, 0, WORLD, &requests[0]);
        MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
        release(from);
        expect(to, 0, *len, seed);
        release(to);
    }
}

/* Many messages at once, both ways. */
static void crowd(void)
{
    enum { COUNT = 48, LEN = 600 * KIB };
    memory_t from[COUNT], to[COUNT];
    MPI_Request requests[2 * COUNT];
    for (int i = 0; i < COUNT; i++) {
        fill(from[i] = allocate(i % 4 ? DEVICE : HOST, LEN), 1 + 2 * i + sends);
        to[i] = allocate(i % 3 ? DEVICE : MANAGED, LEN);
        MPI_Irecv(to[i].start, LEN, MPI_BYTE, peer, i, WORLD, &requests[i]);
    }
    for (int i = 0; i < COUNT; i++) MPI_Isend(from[i].start, LEN, MPI_BYTE, peer, i, WORLD, &requests[COUNT + i]);
    MPI_Waitall(2 * COUNT, requests, MPI_STATUSES_IGNORE);
    for (int i = 0; i < COUNT; i++) {
        expect(to[i], 0, LEN, 1 + 2 * i + !sends);
        release(from[i]);
        release(to[i]);
    }
}

/* Each allocation takes the address of the last, at the same length or another. */
static void reused_addresses(void)
{
    static const size_t lens[] = {2 * MIB, 2 * MIB, 2 * MIB, 3 * MIB, MIB + 1, 300 * KIB, 300 * KIB, 2 * MIB};
    char *last = NULL;
    int reuses = 0;
    EACH(len, lens) {
        memory_t memory = allocate(DEVICE, *len);
        reuses += memory.start == last;
        last = memory.start;
        seed++;
        if (sends) fill(memory, seed);
        if (sends) MPI_Send(memory.start, *len, MPI_BYTE, peer, 0, WORLD);
        else MPI_Recv(memory.start, *len, MPI_BYTE, peer, 0, WORLD, MPI_STATUS_IGNORE);
        expect(memory, 0, *len, seed);
        release(memory);
    }
    CHECK(reuses >= 2 || !is_stand_in(), "only %d addresses were used again", reuses);
}

static void collectives(void)
{
    EACH(len, classes) {
        size_t count = *len / sizeof(int), bytes = count * sizeof(int);
        memory_t own = allocate(DEVICE, bytes), all = allocate(DEVICE, size * bytes), others = allocate(DEVICE, size * bytes);
        MPI_Request request;
        if (rank == 1) fill(own, 7);
        MPI_Bcast(own.start, count, MPI_INT, 1, WORLD);
        expect(own, 0, bytes, 7);
        fill(own, rank == 0 ? 8 : 0);
        MPI_Ibcast(own.start, count, MPI_INT, 0, WORLD, &request);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        expect(own, 0, bytes, 8);

        fill(own, 10 + rank);
        MPI_Allgather(own.start, count, MPI_INT, all.start, count, MPI_INT, WORLD);
        for (int i = 0; i < size; i++) expect((memory_t){DEVICE, all.start + i * bytes, bytes}, 0, bytes, 10 + i);
        MPI_Alltoall(all.start, count, MPI_INT, others.start, count, MPI_INT, WORLD);
        for (int i = 0; i < size; i++) expect((memory_t){DEVICE, others.start + i * bytes, bytes}, 0, bytes, 10 + rank);

        unsigned *sum = calloc(count, sizeof *sum);
        for (int i = 0; i < size; i++) {
            unsigned *term = (unsigned *)content(10 + i, bytes);
            for (size_t j = 0; j < count; j++) sum[j] += term[j];
            free(term);
        }
        MPI_Allreduce(own.start, all.start, count, MPI_UNSIGNED, MPI_SUM, WORLD);
        expect_bytes((memory_t){DEVICE, all.start, bytes}, (char *)sum);
        free(sum);
        release(own);
        release(all);
        release(others);
    }
}

/* The buffer's context is not the thread's, which must be as it was afterwards. */
static void other_contexts(void)
{
    for (int device = 0; device < 3; device++) EACH(len, classes) {
        CUcontext before, after;
        use_device(rank + device);
        memory_t memory = allocate(DEVICE, *len);
        fill(memory, sends ? ++seed : (seed++, 0));
        if (device < 2) use_device(rank + device + 1);
        else CUDA(cuCtxSetCurrent(NULL));
        CUDA(cuCtxGetCurrent(&before));
        if (sends) MPI_Send(memory.start, *len, MPI_BYTE, peer, 0, WORLD);
        else MPI_Recv(memory.start, *len, MPI_BYTE, peer, 0, WORLD, MPI_STATUS_IGNORE);
        CUDA(cuCtxGetCurrent(&after));
        CHECK(before == after, "the call changed the thread's context");
        use_device(rank + device);
        expect(memory, 0, *len, seed);
        release(memory);
    }
    use_device(rank);
}

/* A reset ends the context's streams, events and mappings. The last comes just before MPI_Finalize, as is common. */
static void resets(void)
{
    for (int round = 0; round < 3; round++) {
        CUdevice device;
        EACH(kinds, pairings) EACH(len, classes) pass(*kinds, *len);
        MPI_Barrier(WORLD);
        CUDA(cuCtxGetDevice(&device));
        CUDA(cuDevicePrimaryCtxReset(device));
        use_device(rank);
    }
}

static void *converse(void *number)
{
    int tag = (intptr_t)number;
    use_device(rank + tag);
    for (int round = 0; round < 4; round++) EACH(len, classes) {
        memory_t from = allocate(round % 2 ? DEVICE : MANAGED, *len), to = allocate(DEVICE, *len);
        fill(from, 100 * tag + 2 * round + 1 + sends);
        MPI_Sendrecv(from.start, *len, MPI_BYTE, peer, tag, to.start, *len, MPI_BYTE, peer, tag, WORLD, MPI_STATUS_IGNORE);
        expect(to, 0, *len, 100 * tag + 2 * round + 1 + !sends);
        release(from);
        release(to);
    }
    return NULL;
}

static void threads(void)
{
    pthread_t all[3];
    CHECK(*option("threads"), "it needs --threads=yes");
    EACH(thread, all) pthread_create(thread, NULL, converse, (void *)(thread - all));
    EACH(thread, all) pthread_join(*thread, NULL);
}

/* The sender frees its request and makes no call until the receiver has left a file to say that all has come. */
static void freed_send(void)
{
    char path[4096];
    memory_t memory = allocate(sends ? DEVICE : HOST, 4 * MIB);
    snprintf(path, sizeof path, "%s/received-%d", getenv("TMPDIR"), rank / 2);
    seed++;
    if (sends) {
        MPI_Request request;
        fill(memory, seed);
        MPI_Isend(memory.start, memory.len, MPI_BYTE, peer, 0, WORLD, &request);
        MPI_Request_free(&request);
        while (unlink(path) != 0) usleep(1000);
    } else {
        MPI_Recv(memory.start, memory.len, MPI_BYTE, peer, 0, WORLD, MPI_STATUS_IGNORE);
        expect(memory, 0, memory.len, seed);
        fclose(fopen(path, "w"));
    }
    MPI_Barrier(WORLD);
    release(memory);
}

/* Shows that the stand-in has teeth. */
static void touch(void)
{
    printf("read %d\n", *(volatile char *)allocate(DEVICE, 1).start);
}

const case_t message_cases[] = {
    {"mpi_sizes", sizes},
    {"mpi_managed", managed},
    {"mpi_modes", modes},
    {"mpi_buffered", buffered},
    {"mpi_unexpected", unexpected},
    {"mpi_truncation", truncation},
    {"mpi_cancelled_receives", cancelled_receives},
    {"mpi_to_self", to_self},
    {"mpi_crowd", crowd},
    {"mpi_reused_addresses", reused_addresses},
    {"mpi_collectives", collectives},
    {"longest", longest},
    {"own_cancelled_sends", cancelled_sends},
    {"own_other_contexts", other_contexts},
    {"own_restarted_bsend", restarted_bsend},
    {"pooled", pooled},
    {"freed_send", freed_send},
    {"resets", resets},
    {"threads", threads},
    {"touch", touch},
    {NULL, NULL},
};
