/* talk CASE  Traffic for the tests of networks. */
#include <stdbool.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "check.h"

static int rank, size;

/* Every pair sends to each other at once, so their calls cross. */
static void all_to_all(MPI_Comm comm, int count)
{
    int *out = numbers(size * count, rank), *in = numbers(size * count, 0);
    MPI_Request *requests = malloc(2 * size * sizeof(MPI_Request));
    for (int peer = 0; peer < size; peer++) {
        MPI_Irecv(in + peer * count, count, MPI_INT, peer, 0, comm, &requests[2 * peer]);
        MPI_Isend(out + peer * count, count, MPI_INT, peer, 0, comm, &requests[2 * peer + 1]);
    }
    MPI_Waitall(2 * size, requests, MPI_STATUSES_IGNORE);
    for (int i = 0; i < size * count; i++) CHECK(in[i] == i / count + rank * count + i % count);
    free(out), free(in), free(requests);
}

/* Prints the ports on which this process listens. */
static void list_ports(void)
{
    char command[128];
    snprintf(command, sizeof command, "ss -Hltnp | awk '/pid=%d,/ { print \"listens on\", $4 }'", getpid());
    CHECK(system(command) == 0);
}

int main(int argc, char **argv)
{
    MPI_Comm world = MPI_COMM_WORLD, other;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(world, &rank);
    MPI_Comm_size(world, &size);
    MPI_Comm_get_parent(&other);
    if (strcmp(argv[1], "spawn") == 0) {
        MPI_Info info;
        MPI_Info_create(&info);
        MPI_Info_set(info, "host", "west");
        bool is_child = other != MPI_COMM_NULL;
        if (!is_child) MPI_Comm_spawn(argv[0], argv + 1, 1, info, 0, world, &other, MPI_ERRCODES_IGNORE);
        MPI_Intercomm_merge(other, is_child, &world);
        MPI_Comm_rank(world, &rank);
        MPI_Comm_size(world, &size);
    }
    if (strcmp(argv[1], "no-descriptors") == 0 && rank == atoi(argv[2])) {
        setrlimit(RLIMIT_NOFILE, &(struct rlimit){256, 256});
        while (dup(0) >= 0) {}
    }
    if (strcmp(argv[1], "no-descriptors") == 0) usleep(rank == 0 ? 200000 : 400000);
    all_to_all(world, 1);
    all_to_all(world, size > 8 ? 3000 : LONG);
    if (strcmp(argv[1], "ports") == 0) list_ports();
    if (strcmp(argv[1], "then") == 0) {
        /* The last rank runs a command between two rounds. */
        MPI_Barrier(world);
        if (rank == size - 1) CHECK(system(argv[2]) >= 0);
        all_to_all(world, LONG);
    }
    MPI_Barrier(world);
    MPI_Finalize();
    if (rank == 0) puts("talk ok");
}
