/* One-sided calls. Each rank works on its peer's window, with the origin's buffers and the window in each kind of memory. */
#include "rig.h"

#include <unistd.h>

#define WORLD MPI_COMM_WORLD

static MPI_Win create(memory_t memory)
{
    MPI_Win win;
    MPI_Win_create(memory.start, memory.len, 1, MPI_INFO_NULL, WORLD, &win);
    return win;
}

static void put_and_get(const kind_t kinds[2], size_t len, int target)
{
    enum { MARGIN = 67 };
    snprintf(doing, sizeof doing, "%zu bytes from kind %d to a window of kind %d at rank %d", len, kinds[0], kinds[1], target);
    memory_t source = allocate(kinds[0], len), result = allocate(kinds[0], len + MARGIN), part = allocate(kinds[1], len + 2 * MARGIN);
    MPI_Win win = create(part);
    MPI_Request request;
    long long staged = counter("gpu_staged_bytes"), on_card = counter("window_card_accesses");
    fill(source, 1 + rank);
    MPI_Win_fence(0, win);
    MPI_Put(source.start, len, MPI_BYTE, target, MARGIN, len, MPI_BYTE, win);
    MPI_Win_fence(MPI_MODE_NOSUCCEED, win);
    expect(part, MARGIN, len, 1 + target);
    MPI_Win_lock(MPI_LOCK_SHARED, target, 0, win);
    MPI_Rget(result.start, len, MPI_BYTE, target, MARGIN, len, MPI_BYTE, win, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    expect(result, 0, len, 1 + rank);
    MPI_Win_unlock(target, win);
    MPI_Win_free(&win);
    staged = counter("gpu_staged_bytes") - staged;
    on_card = counter("window_card_accesses") - on_card;
    CHECK(staged == 2 * (long long)len * ((kinds[0] != HOST) + (kinds[1] != HOST)), "%lld bytes were staged", staged);
    CHECK((on_card > 0) == (*option("card") && kinds[1] == HOST && len > 0 && target != rank), "the card made %lld accesses", on_card);
    release(source);
    release(result);
    release(part);
}

static void sizes(void)
{
    static const size_t lens[] = {0, 1, 8, 5000, 70 * KIB + 1, 2 * MIB + 3};
    for (int i = 0; i < 3; i++) EACH(len, lens) put_and_get(pairings[i], *len, peer);
    put_and_get((kind_t[]){POOLED, MANAGED}, MIB, peer);
    put_and_get((kind_t[]){MANAGED, POOLED}, MIB, peer);
    for (int i = 0; i < 3; i++) put_and_get(pairings[i], MIB + 1, rank);
    if (size == 2) put_and_get(pairings[0], 64 * MIB, peer);
}

/* Columns of two widths, the target's running backwards. They are put, doubled by an accumulate, and got back. */
static void types(void)
{
    enum { ROWS = 20000, OURS = 3, THEIRS = 5 };
    MPI_Datatype ours, theirs;
    MPI_Type_vector(ROWS, 1, OURS, MPI_UNSIGNED, &ours);
    MPI_Type_vector(ROWS, 1, -THEIRS, MPI_UNSIGNED, &theirs);
    MPI_Type_commit(&ours);
    MPI_Type_commit(&theirs);
    for (int i = 0; i < 3; i++) {
        memory_t source = allocate(pairings[i][0], 4 * ROWS * OURS), result = allocate(pairings[i][0], source.len);
        memory_t part = allocate(pairings[i][1], 4 * ROWS * THEIRS);
        MPI_Aint last = 4 * (ROWS - 1) * THEIRS;
        MPI_Win win = create(part);
        long long copies = counter("gpu_copies");
        fill(source, 1);
        MPI_Win_lock_all(0, win);
        MPI_Put(source.start, 1, ours, peer, last, 1, theirs, win);
        MPI_Win_flush(peer, win);
        MPI_Accumulate(source.start, 1, ours, peer, last, 1, theirs, MPI_SUM, win);
        MPI_Win_flush(peer, win);
        MPI_Get(result.start, 1, ours, peer, last, 1, theirs, win);
        MPI_Win_unlock_all(win);
        MPI_Win_free(&win);
        copies = counter("gpu_copies") - copies;
        CHECK(copies < ROWS / 100, "it took %lld copies", copies);
        unsigned *sent = (void *)content(1, source.len), *there = (void *)content(0, part.len), *back = (void *)content(0, source.len);
        for (int row = 0; row < ROWS; row++) there[(ROWS - 1 - row) * THEIRS] = back[row * OURS] = 2 * sent[row * OURS];
        expect_bytes(part, (char *)there);
        expect_bytes(result, (char *)back);
        free(sent), free(there), free(back);
        release(source), release(result), release(part);
    }
    MPI_Type_free(&ours);
    MPI_Type_free(&theirs);
}

static long word_of(memory_t memory, int index)
{
    long *words = (long *)load(memory), word = words[index];
    free(words);
    return word;
}

/* Every rank counts up two words of rank 0's: one by fetch-and-add, and one by compare-and-swap. */
static void atomics(void)
{
    enum { ROUNDS = 50, OPERAND = 0, COMPARED = 1, RESULT = 2 };
    for (int i = 0; i < 3; i++) {
        memory_t words = allocate(pairings[i][0], 3 * sizeof(long)), part = allocate(pairings[i][1], 2 * sizeof(long));
        long *own = (long *)words.start, found_sum = 0, total = size * ROUNDS;
        store(part, 0, (long[]){0, 0}, part.len);
        MPI_Win win = create(part);
        MPI_Win_lock_all(0, win);
        for (long round = 0, guess = 0; round < ROUNDS; round++) {
            store(words, 0, (long[]){1}, sizeof(long));
            MPI_Fetch_and_op(own + OPERAND, own + RESULT, MPI_LONG, 0, 0, MPI_SUM, win);
            MPI_Win_flush(0, win);
            found_sum += word_of(words, RESULT);
            for (long tried = -1; tried != guess; guess = word_of(words, RESULT)) {
                store(words, 0, (long[]){guess + 1, tried = guess}, 2 * sizeof(long));
                MPI_Compare_and_swap(own + OPERAND, own + COMPARED, own + RESULT, MPI_LONG, 0, sizeof(long), win);
                MPI_Win_flush(0, win);
            }
        }
        MPI_Win_unlock_all(win);
        MPI_Win_free(&win);
        MPI_Allreduce(MPI_IN_PLACE, &found_sum, 1, MPI_LONG, MPI_SUM, WORLD);
        CHECK(found_sum == total * (total - 1) / 2, "the values found come to %ld", found_sum);
        if (rank == 0) expect_bytes(part, (char *)(long[]){total, total});
        release(words);
        release(part);
    }
}

/* Host and GPU memory come and go in one window. Its owner naps, so that a neighbour would go through the kernel. */
static void dynamic(void)
{
    static const kind_t kinds[] = {HOST, DEVICE, DEVICE, HOST, MANAGED};
    MPI_Win win;
    MPI_Win_create_dynamic(MPI_INFO_NULL, WORLD, &win);
    memory_t lasting = allocate(HOST, 8), source = allocate(DEVICE, 300 * KIB);
    MPI_Win_attach(win, lasting.start, lasting.len);
    MPI_Win_lock_all(0, win);
    EACH(kind, kinds) {
        memory_t part = allocate(*kind, source.len);
        MPI_Aint here[] = {(MPI_Aint)part.start, (MPI_Aint)lasting.start}, there[2];
        unsigned seed = 1 + (kind - kinds);
        MPI_Win_attach(win, part.start, part.len);
        fill(source, seed);
        MPI_Sendrecv(here, 2, MPI_AINT, peer, 0, there, 2, MPI_AINT, peer, 0, WORLD, MPI_STATUS_IGNORE);
        if (!sends) usleep(10000);
        MPI_Put(source.start, source.len, MPI_BYTE, peer, there[0], source.len, MPI_BYTE, win);
        MPI_Put(source.start, 8, MPI_BYTE, peer, there[1], 8, MPI_BYTE, win);
        MPI_Win_flush(peer, win);
        MPI_Barrier(WORLD);
        MPI_Win_sync(win);
        expect(part, 0, part.len, seed);
        expect(lasting, 0, 8, seed);
        MPI_Win_detach(win, part.start);
        release(part);
    }
    MPI_Win_unlock_all(win);
    MPI_Win_free(&win);
    release(lasting);
    release(source);
}

/* Post and start, with a target that naps. */
static void napping_target(void)
{
    memory_t part = allocate(DEVICE, 100 * KIB), source = allocate(HOST, part.len);
    MPI_Win win = create(part);
    MPI_Group world, other;
    MPI_Comm_group(WORLD, &world);
    MPI_Group_incl(world, 1, &peer, &other);
    fill(source, 1);
    if (sends) {
        MPI_Win_start(other, 0, win);
        MPI_Put(source.start, source.len, MPI_BYTE, peer, 0, source.len, MPI_BYTE, win);
        MPI_Win_complete(win);
    } else {
        MPI_Win_post(other, 0, win);
        usleep(50000);
        MPI_Win_wait(win);
        expect(part, 0, part.len, 1);
    }
    MPI_Group_free(&other);
    MPI_Group_free(&world);
    MPI_Win_free(&win);
    release(part);
    release(source);
}

/* Needs mtl_rustmx_progress_thread. The target makes no MPI call until the put has come. */
static void unattended(void)
{
    memory_t part = allocate(DEVICE, sizeof(long));
    MPI_Win win = create(part);
    if (sends) {
        long word = 7;
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, peer, 0, win);
        MPI_Put(&word, 1, MPI_LONG, peer, 0, 1, MPI_LONG, win);
        MPI_Win_unlock(peer, win);
    }
    while (!sends && word_of(part, 0) != 7) usleep(1000);
    MPI_Win_free(&win);
    release(part);
}

const case_t window_cases[] = {
    {"window_sizes", sizes},
    {"window_types", types},
    {"window_atomics", atomics},
    {"window_dynamic", dynamic},
    {"window_napping_target", napping_target},
    {"unattended_window", unattended},
    {NULL, NULL},
};
