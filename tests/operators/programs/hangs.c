/* hangs CASE  Hangs as CASE says. Each rank first writes its process id to ~/ranks/RANK. */
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "check.h"

#define WORLD MPI_COMM_WORLD

static int rank, value, sum;

static const char *at_home(const char *folder, int number)
{
    static char path[4096];
    snprintf(path, sizeof path, "%s/%s/%d", getenv("HOME"), folder, number);
    return path;
}

/* Rank 0 probes for a tag that rank 1 has got wrong, and rank 1 has gone on to a collective. */
static void probe(MPI_Comm halo)
{
    if (rank == 0) MPI_Probe(1, 7, halo, MPI_STATUS_IGNORE);
    else MPI_Send(&value, 1, MPI_INT, 0, 8, halo);
    MPI_Barrier(WORLD);
}

static void mismatch(MPI_Comm halo)
{
    if (rank == 0) MPI_Barrier(halo);
    else MPI_Allreduce(&value, &sum, 1, MPI_INT, MPI_SUM, halo);
}

/* Rank 2 and a child of its own sleep until ~/go/0 exists, and the job then ends well. */
static void chain(void)
{
    if (rank == 2) {
        pid_t child = fork();
        while (access(at_home("go", 0), F_OK) != 0) usleep(50000);
        if (child == 0) _exit(0);
        value = 42;
    } else {
        MPI_Recv(&value, 1, MPI_INT, rank + 1, 3, WORLD, MPI_STATUS_IGNORE);
    }
    if (rank > 0) MPI_Send(&value, 1, MPI_INT, rank - 1, 3, WORLD);
    CHECK(value == 42);
}

int main(int count, char **arguments)
{
    CHECK(count == 2);
    const char *name = arguments[1];
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm halo;
    MPI_Comm_dup(WORLD, &halo);
    MPI_Comm_set_name(halo, "halo");
    FILE *file = fopen(at_home("ranks", rank), "w");
    CHECK(file && fprintf(file, "%d\n", getpid()) > 0 && fclose(file) == 0);

    if (!strcmp(name, "no_room")) CHECK(setrlimit(RLIMIT_FSIZE, &(struct rlimit){20, 20}) == 0);
    if (!strcmp(name, "probe")) probe(halo);
    else if (!strcmp(name, "mismatch")) mismatch(halo);
    else if (!strcmp(name, "chain") || !strcmp(name, "no_room")) chain();
    else if (strcmp(name, "unsent")) CHECK(!"a known case");
    else if (rank == 0) MPI_Recv(&value, 1, MPI_INT, 1, MPI_ANY_TAG, WORLD, MPI_STATUS_IGNORE);
    MPI_Finalize();
}
