/* The calls that open and close a window's epochs, and its flushes. */
#include "osc.h"

enum { ALL = -1 };

static int fence(int assertions, ompi_win_t *win)
{
    return osc_code(win, rustmx_window_fence(osc_window(win), !(assertions & MPI_MODE_NOSUCCEED)));
}

static int open_for(ompi_group_t *group, int assertions, ompi_win_t *win, bool exposes)
{
    int count = ompi_group_size(group), *theirs = calloc(2 * (size_t)count + 1, sizeof *theirs), *ours = theirs + count;
    if (!theirs) return MPI_ERR_NO_MEM;
    for (int i = 0; i < count; i++) theirs[i] = i;
    int result = ompi_group_translate_ranks(group, count, theirs, win->w_group, ours);
    for (int i = 0; i < count; i++)
        if (ours[i] < 0) result = MPI_ERR_GROUP;
    if (result == OMPI_SUCCESS)
        result = osc_code(win, rustmx_window_open(osc_window(win), exposes, (uint32_t *)ours, (size_t)count,
                                                  assertions & MPI_MODE_NOCHECK));
    free(theirs);
    return result;
}

static int post(ompi_group_t *group, int assertions, ompi_win_t *win)
{
    return open_for(group, assertions, win, true);
}

static int start(ompi_group_t *group, int assertions, ompi_win_t *win)
{
    return open_for(group, assertions, win, false);
}

static int complete(ompi_win_t *win)
{
    return osc_code(win, rustmx_window_complete(osc_window(win)));
}

static int test(ompi_win_t *win, int *is_over)
{
    return osc_code(win, rustmx_window_wait(osc_window(win), is_over));
}

static int wait_for_origins(ompi_win_t *win)
{
    return test(win, NULL);
}

/* Open MPI's bindings check the ranks only of some calls, and only if asked to. */
#define CHECK_RANK(rank, win)                         \
    if ((rank) == MPI_PROC_NULL) return OMPI_SUCCESS; \
    if (ompi_win_peer_invalid(win, rank)) return MPI_ERR_RANK

static int lock(int type, int rank, int assertions, ompi_win_t *win)
{
    CHECK_RANK(rank, win);
    return osc_code(win, rustmx_window_lock(osc_window(win), rank, type == MPI_LOCK_EXCLUSIVE, assertions & MPI_MODE_NOCHECK));
}

static int lock_all(int assertions, ompi_win_t *win)
{
    return osc_code(win, rustmx_window_lock(osc_window(win), ALL, false, assertions & MPI_MODE_NOCHECK));
}

static int unlock(int rank, ompi_win_t *win)
{
    CHECK_RANK(rank, win);
    return osc_code(win, rustmx_window_unlock(osc_window(win), rank));
}

static int unlock_all(ompi_win_t *win)
{
    return osc_code(win, rustmx_window_unlock(osc_window(win), ALL));
}

static int flush(int rank, ompi_win_t *win)
{
    CHECK_RANK(rank, win);
    return osc_code(win, rustmx_window_flush(osc_window(win), rank, false));
}

static int flush_all(ompi_win_t *win)
{
    return osc_code(win, rustmx_window_flush(osc_window(win), ALL, false));
}

static int flush_local(int rank, ompi_win_t *win)
{
    CHECK_RANK(rank, win);
    return osc_code(win, rustmx_window_flush(osc_window(win), rank, true));
}

static int flush_local_all(ompi_win_t *win)
{
    return osc_code(win, rustmx_window_flush(osc_window(win), ALL, true));
}

static int synchronize(ompi_win_t *win)
{
    rustmx_window_sync(osc_window(win));
    return OMPI_SUCCESS;
}

void osc_fill_epochs(ompi_osc_base_module_t *functions)
{
    functions->osc_fence = fence;
    functions->osc_post = post;
    functions->osc_start = start;
    functions->osc_complete = complete;
    functions->osc_test = test;
    functions->osc_wait = wait_for_origins;
    functions->osc_lock = lock;
    functions->osc_lock_all = lock_all;
    functions->osc_unlock = unlock;
    functions->osc_unlock_all = unlock_all;
    functions->osc_flush = flush;
    functions->osc_flush_all = flush_all;
    functions->osc_flush_local = flush_local;
    functions->osc_flush_local_all = flush_local_all;
    functions->osc_sync = synchronize;
}
