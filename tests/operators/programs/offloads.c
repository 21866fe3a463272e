/* offloads overlap FILE | offloads gigabyte  One long message, from rank 0 to rank 1. */
#include <string.h>
#include <unistd.h>

#include "check.h"

int main(int argc, char **argv)
{
    int rank, overlaps = strcmp(argv[1], "overlap") == 0, count = overlaps ? 1 << 20 : 1 << 28;
    MPI_Request request;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    int *message = numbers(count, rank);
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == 0) {
        MPI_Recv(NULL, 0, MPI_INT, 1, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        MPI_Send(message, count, MPI_INT, 1, 0, MPI_COMM_WORLD);
        CHECK(!overlaps || fclose(fopen(argv[2], "w")) == 0);
    } else {
        MPI_Irecv(message, count, MPI_INT, 0, 0, MPI_COMM_WORLD, &request);
        MPI_Ssend(NULL, 0, MPI_INT, 0, 0, MPI_COMM_WORLD);
        /* Unless the card takes the message alone, this waits for ever. */
        while (overlaps && access(argv[2], F_OK) != 0) usleep(1000);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        for (int i = 0; i < count; i++) CHECK(message[i] == i);
        puts("offloads ok");
    }
    MPI_Finalize();
    return 0;
}
