/* The one-sided component: when it takes a window, and how it makes and frees one. */
#include "osc.h"

#include "ompi/mca/coll/coll.h"
#include "opal/runtime/opal_progress.h"

/* Above each of Open MPI's own, the highest of which bids 101. */
enum { PRIORITY = 110 };

bool shim_has_osc;
static bool makes_progress;

int osc_error(ompi_win_t *win, RustmxVerdict verdict)
{
    /* A program that takes errors itself may well expect them. */
    if (win->error_handler != MPI_ERRORS_RETURN) rustmx_explain_verdict();
    switch (verdict) {
    case RUSTMX_VERDICT_RANGE: return MPI_ERR_RMA_RANGE;
    case RUSTMX_VERDICT_SYNC: return MPI_ERR_RMA_SYNC;
    case RUSTMX_VERDICT_FLAVOR: return MPI_ERR_RMA_FLAVOR;
    case RUSTMX_VERDICT_NOT_ATTACHED: return MPI_ERR_BASE;
    case RUSTMX_VERDICT_TYPE: return MPI_ERR_TYPE;
    case RUSTMX_VERDICT_NO_MEMORY: return MPI_ERR_NO_MEM;
    default: return MPI_ERR_OTHER;
    }
}

static bool poll_once(void)
{
    if (!opal_using_threads() && --pml_own_polls > 0) return rustmx_progress() > 0;
    if (opal_using_threads()) opal_progress();
    else pml_poll_all();
    return true;
}

static int all_gather(void *communicator, const uint8_t *ours, size_t len, uint8_t *all)
{
    ompi_communicator_t *comm = communicator;
    return comm->c_coll->coll_allgather(ours, (int)len, MPI_BYTE, all, (int)len, MPI_BYTE, comm,
                                        comm->c_coll->coll_allgather_module);
}

static int barrier(void *communicator)
{
    ompi_communicator_t *comm = communicator;
    return comm->c_coll->coll_barrier(comm, comm->c_coll->coll_barrier_module);
}

static const RustmxWindowHost host = {poll_once, all_gather, barrier, osc_reduce};

static void free_module(ompi_win_t *win)
{
    osc_module_t *module = (osc_module_t *)win->w_osc_module;
    ompi_comm_free((ompi_communicator_t **)&module->window.communicator);
    free(module);
    win->w_osc_module = NULL;
}

static int free_window(ompi_win_t *win)
{
    RustmxVerdict verdict = rustmx_window_free(osc_window(win));
    /* Open MPI keeps the window after any error, so only one that leaves it usable may be returned. */
    if (verdict == RUSTMX_VERDICT_SYNC) return osc_error(win, verdict);
    free_module(win);
    return OMPI_SUCCESS;
}

static int attach(ompi_win_t *win, void *base, size_t size)
{
    return osc_code(win, rustmx_window_attach(osc_window(win), base, size));
}

static int detach(ompi_win_t *win, const void *base)
{
    return osc_code(win, rustmx_window_detach(osc_window(win), base));
}

#if OMPI_AT_LEAST(5, 0, 0)
typedef const char *text_t;
#else
typedef char *text_t;
#endif

/* MPI_Win_get_info gives only the hints that somebody has taken. */
static text_t take_hint(opal_infosubscriber_t *win, text_t key, text_t value)
{
    return value;
}

static void take_hints(ompi_win_t *win)
{
    static const text_t defaults[][2] = {
        {"no_locks", "false"},
        {"accumulate_ordering", "rar,raw,war,waw"},
        {"accumulate_ops", "same_op_no_op"},
        {"same_size", "false"},
        {"same_disp_unit", "false"},
        {"acc_single_intrinsic", "false"},
    };
    for (size_t i = 0; i < sizeof defaults / sizeof *defaults; i++)
        opal_infosubscribe_subscribe(&win->super, defaults[i][0], defaults[i][1], take_hint);
}

static int query(ompi_win_t *win, void **base, size_t size, int unit, ompi_communicator_t *comm, opal_info_t *info,
                 int flavor)
{
    return shim_in_use && flavor != MPI_WIN_FLAVOR_SHARED ? PRIORITY : -1;
}

static int select_window(ompi_win_t *win, void **base, size_t size, int unit, ompi_communicator_t *comm,
                         opal_info_t *info, int flavor, int *model)
{
    RustmxWindowPart part = {
        .flavor = flavor == MPI_WIN_FLAVOR_CREATE     ? RUSTMX_WINDOW_FLAVOR_CREATED
                  : flavor == MPI_WIN_FLAVOR_ALLOCATE ? RUSTMX_WINDOW_FLAVOR_ALLOCATED
                                                      : RUSTMX_WINDOW_FLAVOR_DYNAMIC,
        .rank = (uint32_t)ompi_comm_rank(comm),
        .ranks = (uint32_t)ompi_comm_size(comm),
        .name = shim_name(*OMPI_PROC_MY_NAME),
        .base = flavor == MPI_WIN_FLAVOR_CREATE ? *base : NULL,
        .size = size,
        .unit = (uint32_t)unit,
    };
    int is_given = 0;
    if (info) opal_info_get_bool(info, "acc_single_intrinsic", &part.single_intrinsic, &is_given);
    part.single_intrinsic &= is_given != 0;

    osc_module_t *module = calloc(1, sizeof *module);
    if (!module) return OMPI_ERR_OUT_OF_RESOURCE;
    /* Not a duplicate, which would copy the program's attributes and run its callbacks. */
    int result = ompi_comm_create(comm, comm->c_local_group, (ompi_communicator_t **)&module->window.communicator);
    if (result != OMPI_SUCCESS) {
        free(module);
        return result;
    }
    module->functions = (ompi_osc_base_module_t){.osc_free = free_window, .osc_win_attach = attach, .osc_win_detach = detach};
    osc_fill_operations(&module->functions);
    osc_fill_epochs(&module->functions);
    win->w_osc_module = &module->functions;
    RustmxVerdict verdict = rustmx_window_create(&module->window, &part, &host);
    if (verdict != RUSTMX_VERDICT_DONE) {
        free_module(win);
        return osc_error(win, verdict);
    }
    if (!__atomic_exchange_n(&makes_progress, true, __ATOMIC_RELAXED)) opal_progress_register(rustmx_window_progress);
    take_hints(win);
    if (flavor == MPI_WIN_FLAVOR_ALLOCATE) *base = part.base;
    *model = MPI_WIN_UNIFIED;
    return OMPI_SUCCESS;
}

static int open_component(void)
{
    shim_has_osc = true;
    return OMPI_SUCCESS;
}

static int init(bool progress_threads, bool mpi_threads)
{
    return OMPI_SUCCESS;
}

static int finalize(void)
{
    osc_stop();
    return OMPI_SUCCESS;
}

void osc_stop(void)
{
    if (__atomic_exchange_n(&makes_progress, false, __ATOMIC_RELAXED)) opal_progress_unregister(rustmx_window_progress);
}

__attribute__((visibility("default"))) ompi_osc_base_component_t mca_osc_rustmx_component = {
    .osc_version = {
        OMPI_OSC_BASE_VERSION_3_0_0,
        .mca_component_name = "rustmx",
        MCA_BASE_MAKE_VERSION(component, OMPI_MAJOR_VERSION, OMPI_MINOR_VERSION, OMPI_RELEASE_VERSION),
        .mca_open_component = open_component,
    },
    .osc_init = init,
    .osc_query = query,
    .osc_select = select_window,
    .osc_finalize = finalize,
};
