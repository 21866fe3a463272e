/* Both ranks fork while long messages are under way from and to the stack, the heap and static data. */
#include "check.h"

#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

enum { LEN = 40000 };

static void exchange_across_a_fork(int rank, char *out, char *in)
{
    MPI_Request requests[2];
    int status, done;
    memset(out, 1 + rank, LEN);
    memset(in, 0, LEN);
    MPI_Isend(out, LEN, MPI_BYTE, !rank, 0, MPI_COMM_WORLD, &requests[0]);
    /* With the offer in hand, the receive starts its read at once. */
    MPI_Probe(!rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    MPI_Irecv(in, LEN, MPI_BYTE, !rank, 0, MPI_COMM_WORLD, &requests[1]);
    MPI_Testall(2, requests, &done, MPI_STATUSES_IGNORE);
    pid_t child = fork();
    if (child == 0) {
        for (int i = 0; i < LEN; i++)
            if (out[i] != 1 + rank) _exit(1);
        memset(out, 9, LEN);
        memset(in, 9, LEN);
        execlp("true", "true", NULL);
        _exit(1);
    }
    CHECK(waitpid(child, &status, 0) == child && status == 0);
    MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
    for (int i = 0; i < LEN; i++) CHECK(in[i] == 1 + !rank);
}

int main(void)
{
    static char data[2 * LEN];
    char stack[2 * LEN], *buffers[] = {stack, malloc(2 * LEN), data};
    int rank;
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    for (int round = 0; round < 9; round++) exchange_across_a_fork(rank, buffers[round % 3], buffers[round % 3] + LEN);
    MPI_Finalize();
    puts("forks ok");
}
