/* The component: its parameters, its selection, its start and its end. */
#include "shim.h"

#include <unistd.h>

#include "ompi/mca/mtl/base/base.h"
#include "ompi/mca/rte/rte.h"
#include "opal/runtime/opal_progress.h"
#include "opal/util/argv.h"

/* Above every PML of Open MPI's own, so that naming rustmx is enough. */
enum { NAMED_PRIORITY = 100 };
/* Long enough for a launcher to end the job once one rank has aborted. */
enum { SECONDS_TO_ABORT = 3 };

bool shim_threaded;
static char **settings;
static bool in_use;

static const RustmxHost host = {
    .complete = shim_complete,
    .pack = shim_pack,
    .unpack = shim_unpack,
    .datatype = shim_datatype,
    .entry = shim_entry,
    .address = shim_address,
    .describe = shim_describe,
    .member = shim_member,
};

/* Most faults strike every rank alike. The first rank speaks at once, and the others only if the job outlives it. */
static void give_up(const char *why)
{
    char who[320];
    if (OMPI_PROC_MY_NAME->vpid != 0) sleep(SECONDS_TO_ABORT * (ompi_process_info.my_local_rank == 0 ? 1 : 2));
    shim_describe(shim_name(*OMPI_PROC_MY_NAME), who, sizeof who);
    fprintf(stderr, "rustmx: %s: cannot start: %s\n", who, why);
    ompi_rte_abort(1, NULL);
}

/* A component that loses the selection is started and stopped too, but only the winner is given processes. */
static int add_procs(mca_mtl_base_module_t *mtl, size_t count, ompi_proc_t **procs)
{
    if (in_use) return OMPI_SUCCESS;
    in_use = true;
    shim_wrap_bsend_init();
    return opal_progress_register(rustmx_progress);
}

static int del_procs(mca_mtl_base_module_t *mtl, size_t count, ompi_proc_t **procs)
{
#ifdef OMPI_PROC_ENDPOINT_TAG_MTL
    for (size_t i = 0; i < count; i++) procs[i]->proc_endpoints[OMPI_PROC_ENDPOINT_TAG_MTL] = NULL;
#endif
    return OMPI_SUCCESS;
}

static int add_comm(mca_mtl_base_module_t *mtl, ompi_communicator_t *comm)
{
    rustmx_open_context(shim_context(comm));
    return OMPI_SUCCESS;
}

static int del_comm(mca_mtl_base_module_t *mtl, ompi_communicator_t *comm)
{
    rustmx_close_context(shim_context(comm));
    return OMPI_SUCCESS;
}

static int finalize(mca_mtl_base_module_t *mtl)
{
    if (in_use) {
        opal_progress_unregister(rustmx_progress);
        shim_unwrap_bsend_init();
    }
    in_use = false;
    rustmx_stop();
    shim_unwatch_memory();
    return OMPI_SUCCESS;
}

static mca_mtl_base_module_t module = {
    .mtl_max_contextid = (1 << 24) - 1,
    .mtl_max_tag = INT32_MAX,
    .mtl_request_size = sizeof(request_t) - sizeof(mca_mtl_request_t),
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
    .mtl_add_comm = add_comm,
    .mtl_del_comm = del_comm,
};

/* All are strings, so that one parser, in Rust, words every error. */
static int register_settings(void)
{
    size_t count = rustmx_setting_count();
    if (!settings && !(settings = calloc(count, sizeof *settings))) return OMPI_ERR_OUT_OF_RESOURCE;
    for (size_t i = 0; i < count; i++) {
        RustmxSetting setting = rustmx_setting(i);
        settings[i] = (char *)setting.fallback;
        mca_base_component_var_register(&mca_mtl_rustmx_component.mtl_version, setting.name, setting.help,
                                        MCA_BASE_VAR_TYPE_STRING, NULL, 0, 0, OPAL_INFO_LVL_1,
                                        MCA_BASE_VAR_SCOPE_READONLY, &settings[i]);
    }
    return OMPI_SUCCESS;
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

static int query(mca_base_module_t **chosen, int *priority)
{
    RustmxTrouble trouble;
    *priority = rustmx_priority((const char *const *)settings, &trouble);
    if (trouble.text[0]) give_up(trouble.text);
    if (*priority == 0 && job_names_us()) *priority = NAMED_PRIORITY;
    /* Then ob1 runs it, over TCP. */
    if (*priority > 0 && !job_names_us() && spans_nodes() && !rustmx_has_network((const char *const *)settings))
        *priority = 0;
    *chosen = *priority > 0 ? (mca_base_module_t *)&module : NULL;
    return *chosen ? OMPI_SUCCESS : OMPI_ERR_NOT_AVAILABLE;
}

static mca_mtl_base_module_t *init(bool progress_threads, bool mpi_threads)
{
    shim_threaded = progress_threads || mpi_threads;
    RustmxTrouble trouble;
    RustmxJob job = {
        .name = shim_name(*OMPI_PROC_MY_NAME),
        .node = ompi_process_info.nodename,
        .size = ompi_process_info.num_procs,
        .local_rank = ompi_process_info.my_local_rank,
        .spans_nodes = spans_nodes(),
        .threaded = shim_threaded,
        .watch_memory = shim_watch_memory,
        .settings = (const char *const *)settings,
    };
    if (!rustmx_start(&job, &host, shim_publish, &trouble)) give_up(trouble.text);
    return &module;
}

__attribute__((visibility("default"))) mca_mtl_base_component_2_0_0_t mca_mtl_rustmx_component = {
    .mtl_version = {
        MCA_MTL_BASE_VERSION_2_0_0,
        .mca_component_name = "rustmx",
        MCA_BASE_MAKE_VERSION(component, OMPI_MAJOR_VERSION, OMPI_MINOR_VERSION, OMPI_RELEASE_VERSION),
        .mca_query_component = query,
        .mca_register_component_params = register_settings,
    },
    .mtl_init = init,
};
