#include "check.h"

int main(void)
{
    int rank;
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    pass_round(MPI_COMM_WORLD, 0);
    MPI_Finalize();
    if (rank == 0) puts("ring ok");
}
