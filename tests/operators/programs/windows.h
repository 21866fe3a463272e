/* What the tests of windows share. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <string.h>
#include <unistd.h>

#include "check.h"

#define WORLD MPI_COMM_WORLD

static int rank, size;

/* A window of 64-bit cells, which start at zero. */
typedef struct {
    MPI_Win win;
    int64_t *cells;
    /* What to add to a displacement in bytes, for each rank. */
    MPI_Aint *bases;
    bool is_allocated;
} window_t;

/* `flavor` is created, allocated, dynamic, or hinted: created with acc_single_intrinsic. */
static inline window_t open_window(const char *flavor, size_t cells, MPI_Comm comm)
{
    MPI_Aint len = (MPI_Aint)(cells * sizeof(int64_t)), base = 0;
    window_t window = {.bases = calloc(size, sizeof base), .is_allocated = strcmp(flavor, "allocated") == 0};
    MPI_Info info;
    MPI_Info_create(&info);
    if (strcmp(flavor, "hinted") == 0) MPI_Info_set(info, "acc_single_intrinsic", "true");
    if (window.is_allocated) {
        MPI_Win_allocate(len, 1, info, comm, &window.cells, &window.win);
    } else if (window.cells = malloc(len), strcmp(flavor, "dynamic") == 0) {
        MPI_Win_create_dynamic(info, comm, &window.win);
        /* In two parts that touch. */
        MPI_Win_attach(window.win, window.cells, 8);
        MPI_Win_attach(window.win, window.cells + 1, len - 8);
        MPI_Get_address(window.cells, &base);
    } else {
        MPI_Win_create(window.cells, len, 1, info, comm, &window.win);
    }
    MPI_Info_free(&info);
    memset(window.cells, 0, len);
    MPI_Allgather(&base, 1, MPI_AINT, window.bases, 1, MPI_AINT, comm);
    return window;
}

static inline MPI_Aint place(const window_t *window, int target, size_t cell)
{
    return window->bases[target] + (MPI_Aint)(cell * sizeof(int64_t));
}

static inline void close_window(window_t *window)
{
    MPI_Win_free(&window->win);
    if (!window->is_allocated) free(window->cells);
    free(window->bases);
}
