/* A libcuda.so.1 with no GPU behind it, for tests. It takes its types and numbers from NVIDIA's own header, and is as
 * unforgiving as that header allows: see docs/contributing/gpu.md. */
#pragma once

#include <cuda.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#pragma GCC visibility push(hidden)

enum { DEVICES = 2 };

struct CUctx_st {
    CUdevice device;
    /* Changes at each reset, though the handle stays. */
    unsigned long long id;
};

typedef enum { PLAIN, MANAGED, POOLED, IMPORTED, PINNED } kind_t;

/* What identifies an allocation to other processes, and is the content of its IPC handle. */
typedef struct {
    int pid, file;
    unsigned long long inode, id, start, len;
} origin_t;

typedef struct allocation {
    struct allocation *next;
    kind_t kind;
    CUdeviceptr start;
    size_t len;
    /* Where copies reach `start`. The program's own address faults, unless the memory is managed or pinned. */
    char *shadow;
    CUcontext context;
    unsigned long long id;
    origin_t origin;
    unsigned opens, sync_memops;
    /* Copies that have been asked for and not yet made. */
    unsigned copies;
} allocation_t;

/* contexts.c */
extern bool initialised;
bool enter(const char *call);
void leave(const bool *unused);
CUcontext current(void);
CUcontext primary(CUdevice device);
void count(const char *name, size_t amount);
/* Whether CUDA_STAND_IN holds this word. */
bool has_quirk(const char *word);
__attribute__((noreturn)) void breach(const char *what);

/* memory.c */
allocation_t *find(CUdeviceptr address);
void free_all_of(CUcontext context);

#pragma GCC visibility pop

/* Counts the call, and holds the one lock until it returns. */
#define CALL                                                              \
    __attribute__((cleanup(leave))) const bool entered = enter(__func__); \
    if (!entered) return CUDA_ERROR_NOT_INITIALIZED
#define CALL_IN_CONTEXT \
    CALL;               \
    if (!current()) return CUDA_ERROR_INVALID_CONTEXT
#define REQUIRE(condition) \
    if (!(condition)) return CUDA_ERROR_INVALID_VALUE
