/* Short and long partitions, made ready last to first, over several starts. */
#include "check.h"

enum { PARTITIONS = 8, ROUNDS = 3 };

static void transfer(int rank, int each)
{
    int total = PARTITIONS * each, *values = numbers(total, -total);
    MPI_Request request;
    if (rank == 0) MPI_Psend_init(values, PARTITIONS, each, MPI_INT, 1, 0, MPI_COMM_WORLD, MPI_INFO_NULL, &request);
    else MPI_Precv_init(values, PARTITIONS, each, MPI_INT, 0, 0, MPI_COMM_WORLD, MPI_INFO_NULL, &request);
    for (int round = 0; round < ROUNDS; round++) {
        MPI_Start(&request);
        for (int part = PARTITIONS - 1; part >= 0; part--) {
            for (int arrived = 0; rank == 1 && !arrived;) MPI_Parrived(request, part, &arrived);
            for (int i = part * each; i < (part + 1) * each; i++) {
                if (rank == 0) values[i] = round + i;
                else CHECK(values[i] == round + i);
            }
            if (rank == 0) MPI_Pready(part, request);
        }
        MPI_Wait(&request, MPI_STATUS_IGNORE);
    }
    MPI_Request_free(&request);
    free(values);
}

int main(void)
{
    int rank;
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    transfer(rank, 1);
    transfer(rank, LONG);
    MPI_Finalize();
    puts("partitioned ok");
}
