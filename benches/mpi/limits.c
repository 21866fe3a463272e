/* What the machine does without MPI, under the name of each workload that it bounds.
 *
 *   limits [PREFIX...]
 */
#include "harness.h"

enum { LINE_WORDS = 8 };
static atomic_long *lines; /* DEPTH for messages, and one to answer on */

static void put(int line) { atomic_store_explicit(lines + line * LINE_WORDS, stamp, memory_order_release); }

static void await(int line)
{
    while ((uint64_t)atomic_load_explicit(lines + line * LINE_WORDS, memory_order_acquire) != stamp) {}
}

/* A cache line for each message of a burst, and one back. A burst of one is a ping-pong. */
static int burst(int messages)
{
    stamp++;
    for (int line = 0; line < messages; line++) (rank == 0 ? put : await)(line);
    (rank == 0 ? await : put)(DEPTH);
    return messages == 1 ? 2 : messages;
}

/* The compiler must neither drop nor merge a copy. */
static void copy(uint64_t *to, const uint64_t *from, size_t bytes)
{
    __asm__ volatile("" : "+r"(bytes) : : "memory");
    memcpy(to, from, bytes);
    __asm__ volatile("" : : : "memory");
}

/* The rest run on one core. */

static int copy_once(int bytes)
{
    if (rank == 0) copy(in, out, bytes);
    return 1;
}

static int copy_fresh(int bytes)
{
    uint64_t base = ++stamp, difference = 0;
    size_t words = bytes / 8;
    if (rank > 0) return 1;
    for (size_t i = 0; i < words; i++) out[i] = base + i;
    copy(in, out, bytes);
    for (size_t i = 0; i < words; i++) difference |= in[i] ^ (base + i);
    require(difference == 0, "a copy");
    return 1;
}

static int copy_window(int bytes)
{
    size_t words = bytes / 8;
    int window = (size_t)bytes * WINDOW <= ARENA ? WINDOW : ARENA / bytes;
    for (int i = 0; rank == 0 && i < window; i++) copy(in + i * words, out + i * words, bytes);
    return window;
}

static const struct workload limits[] = {
    {"latency_8B", burst, 1},
    {"latency_256B", burst, 1},
    {"fresh_4KiB", copy_fresh, 4 * KIB},
    {"fresh_64KiB", copy_fresh, 64 * KIB},
    {"fresh_1MiB", copy_fresh, MIB},
    {"stream_8B", burst, WINDOW},
    {"stream_1KiB", copy_window, KIB},
    {"stream_64KiB", copy_window, 64 * KIB},
    {"stream_4MiB", copy_window, 4 * MIB},
    {"deep_posted", burst, DEPTH},
    {"deep_posted_any", burst, DEPTH},
    {"deep_unexpected", burst, DEPTH},
    {"deep_unexpected_any", burst, DEPTH},
    /* The bytes of each type, as if they were contiguous. */
    {"type_column", copy_once, 16384 * 8},
    {"type_face", copy_once, 64 * 64 * 2 * 8},
    {"type_particles", copy_once, 8192 * 36},
    {"type_gather", copy_once, 16384 * 8},
};

int main(int argc, char **argv)
{
    char **prefixes = begin(argc, argv);
    lines = map_shared((DEPTH + 1) * LINE_WORDS * sizeof *lines);
    report_wanted(limits, sizeof limits / sizeof *limits, prefixes);
    MPI_Finalize();
    return 0;
}
