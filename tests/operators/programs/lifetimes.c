/* Two ranks: what each kind of call holds, and what it gives back. */
#include <complex.h>
#include <malloc.h>
#include <pthread.h>

#include "hazards.h"

enum { TAG = 3, SHORT = 4, MIDDLING = 3000, ROOM = 16 << 20 };

static int out[2 * LONG], in[2 * LONG];
static int types_alive, comms_alive;

static int type_ends(MPI_Datatype type, int key, void *value, void *state)
{
    (void)type, (void)key, (void)value, (void)state;
    __atomic_sub_fetch(&types_alive, 1, __ATOMIC_RELAXED);
    return MPI_SUCCESS;
}

/* Every other int, or with a `stride` of 1 a derived type that is contiguous. */
static MPI_Datatype counted_type(int count, int stride)
{
    static int key = MPI_KEYVAL_INVALID;
    MPI_Datatype type;
    if (key == MPI_KEYVAL_INVALID) MPI_Type_create_keyval(MPI_TYPE_NULL_COPY_FN, type_ends, &key, NULL);
    MPI_Type_vector(count, 1, stride, MPI_INT, &type);
    MPI_Type_commit(&type);
    MPI_Type_set_attr(type, key, NULL);
    __atomic_add_fetch(&types_alive, 1, __ATOMIC_RELAXED);
    return type;
}

typedef int immediate_fn(const void *, int, MPI_Datatype, int, int, MPI_Comm, MPI_Request *);
typedef int blocking_fn(const void *, int, MPI_Datatype, int, int, MPI_Comm);

static void every_send(MPI_Datatype type, MPI_Comm comm, int peer)
{
    blocking_fn *blocking[] = {MPI_Send, MPI_Ssend, MPI_Bsend, MPI_Rsend};
    immediate_fn *immediate[] = {MPI_Isend, MPI_Issend, MPI_Ibsend, MPI_Irsend};
    immediate_fn *persistent[] = {MPI_Send_init, MPI_Ssend_init, MPI_Bsend_init, MPI_Rsend_init};
    MPI_Request receive, send;
    MPI_Recv_init(in, 1, type, peer, TAG, comm, &receive);
    for (int mode = 0; mode < 4; mode++)
        for (int way = 0; way < 5; way++) {
            MPI_Start(&receive);
            MPI_Barrier(comm);
            if (way == 0) blocking[mode](out, 1, type, peer, TAG, comm);
            else (way < 3 ? immediate : persistent)[mode](out, 1, type, peer, TAG, comm, &send);
            if (way >= 3) MPI_Start(&send);
            if (way == 1 || way == 3) MPI_Wait(&send, MPI_STATUS_IGNORE);
            if (way >= 2) MPI_Request_free(&send);
            MPI_Wait(&receive, MPI_STATUS_IGNORE);
        }
    MPI_Request_free(&receive);
    for (int mode = 0; mode < 4; mode++) {
        persistent[mode](out, 1, type, peer, TAG, comm, &send);
        MPI_Request_free(&send);
    }
}

static void every_receive(MPI_Datatype type, MPI_Comm comm, int peer)
{
    MPI_Request receive, send;
    MPI_Message message;
    for (int way = 0; way < 5; way++) {
        MPI_Issend(out, 1, type, peer, TAG, comm, &send);
        if (way == 0) MPI_Recv(in, 1, type, peer, TAG, comm, MPI_STATUS_IGNORE);
        if (way == 1 || way == 2) MPI_Irecv(in, 1, type, MPI_ANY_SOURCE, TAG, comm, &receive);
        if (way >= 3) MPI_Mprobe(peer, TAG, comm, &message, MPI_STATUS_IGNORE);
        if (way == 3) MPI_Mrecv(in, 1, type, &message, MPI_STATUS_IGNORE);
        if (way == 4) MPI_Imrecv(in, 1, type, &message, &receive);
        if (way == 2) MPI_Request_free(&receive);
        if (way == 1 || way == 4) MPI_Wait(&receive, MPI_STATUS_IGNORE);
        MPI_Wait(&send, MPI_STATUS_IGNORE);
        MPI_Barrier(comm);
    }
    MPI_Request unmatched[2];
    MPI_Irecv(in, 1, type, peer, TAG + 1, comm, &unmatched[0]);
    MPI_Issend(out, 1, type, peer, TAG + 2, comm, &unmatched[1]);
    MPI_Cancel(&unmatched[0]);
    MPI_Cancel(&unmatched[1]);
    MPI_Waitall(2, unmatched, MPI_STATUSES_IGNORE);
    MPI_Sendrecv(out, 1, type, rank, TAG, in, 1, type, rank, TAG, comm, MPI_STATUS_IGNORE);
}

static void one_round(int count, int stride)
{
    MPI_Comm comm;
    MPI_Request request;
    MPI_Comm_dup(WORLD, &comm);
    MPI_Datatype type = counted_type(count, stride);
    every_send(type, comm, !rank);
    every_receive(type, comm, !rank);
    MPI_Bcast(in, 1, type, 0, comm);
    MPI_Ibcast(in, 1, type, 1, comm, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    MPI_Allgatherv(out, 2 + rank, MPI_INT, in, (int[]){2, 3}, (int[]){0, 40}, MPI_INT, comm);
    MPI_Barrier(comm);
    /* A communicator that is still held keeps its number, so the next would get another. */
    static int first_number = -1;
    if (first_number < 0) first_number = MPI_Comm_c2f(comm);
    comms_alive += MPI_Comm_c2f(comm) > first_number + 1;
    MPI_Type_free(&type);
    MPI_Comm_free(&comm);
    MPI_Barrier(WORLD);
}

static size_t heap_after(int rounds)
{
    static char room[ROOM];
    MPI_Buffer_attach(room, ROOM);
    for (int round = 0; round < rounds; round++) one_round(round % 2 ? SHORT : MIDDLING, 1 + round / 2 % 2);
    one_round(LONG, 1);
    one_round(LONG, 2);
    MPI_Buffer_detach(&(void *){NULL}, &(int){0});
    /* The answers to freed sends may still be on their way. */
    for (int i = 0; i < 1000 && types_alive > 0; i++) MPI_Iprobe(!rank, TAG, WORLD, &(int){0}, MPI_STATUS_IGNORE), usleep(1000);
    CHECK(types_alive == 0 && comms_alive == 0);
    struct mallinfo2 heap = mallinfo2();
    return heap.uordblks + heap.hblkhd;
}

/* Plans are cached up to a bound, and a few hundred bytes each. Any leak of a request or a type is far more. */
static void nothing_leaks(void)
{
    enum { ROUNDS = 120, ALLOWED_FOR_A_ROUND = 1000 };
    size_t before = heap_after(20), after = heap_after(ROUNDS);
    CHECK(after < before + ROUNDS * ALLOWED_FOR_A_ROUND);
}

/* Blocks of 16 bytes, 24 apart. A fresh type each time, so that none has a plan. */
static void complex_fields(void)
{
    enum { MOST = 5000 };
    static struct { double complex field; double other; } records[MOST];
    static char room[ROOM];
    blocking_fn *sends[] = {MPI_Send, MPI_Ssend, MPI_Bsend};
    MPI_Buffer_attach(room, ROOM);
    for (int count = 8; count <= MOST; count *= 5)
        for (int mode = 0; mode < COUNT(sends); mode++) {
            MPI_Datatype type;
            MPI_Type_create_hvector(count, 1, sizeof *records, MPI_C_DOUBLE_COMPLEX, &type);
            MPI_Type_commit(&type);
            for (int i = 0; i < MOST; i++) records[i].field = rank ? 0 : i + 1 + i * I, records[i].other = -1;
            if (rank == 0) sends[mode](records, 1, type, 1, TAG, WORLD);
            else MPI_Recv(records, 1, type, 0, TAG, WORLD, MPI_STATUS_IGNORE);
            for (int i = 0; i < count; i++) CHECK(records[i].field == i + 1 + i * I && records[i].other == -1);
            MPI_Type_free(&type);
        }
    MPI_Buffer_detach(&(void *){NULL}, &(int){0});
}

static struct { MPI_Comm comm; MPI_Datatype type; int call; } blocked;

static void *block(void *unused)
{
    MPI_Message message;
    MPI_Status status;
    MPI_Comm comm = blocked.comm;
    if (blocked.call == 0) MPI_Recv(in, 1, blocked.type, MPI_ANY_SOURCE, TAG, comm, &status);
    if (blocked.call == 1) MPI_Recv(in, 1, MPI_INT, MPI_ANY_SOURCE, TAG, comm, &status);
    if (blocked.call == 2) MPI_Mprobe(MPI_ANY_SOURCE, TAG, comm, &message, &status);
    if (blocked.call == 2) MPI_Mrecv(in, 1, MPI_INT, &message, &status);
    if (blocked.call == 3) MPI_Send(out, 1, blocked.type, 0, TAG, comm);
    return unused;
}

/* Rank 1 frees both under a blocked call, and makes others that would take their places. Needs threads. */
static void freed_under_a_blocked_call(void)
{
    for (int i = 0; i < 2 * LONG; i++) out[i] = i + 1;
    for (blocked.call = 0; blocked.call < 4; blocked.call++) {
        int count = blocked.call == 0 ? SHORT : blocked.call == 3 ? LONG : 1;
        MPI_Comm_dup(WORLD, &blocked.comm);
        MPI_Comm old = blocked.comm, fresh;
        memset(in, 0, sizeof in);
        if (rank == 0) {
            MPI_Barrier(WORLD);
            if (blocked.call < 3) MPI_Send(out, count, MPI_INT, 1, TAG, old);
            else MPI_Recv(in, count, MPI_INT, 1, TAG, old, MPI_STATUS_IGNORE);
            for (int i = 0; blocked.call == 3 && i < count; i++) CHECK(in[i] == 2 * i + 1);
            MPI_Comm_free(&old);
            continue;
        }
        pthread_t thread;
        MPI_Datatype type = blocked.type = counted_type(count, 2);
        pthread_create(&thread, NULL, block, NULL);
        usleep(300000);
        MPI_Type_free(&type);
        MPI_Comm_free(&old);
        type = counted_type(count, 3);
        MPI_Comm_dup(MPI_COMM_SELF, &fresh);
        int decoy = -1;
        MPI_Sendrecv_replace(&decoy, 1, MPI_INT, 0, TAG, 0, TAG, fresh, MPI_STATUS_IGNORE);
        MPI_Barrier(WORLD);
        pthread_join(thread, NULL);
        for (int i = 0; blocked.call < 3 && i < count; i++) CHECK(in[2 * i] == i + 1 && in[2 * i + 1] == 0);
        MPI_Type_free(&type);
        MPI_Comm_free(&fresh);
        CHECK(types_alive == 0);
    }
}

static void smallest_window(void)
{
    int value = 0, one = 1;
    MPI_Win window;
    MPI_Win_create(&value, sizeof value, sizeof value, MPI_INFO_NULL, WORLD, &window);
    MPI_Win_fence(0, window);
    MPI_Put(&one, 1, MPI_INT, !rank, 0, 1, MPI_INT, window);
    MPI_Win_fence(0, window);
    CHECK(value == 1);
    MPI_Win_free(&window);
}

int main(int count, char **names)
{
    const case_t cases[] = {CASE(nothing_leaks), CASE(complex_fields), CASE(freed_under_a_blocked_call), CASE(smallest_window)};
    return run_cases(count, names, cases, COUNT(cases), NULL);
}
