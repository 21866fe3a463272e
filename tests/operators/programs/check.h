#pragma once

#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

#define CHECK(condition)                                                              \
    do {                                                                              \
        if (!(condition)) {                                                           \
            fprintf(stderr, "%s:%d: expected %s\n", __FILE__, __LINE__, #condition);  \
            exit(1);                                                                  \
        }                                                                             \
    } while (0)

/* Long enough for a rendezvous on every transport. */
enum { LONG = 1 << 18 };

static inline int *numbers(int count, int first)
{
    int *values = malloc(count * sizeof *values);
    for (int i = 0; i < count; i++) values[i] = first + i;
    return values;
}

/* Each rank passes a short and a long message to the next, and checks those of the one before. */
static inline void pass_round(MPI_Comm comm, int tag)
{
    int rank, size;
    MPI_Comm_rank(comm, &rank);
    MPI_Comm_size(comm, &size);
    int before = (rank + size - 1) % size;
    for (int count = 1; count <= LONG; count += LONG - 1) {
        int *out = numbers(count, rank + tag), *in = numbers(count, -1);
        MPI_Sendrecv(out, count, MPI_INT, (rank + 1) % size, tag, in, count, MPI_INT, before, tag, comm,
                     MPI_STATUS_IGNORE);
        for (int i = 0; i < count; i++) CHECK(in[i] == before + tag + i);
        free(out);
        free(in);
    }
}
