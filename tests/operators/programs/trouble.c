/* trouble CASE [WORDS]  Gets into the trouble that CASE names. A case that hangs goes on once the job has said WORDS. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <string.h>

#include "check.h"

#define WORLD MPI_COMM_WORLD

static int rank;

/* Outside MPI, so that the other rank sees no progress. */
static void await_words(const char *words)
{
    setenv("WORDS", words, 1);
    CHECK(system("until grep -qF \"$WORDS\" ~/output; do sleep 0.1; done") == 0);
}

static void wrong_tag(const char *words)
{
    double value = 0;
    if (rank == 0) {
        MPI_Send(&value, 1, MPI_DOUBLE, 1, 4712, WORLD);
        await_words(words);
        MPI_Send(&value, 1, MPI_DOUBLE, 1, 4711, WORLD);
        MPI_Recv(numbers(LONG, 0), LONG, MPI_INT, 1, 5, WORLD, MPI_STATUS_IGNORE);
    } else {
        MPI_Request send;
        MPI_Isend(numbers(LONG, 0), LONG, MPI_INT, 0, 5, WORLD, &send);
        for (int tag = 4711; tag <= 4712; tag++) MPI_Recv(&value, 1, MPI_DOUBLE, 0, tag, WORLD, MPI_STATUS_IGNORE);
        MPI_Wait(&send, MPI_STATUS_IGNORE);
    }
}

/* Rank 1 asks for the last message first, and so holds all the others. The job hangs until it is ended. */
static void flood(const char *words)
{
    enum { COUNT = 1024 };
    int *values = numbers(COUNT, 0), found;
    if (rank == 0)
        for (;;) MPI_Send(values, COUNT, MPI_INT, 1, 0, WORLD);
    setenv("WORDS", words, 1);
    while (system("sleep 0.02; grep -qF \"$WORDS\" ~/output") != 0)
        for (int i = 0; i < 100; i++) MPI_Iprobe(0, 1, WORLD, &found, MPI_STATUS_IGNORE);
    MPI_Abort(WORLD, 1);
}

/* One rank, on shm, overwrites the kind of a frame that it has sent to itself. */
static void stray_write(void)
{
    enum { HEADER = 12 };
    char text[] = "a target", line[512], *start, *end;
    MPI_Request send;
    MPI_Isend(text, sizeof text, MPI_CHAR, 0, 0, WORLD, &send);
    FILE *maps = fopen("/proc/self/maps", "r");
    while (fgets(line, sizeof line, maps)) {
        if (!strstr(line, "/SYSV") || sscanf(line, "%p-%p", (void **)&start, (void **)&end) != 2) continue;
        char *payload = memmem(start, end - start, text, sizeof text);
        if (payload) payload[-HEADER] = -1;
    }
    MPI_Recv(text, sizeof text, MPI_CHAR, 0, 0, WORLD, MPI_STATUS_IGNORE);
}

/* Gives the software card an order between two rounds of traffic. */
static void between_rounds(const char *control_line)
{
    int (*control)(const char *) = dlsym(RTLD_DEFAULT, "hca_model_control");
    pass_round(WORLD, 0);
    MPI_Barrier(WORLD);
    if (rank == 0) CHECK(control(control_line) == 0);
    MPI_Barrier(WORLD);
    pass_round(WORLD, 1);
}

static void same_buffer(void)
{
    int *values = numbers(LONG, 0);
    for (int round = 0; round < 2; round++) MPI_Bcast(values, LONG, MPI_INT, 0, WORLD);
}

int main(int count, char **arguments)
{
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(WORLD, &rank);
    const char *name = arguments[1], *words = arguments[count - 1];
    if (!strcmp(name, "wrong_tag")) wrong_tag(words);
    else if (!strcmp(name, "flood")) flood(words);
    else if (!strcmp(name, "stray_write")) stray_write();
    else if (!strcmp(name, "between_rounds")) between_rounds(words);
    else if (!strcmp(name, "same_buffer")) same_buffer();
    else CHECK(!"a known case");
    MPI_Finalize();
}
