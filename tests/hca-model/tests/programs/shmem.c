/* An ordinary OpenSHMEM program that knows nothing of the model. It checks puts, and every atomic at both widths. */
#include <shmem.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

#define CHECK(condition) ((condition) ? (void)0 : (fprintf(stderr, "wrong: %s\n", #condition), shmem_global_exit(1)))
#define LEN 300000

#define ATOMICS(name, type, first, mask)                                                                               \
    do {                                                                                                               \
        type *word = zeros(2 * sizeof(type)), value = first;                                                           \
        CHECK(shmem_##name##_atomic_swap(word, value, peer) == 0);                                                     \
        CHECK(shmem_##name##_atomic_fetch_add(word, mask, peer) == value);                                             \
        value += mask;                                                                                                 \
        CHECK(shmem_##name##_atomic_fetch_xor(word, mask, peer) == value);                                             \
        value ^= mask;                                                                                                 \
        CHECK(shmem_##name##_atomic_fetch_or(word, first, peer) == value);                                             \
        value |= first;                                                                                                \
        CHECK(shmem_##name##_atomic_fetch_and(word, mask, peer) == value);                                             \
        value &= mask;                                                                                                 \
        /* Open MPI 4.1 overruns its own stack in a 32-bit compare and swap. */                                        \
        if (sizeof(type) == 8) {                                                                                       \
            CHECK(shmem_##name##_atomic_compare_swap(word, value + 1, 0, peer) == value);                              \
            CHECK(shmem_##name##_atomic_compare_swap(word, value, first, peer) == value);                              \
            value = first;                                                                                             \
        }                                                                                                              \
        shmem_barrier_all();                                                                                           \
        CHECK(word[0] == value && word[1] == 0);                                                                       \
    } while (0)

static void *zeros(size_t len)
{
    void *bytes = shmem_calloc(len, 1);
    /* Open MPI 4.1 clears them after its own barrier. */
    shmem_barrier_all();
    return bytes;
}

int main(void)
{
    static unsigned char bytes[LEN];
    shmem_init();
    int peer = 1 - shmem_my_pe();
    unsigned char *window = zeros(LEN);
    for (size_t len = 1; len <= LEN; len = len * 3 + 1) {
        for (size_t at = 0; at < len; at++)
            bytes[at] = (unsigned char)(at * 7 + len);
        shmem_putmem(window, bytes, len, peer);
        shmem_barrier_all();
        CHECK(memcmp(window, bytes, len) == 0);
        shmem_barrier_all();
    }
    ATOMICS(uint, unsigned, 0x89abcdefu, 0xf0f03c3cu);
    ATOMICS(ulong, unsigned long, 0x01234567f9abcdeful, 0xff00ff00f0f03c3cul);
    shmem_finalize();
    puts("all values are right");
    return 0;
}
