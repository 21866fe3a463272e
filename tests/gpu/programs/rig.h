/* What the GPU cases share: memory of each kind, checked content, and counts of what rustmx and the driver did. */
#pragma once

#include <cuda.h>
#include <mpi.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define LENGTH(array) (sizeof(array) / sizeof *(array))
#define EACH(item, array) for (__typeof__(&*(array)) item = (array); item < (array) + LENGTH(array); item++)
#define CHECK(condition, ...) ((condition) ? (void)0 : fail(__FILE__, __LINE__, __VA_ARGS__))
#define CUDA(call) CHECK((call) == CUDA_SUCCESS, "%s failed", #call)

enum { KIB = 1 << 10, MIB = 1 << 20 };

typedef enum { HOST, DEVICE, MANAGED, POOLED } kind_t;
/* By sender and receiver. */
extern const kind_t pairings[4][2];

typedef struct {
    kind_t kind;
    char *start;
    size_t len;
} memory_t;

typedef struct {
    const char *name;
    void (*run)(void);
} case_t;

/* Even ranks send to the odd rank after them. */
extern int rank, size, peer;
extern bool sends;
/* What a failure says was under way. */
extern char doing[200];

__attribute__((noreturn, format(printf, 3, 4))) void fail(const char *file, int line, const char *format, ...);
/* The value of --NAME=VALUE on the command line, or an empty string. */
const char *option(const char *name);
void use_device(int ordinal);

/* Every byte is blank. */
memory_t allocate(kind_t kind, size_t len);
void release(memory_t memory);
void store(memory_t memory, size_t offset, const void *bytes, size_t len);
/* A copy on the heap. */
char *load(memory_t memory);
/* Bytes that differ by seed and by place. Seed 0 is blank. */
char *content(unsigned seed, size_t len);
void fill(memory_t memory, unsigned seed);
void expect_bytes(memory_t memory, const char *expected);
/* It holds `len` bytes of the seed's content from `offset` on, and is blank elsewhere. */
void expect(memory_t memory, size_t offset, size_t len, unsigned seed);

/* One of rustmx's counters, through MPI_T. */
long long counter(const char *name);
bool is_stand_in(void);
/* The sum of the stand-in's counts whose names begin so. */
long long driver_count(const char *prefix);

extern const case_t message_cases[], type_cases[], path_cases[], window_cases[];
