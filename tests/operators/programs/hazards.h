/* The frame of the programs that try legal MPI which once went wrong. Each takes the names of its cases. */
#pragma once

#include <stdbool.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "check.h"

#define WORLD MPI_COMM_WORLD
#define COUNT(array) (int)(sizeof(array) / sizeof *(array))
#define CASE(name) {#name, name}

typedef struct {
    const char *name;
    void (*run)(void);
} case_t;

static int rank, size;
static char *self;

/* Ranks signal through files in the test's home, so that one can wait for another outside MPI. */
static inline const char *signal_path(const char *name)
{
    static char path[4096];
    snprintf(path, sizeof path, "%s/signals/%s", getenv("HOME"), name);
    return path;
}

static inline void raise_signal(const char *name)
{
    FILE *file = fopen(signal_path(name), "w");
    CHECK(file && fclose(file) == 0);
}

static inline void await_signal(const char *name)
{
    while (access(signal_path(name), F_OK) != 0) usleep(2000);
}

/* Asks for threads if THREADS is set. A spawned copy runs `child` instead. */
static inline int run_cases(int count, char **names, const case_t *cases, int known, void (*child)(MPI_Comm, const char *))
{
    int level;
    MPI_Comm parent;
    MPI_Init_thread(NULL, NULL, getenv("THREADS") ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE, &level);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &size);
    MPI_Comm_get_parent(&parent);
    self = names[0];
    if (parent != MPI_COMM_NULL) {
        child(parent, names[1]);
        return 0;
    }
    for (int i = 1; i < count; i++) {
        int found = 0;
        while (found < known && strcmp(cases[found].name, names[i]) != 0) found++;
        CHECK(found < known);
        cases[found].run();
        if (rank == 0) printf("%s ok\n", names[i]), fflush(stdout);
    }
    MPI_Finalize();
    return 0;
}
