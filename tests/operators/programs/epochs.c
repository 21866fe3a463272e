/* epochs SEED ROUNDS FLAVOR...  Random epochs of random operations, checked against a model.
 *
 * Every rank draws every rank's operations, applies them all to its model of all the windows, and issues its own. */
#include "windows.h"

/* A window has a zone that is only read, one that all accumulate into, a counter, and a zone for each origin alone. */
enum { ZONE = 48 << 10, READ = 0, SHARED = ZONE, COUNTER = 2 * ZONE, OWN = COUNTER + 1, MOST_OPERATIONS = 12 };
enum { FENCE, POST, SHARED_LOCKS, EXCLUSIVE_LOCKS, LOCK_ALL, EPOCHS };
enum { PUT, GET, ACCUMULATE, ORDERED, SWAP, TICKET, KINDS };

static uint64_t state;
static size_t cells;
static int64_t *model;
static bool is_hinted;

static uint64_t draw(uint64_t below)
{
    state = state * 6364136223846793005u + 1442695040888963407u;
    return (state >> 20) % below;
}

/* A buffer that must hold `expected` at every `step`th cell once the epoch is over. */
typedef struct buffer {
    int64_t *cells, *expected;
    int count, step;
    struct buffer *next;
} buffer_t;

static buffer_t *buffers;

static buffer_t *new_buffer(int count, int step)
{
    buffer_t *buffer = malloc(sizeof *buffer);
    *buffer = (buffer_t){calloc((size_t)count * step, 8), calloc(count, 8), count, step, buffers};
    return buffers = buffer;
}

static void check_buffers(void)
{
    for (buffer_t *buffer; (buffer = buffers); free(buffer->cells), free(buffer->expected), free(buffer)) {
        for (int i = 0; i < buffer->count * buffer->step; i++)
            CHECK(buffer->cells[i] == (i % buffer->step ? 0 : buffer->expected[i / buffer->step]));
        buffers = buffer->next;
    }
}

static int64_t combine(MPI_Op op, int64_t old, int64_t new)
{
    if (op == MPI_SUM) return (int64_t)((uint64_t)old + (uint64_t)new);
    if (op == MPI_PROD) return (int64_t)((uint64_t)old * (uint64_t)new);
    if (op == MPI_MAX) return old > new ? old : new;
    return op == MPI_BXOR ? old ^ new : op == MPI_NO_OP ? old : new;
}

/* A type of `count` cells within three times as many, and where each lies. */
static MPI_Datatype draw_type(int count, int *offsets)
{
    MPI_Datatype type;
    int form = (int)draw(4), block = count % 2 ? 1 : count % 256 ? 2 : 128;
    for (int i = 0; i < count; i++)
        offsets[i] = form < 2 ? i : form == 2 ? i / block * (block + 1) + i % block : 3 * (count - 1 - i) + (int)draw(3);
    if (form < 2) MPI_Type_contiguous(count, MPI_INT64_T, &type);
    else if (form == 2) MPI_Type_vector(count / block, block, block + 1, MPI_INT64_T, &type);
    else MPI_Type_create_indexed_block(count, 1, offsets, MPI_INT64_T, &type);
    MPI_Type_commit(&type);
    return type;
}

/* Of one origin on one target, in one epoch. Returns how many tickets it has drawn, into `tickets`. */
static int operate(const window_t *window, int origin, int target, MPI_Op shared_op, bool is_passive, int64_t *tickets)
{
    int64_t *theirs = model + target * cells;
    size_t own = OWN + (size_t)origin * ZONE;
    int drawn = 0, puts = 0;
    for (int left = (int)draw(MOST_OPERATIONS); left > 0; left--) {
        static int offsets[ZONE];
        static const int64_t one = 1;
        int kind = (int)draw(KINDS), longest = kind == PUT || kind == GET || !is_hinted ? 13 : 2;
        int count = kind >= SWAP ? 1 : draw(2) ? 1 << draw(longest) : 1 + (int)draw(1u << draw(longest));
        /* Two puts in one epoch must not meet, nor a put and an accumulate. */
        if (kind == PUT && puts == 2) kind = GET;
        size_t start = kind == GET ? READ : kind == ACCUMULATE ? SHARED : kind == PUT ? own + ++puts * (ZONE / 3) : own;
        start += draw(4);
        MPI_Op ordered[] = {MPI_SUM, MPI_REPLACE, MPI_NO_OP, MPI_PROD, MPI_BXOR};
        MPI_Op op = kind == ACCUMULATE ? shared_op : kind == ORDERED ? ordered[draw(5)] : kind == GET ? MPI_NO_OP : MPI_REPLACE;
        MPI_Datatype type = draw_type(count, offsets), ours;
        int step = kind >= SWAP ? 1 : 1 + (int)draw(2), fetches = kind == ORDERED && (op == MPI_NO_OP || draw(2));
        bool waits = is_passive && draw(3) == 0, flushes = is_passive && draw(8) == 0;
        buffer_t *data = new_buffer(count, step), *result = new_buffer(count, step), *compare = new_buffer(1, 1);
        if (kind == SWAP) compare->expected[0] = compare->cells[0] = theirs[start] + (int64_t)draw(2);
        for (int i = 0; i < count && kind != TICKET; i++) {
            int64_t *cell = &theirs[start + (kind == SWAP ? 0 : offsets[i])], value = (int64_t)draw(1u << 30) - 999;
            data->expected[i] = data->cells[i * step] = value;
            if (origin == rank && (kind == GET || kind == SWAP || fetches)) result->expected[i] = *cell;
            if (kind != SWAP || *cell == compare->cells[0]) *cell = combine(op, *cell, value);
        }
        theirs[COUNTER] += kind == TICKET;
        MPI_Type_vector(count, 1, step, MPI_INT64_T, &ours);
        MPI_Type_commit(&ours);
        MPI_Request request = MPI_REQUEST_NULL;
        MPI_Aint at = place(window, target, start);
        MPI_Win win = window->win;
        void *from = data->cells, *into = result->cells;
        if (origin != rank) {
        } else if (kind == TICKET) {
            MPI_Fetch_and_op(&one, &tickets[drawn++], MPI_INT64_T, target, place(window, target, COUNTER), MPI_SUM, win);
        } else if (kind == SWAP) {
            MPI_Compare_and_swap(from, compare->cells, into, MPI_INT64_T, target, at, win);
        } else if (kind == PUT) {
            waits ? MPI_Rput(from, 1, ours, target, at, 1, type, win, &request) : MPI_Put(from, 1, ours, target, at, 1, type, win);
        } else if (kind == GET) {
            waits ? MPI_Rget(into, 1, ours, target, at, 1, type, win, &request) : MPI_Get(into, 1, ours, target, at, 1, type, win);
        } else if (fetches) {
            waits ? MPI_Rget_accumulate(from, 1, ours, into, 1, ours, target, at, 1, type, op, win, &request)
                  : MPI_Get_accumulate(from, 1, ours, into, 1, ours, target, at, 1, type, op, win);
        } else {
            waits ? MPI_Raccumulate(from, 1, ours, target, at, 1, type, op, win, &request)
                  : MPI_Accumulate(from, 1, ours, target, at, 1, type, op, win);
        }
        MPI_Type_free(&type);
        MPI_Type_free(&ours);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        if (origin == rank && flushes) left % 2 ? MPI_Win_flush(target, win) : MPI_Win_flush_local_all(win);
        if (origin == rank && ((waits && kind < SWAP) || flushes)) {
            /* The result is there, and the data is ours again. */
            for (int i = 0; i < count; i++) CHECK(result->cells[i * step] == result->expected[i]);
            for (int i = 0; i < count; i++) data->expected[i] = data->cells[i * step] = -1;
        }
    }
    return drawn;
}

static void run_epoch(const window_t *window, MPI_Group everybody)
{
    MPI_Op shared_ops[] = {MPI_SUM, MPI_MAX, MPI_BXOR, MPI_PROD}, shared_op = shared_ops[draw(4)];
    int epoch = (int)draw(EPOCHS), sleeper = (int)draw(2 * size), unchecked = draw(2) ? MPI_MODE_NOCHECK : 0;
    int64_t before[size], tickets[size][MOST_OPERATIONS], sums[size];
    int drawn[size];
    for (int target = 0; target < size; target++) before[target] = model[target * cells + COUNTER];
    MPI_Win win = window->win;
    if (epoch == FENCE) MPI_Win_fence(MPI_MODE_NOPRECEDE, win);
    if (epoch == POST) MPI_Win_post(everybody, 0, win), MPI_Win_start(everybody, 0, win);
    if (epoch == LOCK_ALL) MPI_Win_lock_all(unchecked, win);
    for (int origin = 0; origin < size; origin++) {
        for (int target = 0; target < size; target++) {
            bool locks = origin == rank && (epoch == SHARED_LOCKS || epoch == EXCLUSIVE_LOCKS);
            /* So that its neighbours take their frames back, at any point. */
            if (draw(2) && rank == sleeper && origin == rank) usleep(300);
            if (locks) MPI_Win_lock(epoch == SHARED_LOCKS ? MPI_LOCK_SHARED : MPI_LOCK_EXCLUSIVE, target, 0, win);
            int count = operate(window, origin, target, shared_op, epoch >= SHARED_LOCKS, tickets[target]);
            if (origin == rank) drawn[target] = count;
            if (locks) MPI_Win_unlock(target, win);
        }
    }
    if (epoch == FENCE) MPI_Win_fence(MPI_MODE_NOSUCCEED, win);
    if (epoch == POST) MPI_Win_complete(win), MPI_Win_wait(win);
    if (epoch == LOCK_ALL) MPI_Win_unlock_all(win);
    check_buffers();
    if (epoch >= SHARED_LOCKS) MPI_Barrier(WORLD);
    CHECK(memcmp(window->cells, model + rank * cells, cells * sizeof *model) == 0);

    /* Each ticket has been drawn once, and each origin's rise. */
    for (int target = 0; target < size; target++) {
        sums[target] = 0;
        for (int i = 0; i < drawn[target]; i++) {
            CHECK(i == 0 || tickets[target][i] > tickets[target][i - 1]);
            sums[target] += (int64_t)1 << (tickets[target][i] - before[target]);
        }
    }
    for (size_t cell = READ; cell < READ + ZONE; cell += 1 + draw(64)) {
        for (int target = 0; target < size; target++) model[target * cells + cell] = (int64_t)draw(1u << 30);
        window->cells[cell] = model[rank * cells + cell];
    }
    MPI_Allreduce(MPI_IN_PLACE, sums, size, MPI_INT64_T, MPI_SUM, WORLD);
    for (int target = 0; target < size; target++)
        CHECK(sums[target] == ((int64_t)1 << (model[target * cells + COUNTER] - before[target])) - 1);
}

int main(int argc, char **argv)
{
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &size);
    MPI_Group everybody;
    MPI_Comm_group(WORLD, &everybody);
    state = strtoull(argv[1], NULL, 10);
    cells = OWN + (size_t)size * ZONE;
    for (int flavor = 3; flavor < argc; flavor++) {
        is_hinted = strcmp(argv[flavor], "hinted") == 0;
        model = calloc(size * cells, sizeof *model);
        window_t window = open_window(argv[flavor], cells, WORLD);
        for (int round = atoi(argv[2]); round > 0; round--) run_epoch(&window, everybody);
        close_window(&window);
        free(model);
    }
    MPI_Group_free(&everybody);
    MPI_Finalize();
    if (rank == 0) puts("epochs ok");
}
