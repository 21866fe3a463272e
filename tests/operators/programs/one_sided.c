/* one_sided CASE FLAVOR...  What a random test of windows cannot show. */
#include <complex.h>
#include <pthread.h>

#include "windows.h"

enum { CELLS = 1 << 18 };

static int class_of(int code)
{
    MPI_Error_class(code, &code);
    return code;
}

/* A wrong access gives its error, at once or at the flush, and changes nothing. */
static void errors(const char *flavor)
{
    window_t window = open_window(flavor, CELLS, WORLD);
    MPI_Win win = window.win;
    MPI_Win_set_errhandler(win, MPI_ERRORS_RETURN);
    int peer = (rank + 1) % size, *ones = numbers(2 * CELLS + 2, 1);
    bool is_dynamic = strcmp(flavor, "dynamic") == 0;
    MPI_Aint start = place(&window, peer, 0);
    CHECK(class_of(MPI_Put(ones, 1, MPI_INT, peer, start, 1, MPI_INT, win)) == MPI_ERR_RMA_SYNC);
    CHECK(class_of(MPI_Win_unlock(peer, win)) == MPI_ERR_RMA_SYNC && class_of(MPI_Win_flush(peer, win)) == MPI_ERR_RMA_SYNC);
    CHECK(class_of(MPI_Win_complete(win)) == MPI_ERR_RMA_SYNC && class_of(MPI_Win_wait(win)) == MPI_ERR_RMA_SYNC);
    CHECK(is_dynamic || class_of(MPI_Win_attach(win, ones, 4)) == MPI_ERR_RMA_FLAVOR);

    MPI_Datatype sparse;
    MPI_Type_vector(CELLS + 1, 1, 2, MPI_INT, &sparse);
    MPI_Type_commit(&sparse);
    /* The target is inside MPI the first time, and away the second. */
    for (int attempt = 0; attempt < 2 * 5; attempt++) {
        MPI_Barrier(WORLD);
        if (attempt >= 5 && rank % 2) usleep(20000);
        MPI_Win_lock(MPI_LOCK_SHARED, peer, MPI_MODE_NOCHECK, win);
        int code = attempt % 5 == 0   ? MPI_Put(ones, 2, MPI_INT, peer, place(&window, peer, CELLS) - 4, 2, MPI_INT, win)
                   : attempt % 5 == 1 ? MPI_Put(ones, 2 * CELLS + 1, MPI_INT, peer, start, 2 * CELLS + 1, MPI_INT, win)
                   : attempt % 5 == 2 ? MPI_Accumulate(ones, CELLS + 1, MPI_INT, peer, start, 1, sparse, MPI_SUM, win)
                   : attempt % 5 == 3 ? MPI_Get(ones, 1, MPI_INT, peer, place(&window, peer, CELLS), 1, MPI_INT, win)
                                      : MPI_Fetch_and_op(ones, ones + 1, MPI_INT, peer, place(&window, peer, CELLS), MPI_SUM, win);
        int later = MPI_Win_unlock(peer, win);
        CHECK(class_of(code) == MPI_ERR_RMA_RANGE ? later == MPI_SUCCESS : is_dynamic && class_of(later) == MPI_ERR_RMA_RANGE);
    }
    MPI_Type_free(&sparse);

    MPI_Barrier(WORLD);
    if (is_dynamic) {
        CHECK(class_of(MPI_Win_detach(win, ones)) == MPI_ERR_BASE && MPI_Win_detach(win, window.cells) == MPI_SUCCESS);
        MPI_Win_fence(0, win);
        int code = MPI_Put(ones, 4, MPI_INT, peer, start, 4, MPI_INT, win), later = MPI_Win_fence(MPI_MODE_NOSUCCEED, win);
        CHECK(class_of(code ? code : later) == MPI_ERR_RMA_RANGE);
    }
    for (int cell = 0; cell < CELLS; cell++) CHECK(window.cells[cell] == 0);
    free(ones);
    close_window(&window);
}

static void overrun(const char *flavor)
{
    window_t window = open_window(flavor, 1, WORLD);
    MPI_Win_fence(0, window.win);
    if (rank == 0) MPI_Put(&size, 1, MPI_INT, 1, 6, 1, MPI_INT, window.win);
    MPI_Win_fence(0, window.win);
}

/* Rank 1 makes no call until rank 0 has left a file to say that it is done. */
static void while_the_target_computes(const char *flavor, bool with_atomics)
{
    window_t window = open_window(flavor, CELLS, WORLD);
    char done[4096];
    snprintf(done, sizeof done, "%s/done-%s", getenv("HOME"), flavor);
    if (rank == 0) unlink(done);
    if (rank == 0 && !with_atomics) MPI_Win_lock(MPI_LOCK_SHARED, 1, 0, window.win);
    MPI_Barrier(WORLD);
    if (rank == 0) {
        int *out = numbers(2 * CELLS, 7), *in = numbers(2 * CELLS, 0), one = 1, old;
        usleep(50000);
        if (with_atomics) MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 1, 0, window.win);
        for (int count = 1; count <= 2 * CELLS; count += 2 * CELLS - 1) {
            MPI_Put(out, count, MPI_INT, 1, place(&window, 1, 0), count, MPI_INT, window.win);
            MPI_Win_flush(1, window.win);
            MPI_Get(in, count, MPI_INT, 1, place(&window, 1, 0), count, MPI_INT, window.win);
            MPI_Win_flush(1, window.win);
            CHECK(memcmp(in, out, count * sizeof *in) == 0);
        }
        if (with_atomics) {
            MPI_Accumulate(&one, 1, MPI_INT, 1, place(&window, 1, 0), 1, MPI_INT, MPI_SUM, window.win);
            MPI_Fetch_and_op(&one, &old, MPI_INT, 1, place(&window, 1, 0), MPI_SUM, window.win);
        }
        MPI_Win_unlock(1, window.win);
        CHECK(!with_atomics || old == 8);
        fclose(fopen(done, "w"));
        free(out), free(in);
    }
    for (int naps = 0; rank == 1 && access(done, F_OK) != 0; naps++) CHECK(naps < 20000 && usleep(1000) == 0);
    /* Frames that were taken back must not be carried out again. */
    MPI_Barrier(WORLD);
    CHECK(rank != 1 || *(int *)window.cells == (with_atomics ? 9 : 7));
    close_window(&window);
}

static void passive(const char *flavor)
{
    while_the_target_computes(flavor, true);
}

static void passive_copies(const char *flavor)
{
    while_the_target_computes(flavor, false);
}

/* Elements with gaps or of unusual widths, in numbers that take several frames. */
static void types(const char *flavor)
{
    enum { COUNT = 9001 };
    static struct { short value; int index; } pairs[COUNT], *best;
    static long double complex waves[COUNT], *sum;
    static signed char bytes[COUNT], *wrapped;
    window_t window = open_window(flavor, CELLS, WORLD);
    for (int i = 0; i < COUNT; i++) {
        pairs[i].value = (short)(i % size == rank ? 9 : 1), pairs[i].index = rank;
        waves[i] = i + rank * I, bytes[i] = 100;
    }
    MPI_Win_fence(0, window.win);
    MPI_Accumulate(pairs, COUNT, MPI_SHORT_INT, 0, place(&window, 0, 0), COUNT, MPI_SHORT_INT, MPI_MAXLOC, window.win);
    MPI_Accumulate(waves, COUNT, MPI_C_LONG_DOUBLE_COMPLEX, 0, place(&window, 0, CELLS / 2), COUNT, MPI_C_LONG_DOUBLE_COMPLEX,
                   MPI_SUM, window.win);
    MPI_Accumulate(bytes, COUNT, MPI_INT8_T, 0, place(&window, 0, CELLS / 4), COUNT, MPI_INT8_T, MPI_SUM, window.win);
    MPI_Win_fence(0, window.win);
    best = (void *)window.cells, sum = (void *)(window.cells + CELLS / 2), wrapped = (void *)(window.cells + CELLS / 4);
    for (int i = 0; rank == 0 && i < COUNT; i++) {
        CHECK(best[i].value == 9 && best[i].index == i % size && ((short *)&best[i])[1] == 0);
        CHECK(sum[i] == size * i + size * (size - 1) / 2 * I && wrapped[i] == (signed char)(100 * size));
    }
    close_window(&window);
}

/* Whichever side receives may have more room than the other fills. */
static void roomy(const char *flavor)
{
    window_t window = open_window(flavor, 8, WORLD);
    int peer = (rank + 1) % size, out[] = {1, 2, 3}, in[] = {9, 9, 9, 9, 9, 9}, *cells = (int *)window.cells;
    MPI_Datatype sparse;
    MPI_Type_vector(3, 1, 2, MPI_INT, &sparse);
    MPI_Type_commit(&sparse);
    MPI_Win_fence(0, window.win);
    MPI_Put(out, 2, MPI_INT, peer, place(&window, peer, 0), 1, sparse, window.win);
    MPI_Accumulate(out, 1, MPI_INT, peer, place(&window, peer, 4), 3, MPI_INT, MPI_SUM, window.win);
    MPI_Win_fence(0, window.win);
    MPI_Get(in, 1, sparse, peer, place(&window, peer, 1), 2, MPI_INT, window.win);
    MPI_Win_fence(0, window.win);
    CHECK(memcmp(cells, (int[]){1, 0, 2, 0, 0, 0, 0, 0, 1, 0, 0}, 11 * sizeof(int)) == 0);
    CHECK(memcmp(in, (int[]){2, 9, 0, 9, 9, 9}, sizeof in) == 0);
    MPI_Type_free(&sparse);
    close_window(&window);
}

/* An exclusive lock makes a read and a write one step. */
static void exclusion(const char *flavor)
{
    enum { TURNS = 50 };
    window_t window = open_window(flavor, 2, WORLD), alone = open_window(flavor, 2, MPI_COMM_SELF);
    for (int64_t turn = 0, count; turn < TURNS; turn++) {
        for (const window_t *each = &window; each; each = each == &window ? &alone : NULL) {
            MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, each->win);
            MPI_Get(&count, 1, MPI_INT64_T, 0, place(each, 0, 0), 1, MPI_INT64_T, each->win);
            MPI_Win_flush(0, each->win);
            count++;
            MPI_Put(&count, 1, MPI_INT64_T, 0, place(each, 0, 0), 1, MPI_INT64_T, each->win);
            MPI_Win_unlock(0, each->win);
        }
    }
    MPI_Barrier(WORLD);
    CHECK(alone.cells[0] == TURNS && (rank != 0 || window.cells[0] == TURNS * size));
    close_window(&window), close_window(&alone);
}

enum { THREADS = 3, DRAWS = 300 };

/* The two halves of a cell are counters of their own. */
static void *draw_tickets(void *shared)
{
    const window_t *window = shared;
    for (int32_t draw = 0, one = 1, ticket, last = -1; draw < DRAWS; draw++, last = ticket) {
        MPI_Accumulate(&one, 1, MPI_INT32_T, 0, place(window, 0, 0) + 4, 1, MPI_INT32_T, MPI_SUM, window->win);
        MPI_Fetch_and_op(&one, &ticket, MPI_INT32_T, 0, place(window, 0, 0), MPI_SUM, window->win);
        MPI_Win_flush(0, window->win);
        CHECK(ticket > last);
    }
    return NULL;
}

static void threads(const char *flavor)
{
    window_t window = open_window(flavor, 2, WORLD);
    pthread_t all[THREADS];
    MPI_Win_lock_all(0, window.win);
    for (int i = 0; i < THREADS; i++) pthread_create(&all[i], NULL, draw_tickets, &window);
    for (int i = 0; i < THREADS; i++) pthread_join(all[i], NULL);
    MPI_Win_unlock_all(window.win);
    MPI_Barrier(WORLD);
    CHECK(rank != 0 || window.cells[0] == size * THREADS * DRAWS * 0x100000001);
    close_window(&window);
}

/* Rank 0 waits for a lock that rank 1 holds for two seconds. */
static void stuck(const char *flavor)
{
    window_t window = open_window(flavor, 2, WORLD);
    if (rank == 1) MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 1, 0, window.win);
    MPI_Barrier(WORLD);
    rank == 1 ? (int)sleep(2) : MPI_Win_lock(MPI_LOCK_SHARED, 1, 0, window.win);
    MPI_Win_unlock(1, window.win);
    close_window(&window);
}

int main(int argc, char **argv)
{
#define CASE(name) {#name, name}
    static const struct {
        const char *name;
        void (*run)(const char *flavor);
    } cases[] = {CASE(errors), CASE(overrun), CASE(passive), CASE(passive_copies),
                 CASE(types),  CASE(exclusion), CASE(threads), CASE(stuck), CASE(roomy)};
    int level;
    MPI_Init_thread(&argc, &argv, strstr(argv[1], "threads") ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE, &level);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &size);
    for (char *name = strtok(argv[1], ","); name; name = strtok(NULL, ",")) {
        size_t index = 0;
        while (strcmp(cases[index].name, name) != 0) CHECK(++index < sizeof cases / sizeof *cases);
        for (int flavor = 2; flavor < argc; flavor++) cases[index].run(argv[flavor]);
    }
    MPI_Finalize();
    if (rank == 0) puts("one-sided ok");
}
