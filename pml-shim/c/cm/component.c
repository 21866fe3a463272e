/* The MTL component. Where it is safe, it swaps our whole table of PML functions in for cm's. */
#include "cm.h"

#include "ompi/mca/mtl/base/base.h"
#include "ompi/mca/pml/base/base.h"

/* Why every call must pass through cm, or null. */
static const char *obstacle(void)
{
    /* Monitoring and message logging put their own names there. */
    if (strcmp(mca_pml_base_selected_component.pmlm_version.mca_component_name, "cm") != 0)
        return "another component watches cm's calls";
    return NULL;
}

/* A later session selects afresh, which overwrites the table. */
static int take_calls(void)
{
    if (!rustmx_takes_shortcut((const char *const *)shim_settings, obstacle())) {
        cm_repair_table();
        return OMPI_SUCCESS;
    }
    pml_fill_table(&mca_pml);
    return pml_open();
}

static int add_procs(mca_mtl_base_module_t *mtl, size_t count, ompi_proc_t **procs)
{
    return shim_add_procs(procs, count, take_calls);
}

static int del_procs(mca_mtl_base_module_t *mtl, size_t count, ompi_proc_t **procs)
{
    return OMPI_SUCCESS;
}

static int add_comm(mca_mtl_base_module_t *mtl, ompi_communicator_t *comm)
{
    return shim_add_comm(comm);
}

static int del_comm(mca_mtl_base_module_t *mtl, ompi_communicator_t *comm)
{
    return shim_del_comm(comm);
}

static int finalize(mca_mtl_base_module_t *mtl)
{
    shim_stop();
    return OMPI_SUCCESS;
}

static mca_mtl_base_module_t module = {
    .mtl_max_contextid = SHIM_INDEXED_CONTEXTS - 1,
    .mtl_max_tag = INT32_MAX,
    .mtl_request_size = sizeof(cm_request_t) - sizeof(mca_mtl_request_t),
#if SHIM_SESSIONS
    .mtl_flags = MCA_MTL_BASE_FLAG_SUPPORTS_EXT_CID,
#endif
    .mtl_add_procs = add_procs,
    .mtl_del_procs = del_procs,
    .mtl_finalize = finalize,
    .mtl_add_comm = add_comm,
    .mtl_del_comm = del_comm,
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

static int query(mca_base_module_t **chosen, int *priority)
{
    *priority = shim_started ? 0 : shim_bid(job_names_us());
    *chosen = *priority > 0 ? (mca_base_module_t *)&module : NULL;
    return *chosen ? OMPI_SUCCESS : OMPI_ERR_NOT_AVAILABLE;
}

#if OMPI_AT_LEAST(5, 0, 0)
static mca_mtl_base_module_t *init(bool progress_threads, bool mpi_threads, bool *takes_device_buffers)
{
    *takes_device_buffers = false;
#else
static mca_mtl_base_module_t *init(bool progress_threads, bool mpi_threads)
{
#endif
    shim_start(progress_threads || mpi_threads);
    cm_fill_module(&module);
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
