/* sessions CASE  Communicators that come from MPI_Session_init. */
#include "check.h"

#include <pthread.h>
#include <string.h>
#include <unistd.h>

static MPI_Session session;
static MPI_Group world;
static int rank;

static void begin(const char *thread_level)
{
    MPI_Info info;
    MPI_Info_create(&info);
    MPI_Info_set(info, "thread_level", thread_level);
    CHECK(MPI_Session_init(info, MPI_ERRORS_ARE_FATAL, &session) == MPI_SUCCESS);
    MPI_Info_free(&info);
    MPI_Group_from_session_pset(session, "mpi://WORLD", &world);
    MPI_Group_rank(world, &rank);
}

static void end(void)
{
    MPI_Group_free(&world);
    CHECK(MPI_Session_finalize(&session) == MPI_SUCCESS);
}

static MPI_Comm from_group(MPI_Group group, const char *name)
{
    MPI_Comm comm;
    CHECK(MPI_Comm_create_from_group(group, name, MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &comm) == MPI_SUCCESS);
    return comm;
}

/* The same source and tag on each communicator, received in the other order. */
static void check_apart(MPI_Comm *comms, int count)
{
    for (int i = 0; rank == 0 && i < count; i++) MPI_Send(&i, 1, MPI_INT, 1, 0, comms[i]);
    for (int i = count - 1, got; rank == 1 && i >= 0; i--) {
        MPI_Recv(&got, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, comms[i], MPI_STATUS_IGNORE);
        CHECK(got == i);
    }
}

/* On four ranks. */
static void groups(void)
{
    begin("MPI_THREAD_SINGLE");
    int low = rank < 2, got;
    MPI_Group half, other;
    MPI_Group_incl(world, 2, low ? (int[]){0, 1} : (int[]){2, 3}, &half);
    MPI_Group_difference(world, half, &other);
    /* From here on, the ranks have different indices for the same communicator. */
    MPI_Comm pair = low ? from_group(half, "pair") : MPI_COMM_NULL;
    MPI_Comm comms[4] = {from_group(world, "first"), from_group(world, "second")}, between;
    MPI_Comm_dup(comms[0], &comms[2]);
    MPI_Comm_split(comms[1], low, rank, &comms[3]);
    check_apart(comms, 4);
    for (int i = 0; i < 4; i++) pass_round(comms[i], i);

    MPI_Intercomm_create_from_groups(half, 0, other, 0, "between", MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &between);
    MPI_Sendrecv(&rank, 1, MPI_INT, rank % 2, 0, &got, 1, MPI_INT, rank % 2, 0, between, MPI_STATUS_IGNORE);
    CHECK(got == (rank + 2) % 4);

    MPI_Comm_free(&between);
    for (int i = 0; i < 4; i++) MPI_Comm_free(&comms[i]);
    if (low) MPI_Comm_free(&pair);
    MPI_Group_free(&half);
    MPI_Group_free(&other);
    end();
}

static void in_a_row(void)
{
    for (int i = 0; i < 3; i++) {
        begin("MPI_THREAD_SINGLE");
        MPI_Comm comm = from_group(world, "again");
        pass_round(comm, i);
        MPI_Comm_free(&comm);
        end();
    }
}

/* Unlike MPI_Finalize, the end of a session waits for nobody. On four ranks, the last has not heard from all. */
static void early_end(void)
{
    enum { MESSAGES = 100, LAST = 3 };
    begin("MPI_THREAD_SINGLE");
    MPI_Comm comm = from_group(world, "brief");
    if (rank == LAST) sleep(2);
    for (int i = 0, got; i < MESSAGES; i++) {
        if (rank != LAST) MPI_Send(&i, 1, MPI_INT, LAST, 0, comm);
        for (int source = 0; rank == LAST && source < LAST; source++)
            CHECK(MPI_Recv(&got, 1, MPI_INT, source, 0, comm, MPI_STATUS_IGNORE) == MPI_SUCCESS && got == i);
    }
    MPI_Comm_free(&comm);
    end();
}

static MPI_Comm shared;

static void *chatter(void *argument)
{
    int tag = *(int *)argument;
    for (int i = 0, got; i < 300; i++) {
        MPI_Sendrecv(&i, 1, MPI_INT, !rank, tag, &got, 1, MPI_INT, !rank, tag, shared, MPI_STATUS_IGNORE);
        CHECK(got == i);
    }
    return NULL;
}

/* Other threads poll while this one makes communicators, whose first messages may come before it is ready. */
static void threads(void)
{
    begin("MPI_THREAD_MULTIPLE");
    shared = from_group(world, "shared");
    pthread_t others[2];
    int tags[] = {0, 1};
    for (int i = 0; i < 2; i++) pthread_create(&others[i], NULL, chatter, &tags[i]);
    for (int i = 0; i < 20; i++) {
        char name[16];
        sprintf(name, "brief%d", i);
        MPI_Comm comm = from_group(world, name);
        pass_round(comm, i);
        MPI_Comm_free(&comm);
    }
    for (int i = 0; i < 2; i++) pthread_join(others[i], NULL);
    MPI_Comm_free(&shared);
    end();
}

static void late_threads(void)
{
    MPI_Init(NULL, NULL);
    pass_round(MPI_COMM_WORLD, 0);
    threads();
    pass_round(MPI_COMM_WORLD, 1);
    MPI_Finalize();
}

int main(int count, char **arguments)
{
#define RUN_IF_NAMED(name) if (strcmp(arguments[1], #name) == 0) return name(), puts("sessions ok") < 0
    CHECK(count == 2);
    RUN_IF_NAMED(groups);
    RUN_IF_NAMED(in_a_row);
    RUN_IF_NAMED(early_end);
    RUN_IF_NAMED(threads);
    RUN_IF_NAMED(late_threads);
    CHECK(!"a known case");
}
