/* Rank 0 pins all the memory that it may, in sends that rank 1 receives only after rank 0 has met every other rank. */
#include "check.h"

enum { COUNT = 150, LEN = 36 << 10 };

int main(void)
{
    int rank, size;
    MPI_Request requests[COUNT];
    char *buffer = calloc(COUNT, LEN);
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    if (rank == 0) {
        MPI_Ssend(NULL, 0, MPI_BYTE, 1, 0, MPI_COMM_WORLD);
        for (int i = 0; i < COUNT; i++) MPI_Isend(buffer + i * LEN, LEN, MPI_BYTE, 1, 1, MPI_COMM_WORLD, &requests[i]);
        for (int peer = size - 1; peer > 0; peer--) MPI_Ssend(NULL, 0, MPI_BYTE, peer, 0, MPI_COMM_WORLD);
        MPI_Waitall(COUNT, requests, MPI_STATUSES_IGNORE);
    } else {
        for (int i = 0; i < 1 + (rank == 1); i++) MPI_Recv(NULL, 0, MPI_BYTE, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        for (int i = 0; rank == 1 && i < COUNT; i++)
            MPI_Recv(buffer, LEN, MPI_BYTE, 0, 1, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    }
    MPI_Finalize();
    puts("hog ok");
}
