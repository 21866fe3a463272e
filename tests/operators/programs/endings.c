/* Processes that end, cleanly or not, while others go on. */
#include <signal.h>

#include "hazards.h"

enum { TAG = 2, NEVER_SENT = 99 };

static int in[LONG];

static MPI_Comm spawn(char *task, int count)
{
    MPI_Comm workers;
    MPI_Comm_spawn(self, (char *[]){task, NULL}, count, MPI_INFO_NULL, 0, MPI_COMM_SELF, &workers, MPI_ERRCODES_IGNORE);
    return workers;
}

/* Only the first worker ever talks to its parent. */
static void work(MPI_Comm parent, const char *task)
{
    if (strcmp(task, "freed_send") == 0 && rank == 0) {
        MPI_Request send;
        MPI_Datatype every_other;
        MPI_Type_vector(LONG, 1, 2, MPI_INT, &every_other);
        MPI_Type_commit(&every_other);
        MPI_Isend(numbers(2 * LONG, 0), 1, every_other, 0, TAG, parent, &send);
        MPI_Request_free(&send);
        MPI_Type_free(&every_other);
        raise_signal("finalizing");
    }
    MPI_Finalize();
    if (rank == 0) raise_signal(task);
}

static void poll_for(double seconds, MPI_Comm workers)
{
    for (double start = MPI_Wtime(); MPI_Wtime() - start < seconds;) {
        int found;
        MPI_Iprobe(1, NEVER_SENT, workers, &found, MPI_STATUS_IGNORE);
        CHECK(!found);
    }
}

static void expect_cancelled(MPI_Request *request)
{
    MPI_Status status;
    int cancelled;
    MPI_Cancel(request);
    MPI_Wait(request, &status);
    MPI_Test_cancelled(&status, &cancelled);
    CHECK(cancelled);
}

/* One rank. Long enough for a death to be noticed. */
static void workers_that_end_cleanly(void)
{
    MPI_Comm workers = spawn("freed_send", 2);
    MPI_Request standing[4];
    for (int source = -1; source < 2; source++) MPI_Irecv(in, 1, MPI_INT, source, NEVER_SENT, workers, &standing[source + 1]);
    MPI_Issend(in, 1, MPI_INT, 1, NEVER_SENT, workers, &standing[3]);
    await_signal("finalizing");
    /* Longer than a process that is ending waits for acknowledgements. */
    usleep(2500000);
    MPI_Recv(in, LONG, MPI_INT, 0, TAG, workers, MPI_STATUS_IGNORE);
    for (int i = 0; i < LONG; i++) CHECK(in[i] == 2 * i);
    poll_for(2.5, workers);
    await_signal("freed_send");
    for (int i = 0; i < COUNT(standing); i++) expect_cancelled(&standing[i]);
}

/* One rank. It is an error, and must say so. */
static void a_send_to_a_worker_that_has_ended(void)
{
    MPI_Comm workers = spawn("nothing", 1);
    await_signal("nothing");
    MPI_Ssend(in, 1, MPI_INT, 0, TAG, workers);
}

/* Open MPI cannot finalize without the dead, so the survivors report and leave. */
static void survive(const char *what)
{
    char name[32];
    printf("survived %s\n", what);
    fflush(stdout);
    snprintf(name, sizeof name, "survivor%d", rank);
    raise_signal(name);
    for (int other = 0; other < size - 1; other++) {
        snprintf(name, sizeof name, "survivor%d", other);
        while (access(signal_path(name), F_OK) != 0) MPI_Iprobe(rank, NEVER_SENT, WORLD, &(int){0}, MPI_STATUS_IGNORE);
    }
    _exit(0);
}

/* The last rank dies. Each collective has a communicator of its own, so that each must find that out afresh. */
static void collectives_after_a_death(void)
{
    MPI_Comm comms[5], pair, copy;
    MPI_Request request;
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    for (int i = 0; i < COUNT(comms); i++) MPI_Comm_dup(WORLD, &comms[i]);
    MPI_Comm_split(WORLD, rank == 0 || rank == size - 1, rank, &pair);
    MPI_Barrier(WORLD);
    if (rank == size - 1) usleep(300000), raise(SIGKILL);

    CHECK(MPI_Barrier(comms[0]) != MPI_SUCCESS);
    CHECK(MPI_Allreduce(MPI_IN_PLACE, in, 1, MPI_INT, MPI_SUM, comms[1]) != MPI_SUCCESS);
    CHECK(MPI_Allreduce(MPI_IN_PLACE, in, LONG, MPI_INT, MPI_SUM, comms[2]) != MPI_SUCCESS);
    CHECK(MPI_Ibarrier(comms[3], &request) != MPI_SUCCESS || MPI_Wait(&request, MPI_STATUS_IGNORE) != MPI_SUCCESS);
    CHECK(MPI_Comm_dup(comms[4], &copy) != MPI_SUCCESS);
    if (rank == 0) CHECK(MPI_Recv(in, 1, MPI_INT, MPI_ANY_SOURCE, TAG, pair, MPI_STATUS_IGNORE) != MPI_SUCCESS);
    if (rank == 0) CHECK(MPI_Probe(MPI_ANY_SOURCE, TAG, pair, MPI_STATUS_IGNORE) != MPI_SUCCESS);
    else CHECK(MPI_Barrier(pair) == MPI_SUCCESS);
    /* Others could still send, so this one waits for them. */
    if (rank == 1) CHECK(MPI_Recv(in, 1, MPI_INT, MPI_ANY_SOURCE, TAG, WORLD, MPI_STATUS_IGNORE) == MPI_SUCCESS);
    if (rank == 0) CHECK(MPI_Send(in, 1, MPI_INT, 1, TAG, WORLD) == MPI_SUCCESS);
    survive("collectives");
}

static void a_new_communicator(void)
{
    MPI_Comm copy;
    MPI_Comm_dup(WORLD, &copy);
}

int main(int count, char **names)
{
    const case_t cases[] = {CASE(workers_that_end_cleanly), CASE(a_send_to_a_worker_that_has_ended),
                            CASE(collectives_after_a_death), CASE(a_new_communicator)};
    return run_cases(count, names, cases, COUNT(cases), work);
}
