/* The PML component. Open MPI starts it only in a job that names it, so it does nothing until then. */
#include "pml.h"

#include "ompi/mca/pml/base/base.h"

static int take_calls(void)
{
    /* It puts its own name behind ours. */
    if (strstr(mca_pml_base_selected_component.pmlm_version.mca_component_name, "]v"))
        shim_give_up("message logging reads the insides of requests; run with --mca pml cm --mca mtl rustmx");
    return pml_open();
}

static int add_procs(ompi_proc_t **procs, size_t count)
{
    int result = mca_pml_base_pml_check_selected("rustmx", procs, count);
    return result == OMPI_SUCCESS ? shim_add_procs(procs, count, take_calls) : result;
}

static int del_procs(ompi_proc_t **procs, size_t count)
{
    return OMPI_SUCCESS;
}

static int enable(bool enabled)
{
    return OMPI_SUCCESS;
}

static int dump(ompi_communicator_t *comm, int verbose)
{
    return OMPI_ERR_NOT_IMPLEMENTED;
}

static mca_pml_base_module_t table = {
    .pml_add_procs = add_procs,
    .pml_del_procs = del_procs,
    .pml_enable = enable,
    .pml_add_comm = shim_add_comm,
    .pml_del_comm = shim_del_comm,
    .pml_dump = dump,
    .pml_max_contextid = SHIM_INDEXED_CONTEXTS - 1,
    .pml_max_tag = INT32_MAX,
#if SHIM_SESSIONS
    .pml_flags = MCA_PML_BASE_FLAG_SUPPORTS_EXT_CID,
#endif
};

static mca_pml_base_module_t *init(int *priority, bool progress_threads, bool mpi_threads)
{
    /* With `--mca pml rustmx,cm`, the MTL may have started the engine already, and it has the same table. */
    if (shim_started) return NULL;
    /* They keep the MTL's names, but its framework need not be open. */
    if (shim_register_settings() != OMPI_SUCCESS) return NULL;
    *priority = shim_bid(true);
    shim_register_counters();
    shim_start(progress_threads || mpi_threads);
    pml_fill_table(&table);
    return &table;
}

static int finalize(void)
{
    shim_stop();
    return OMPI_SUCCESS;
}

#if OMPI_AT_LEAST(5, 0, 0)
#define PML_VERSION MCA_PML_BASE_VERSION_2_1_0
#else
#define PML_VERSION MCA_PML_BASE_VERSION_2_0_0
#endif

__attribute__((visibility("default"))) mca_pml_base_component_t mca_pml_rustmx_component = {
    .pmlm_version = {
        PML_VERSION,
        .mca_component_name = "rustmx",
        MCA_BASE_MAKE_VERSION(component, OMPI_MAJOR_VERSION, OMPI_MINOR_VERSION, OMPI_RELEASE_VERSION),
    },
    .pmlm_init = init,
    .pmlm_finalize = finalize,
};
