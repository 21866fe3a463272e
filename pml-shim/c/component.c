/* The component: its selection, its start and its end. */
#include "shim.h"

#include <dlfcn.h>
#include <unistd.h>

#include "ompi/mca/mtl/base/base.h"
#include "opal/runtime/opal_progress.h"

/* Above every PML of Open MPI's own, so that naming rustmx is enough. */
enum { NAMED_PRIORITY = 100 };
/* Long enough for a launcher to end the job once one rank has aborted. */
enum { SECONDS_TO_ABORT = 3 };

bool shim_threaded;
bool shim_in_use;

static const RustmxHost host = {
    .complete = shim_complete,
    .send_and_wait = shim_send_and_wait,
    .pack = shim_pack,
    .unpack = shim_unpack,
    .datatype = shim_datatype,
    .entry = shim_entry,
    .address = shim_address,
    .describe = shim_describe,
    .member = shim_member,
};

/* Most faults strike every rank alike. The first rank speaks at once, and the others only if the job outlives it. */
static void wait_to_speak(bool first_in_job, bool first_on_node)
{
    if (!first_in_job) sleep(SECONDS_TO_ABORT * (first_on_node ? 1 : 2));
}

static void say(const char *what, const char *why)
{
    char who[320];
    shim_describe(shim_name(*OMPI_PROC_MY_NAME), who, sizeof who);
    fprintf(stderr, "rustmx: %s: %s%s\n", who, what, why);
}

static void give_up(const char *why)
{
    wait_to_speak(OMPI_PROC_MY_NAME->vpid == 0, ompi_process_info.my_local_rank == 0);
    rustmx_release_warnings("");
    say("cannot start: ", why);
    ompi_rte_abort(1, NULL);
}

/* A component that loses the selection is started and stopped too, but only the winner is given processes. */
static int add_procs(mca_mtl_base_module_t *mtl, size_t count, ompi_proc_t **procs)
{
    if (shim_in_use) return OMPI_SUCCESS;
    shim_in_use = true;
    shim_release_warnings();
    shim_wrap_bsend_init();
    int result = shim_open_shortcut();
    return result == OMPI_SUCCESS ? opal_progress_register(rustmx_progress) : result;
}

static int del_procs(mca_mtl_base_module_t *mtl, size_t count, ompi_proc_t **procs)
{
    return OMPI_SUCCESS;
}

static int finalize(mca_mtl_base_module_t *mtl)
{
    if (shim_in_use) {
        opal_progress_unregister(rustmx_progress);
        shim_unwrap_bsend_init();
    }
    shim_in_use = false;
    rustmx_stop();
    /* Only now, since a last frame may still end one of its receives. */
    shim_close_shortcut();
    return OMPI_SUCCESS;
}

static mca_mtl_base_module_t module = {
    .mtl_max_contextid = SHIM_INDEXED_CONTEXTS - 1,
    .mtl_max_tag = INT32_MAX,
    .mtl_request_size = sizeof(request_t) - sizeof(mca_mtl_request_t),
#if SHIM_SESSIONS
    .mtl_flags = MCA_MTL_BASE_FLAG_SUPPORTS_EXT_CID,
#endif
    .mtl_add_procs = add_procs,
    .mtl_del_procs = del_procs,
    .mtl_finalize = finalize,
    .mtl_send = shim_send,
    .mtl_isend = shim_isend,
    .mtl_irecv = shim_irecv,
    .mtl_iprobe = shim_iprobe,
    .mtl_imrecv = shim_imrecv,
    .mtl_improbe = shim_improbe,
    .mtl_cancel = shim_cancel,
    .mtl_add_comm = shim_add_comm,
    .mtl_del_comm = shim_del_comm,
};

static int register_variables(void)
{
    if (!shim_misfit()) shim_register_counters();
    return shim_register_settings();
}

/* A list that excludes components names none, and one that includes them has filtered us out unless it names us. */
static bool job_names_us(void)
{
    const char *selection = ompi_mtl_base_framework.framework_selection;
    return selection && selection[0] != '\0' && selection[0] != '^';
}

static bool spans_nodes(void)
{
    return (size_t)ompi_process_info.num_local_peers + 1 < ompi_process_info.num_procs;
}

/* Launchers tell a process its rank in the environment. A process with none is alone. */
static bool is_zero_or_unset(const char *variable)
{
    const char *value = getenv(variable);
    return !value || strcmp(value, "0") == 0;
}

/* Another Open MPI has loaded us, so its idea of this process is not to be read. A raised priority may be meant for
 * the right Open MPI, since all read the same files, and so it does not stop the job. */
static int decline_foreign(const char *misfit)
{
    Dl_info self = {.dli_fname = "it"};
    dladdr(&mca_mtl_rustmx_component, &self);
    char why[PATH_MAX];
    snprintf(why, sizeof why,
             "%s was built for %s. Build one for this Open MPI with `make install MPICC=... PREFIX=...`", self.dli_fname,
             misfit);
    bool first = is_zero_or_unset("PMIX_RANK");
    if (job_names_us()) {
        wait_to_speak(first, is_zero_or_unset("OMPI_COMM_WORLD_LOCAL_RANK"));
        fprintf(stderr, "rustmx: cannot start: %s\n", why);
        exit(1);
    }
    RustmxTrouble ignored;
    if (first && rustmx_priority((const char *const *)shim_settings, &ignored) > 0)
        fprintf(stderr, "rustmx: not used, despite mtl_rustmx_priority: %s\n", why);
    return OMPI_ERR_NOT_AVAILABLE;
}

/* The one misspelling that keeps rustmx from running, and so from checking the others. */
static void report_misspelt_priority(const char *name)
{
    RustmxTrouble trouble;
    if (rustmx_resembles_priority(name, &trouble)) say("not used: ", trouble.text);
}

static int query(mca_base_module_t **chosen, int *priority)
{
    RustmxTrouble trouble;
    *chosen = NULL;
    const char *misfit = shim_misfit();
    if (misfit) return decline_foreign(misfit);
    *priority = rustmx_priority((const char *const *)shim_settings, &trouble);
    if (trouble.text[0]) give_up(trouble.text);
    if (*priority == 0 && job_names_us()) *priority = NAMED_PRIORITY;
    if (*priority == 0 && OMPI_PROC_MY_NAME->vpid == 0) shim_each_parameter(report_misspelt_priority);
    /* Then ob1 runs it, over TCP. */
    if (*priority > 0 && !job_names_us() && spans_nodes() && !rustmx_has_network((const char *const *)shim_settings))
        *priority = 0;
    *chosen = *priority > 0 ? (mca_base_module_t *)&module : NULL;
    return *chosen ? OMPI_SUCCESS : OMPI_ERR_NOT_AVAILABLE;
}

#if OMPI_MAJOR_VERSION == 4
static mca_mtl_base_module_t *init(bool progress_threads, bool mpi_threads)
{
#else
static mca_mtl_base_module_t *init(bool progress_threads, bool mpi_threads, bool *takes_device_buffers)
{
    *takes_device_buffers = false;
    /* The argument tells only of MPI_Init_thread, and not of a session. */
    mpi_threads |= opal_using_threads();
#endif
    shim_threaded = progress_threads || mpi_threads;
    RustmxTrouble trouble;
    char *node = shim_node();
    RustmxJob job = {
        .name = shim_name(*OMPI_PROC_MY_NAME),
        .node = node ? node : ompi_process_info.nodename,
        .folder = ompi_process_info.job_session_dir,
        .size = ompi_process_info.num_procs,
        .local_rank = ompi_process_info.my_local_rank,
        .local_size = (size_t)ompi_process_info.num_local_peers + 1,
        .spans_nodes = spans_nodes(),
        .crowded = (long)ompi_process_info.num_local_peers >= sysconf(_SC_NPROCESSORS_ONLN),
        .threaded = shim_threaded,
        .watch_memory = shim_watch_memory,
        .readers_admitted = shim_readers_admitted,
        .settings = (const char *const *)shim_settings,
    };
    bool started = rustmx_start(&job, &host, shim_publish, &trouble);
    free(node);
    shim_each_parameter(rustmx_check_name);
    if (!started) give_up(trouble.text);
    shim_publish_warnings();
    return &module;
}

__attribute__((visibility("default"))) mca_mtl_base_component_2_0_0_t mca_mtl_rustmx_component = {
    .mtl_version = {
        MCA_MTL_BASE_VERSION_2_0_0,
        .mca_component_name = "rustmx",
        MCA_BASE_MAKE_VERSION(component, OMPI_MAJOR_VERSION, OMPI_MINOR_VERSION, OMPI_RELEASE_VERSION),
        .mca_query_component = query,
        .mca_register_component_params = register_variables,
    },
    .mtl_init = init,
};
