/* Gives each communicator its context: a number that all its ranks agree on.
 *
 * Mostly that is Open MPI's own index. A barrier follows add_comm, so nothing arrives for a reused index while it is
 * still closed. But a communicator made from a group, as sessions do, has another index on each rank, and runs that
 * barrier on itself. It takes its context from the id that PMIx gave it, which is never reused: so its first messages
 * wait for it rather than being dropped, and nobody has to ask a peer for its index. */
#include "shim.h"

#if SHIM_SESSIONS

/* Zero if the id has a form that we do not know. */
static uint32_t context_from_group(ompi_comm_extended_cid_t id)
{
    /* PRRTE counts down from the top. Counting up instead keeps the engine's table of contexts small. */
    uint32_t serial = (int32_t)id.cid_base < 0 ? ~(uint32_t)id.cid_base : (uint32_t)id.cid_base;
    return id.cid_sub.u64 ? 0 : SHIM_INDEXED_CONTEXTS + serial % (SHIM_CONTEXTS - SHIM_INDEXED_CONTEXTS);
}

ompi_communicator_t *shim_communicator(uint32_t context)
{
    if (context < SHIM_INDEXED_CONTEXTS) return ompi_comm_lookup(context);
    for (int i = 0; i < opal_pointer_array_get_size(&ompi_mpi_communicators); i++) {
        ompi_communicator_t *comm = ompi_comm_lookup((uint32_t)i);
        if (comm && shim_context(comm) == context) return comm;
    }
    return NULL;
}

static int number_from_group(ompi_communicator_t *comm)
{
    uint32_t context = context_from_group(comm->c_contextid);
    if (!context || shim_communicator(context)) {
        fprintf(stderr, "rustmx: no context is free for a communicator with the id %" PRIx64 ".%" PRIx64
                ". The launcher has made over %d since one that is still in use; free that one.\n",
                comm->c_contextid.cid_base, comm->c_contextid.cid_sub.u64, SHIM_CONTEXTS - SHIM_INDEXED_CONTEXTS - 1);
        return OMPI_ERR_OUT_OF_RESOURCE;
    }
    comm->c_mtl_comm = (void *)(uintptr_t)context;
    return OMPI_SUCCESS;
}

#else

ompi_communicator_t *shim_communicator(uint32_t context)
{
    return ompi_comm_lookup(context);
}

#endif

int shim_add_comm(mca_mtl_base_module_t *mtl, ompi_communicator_t *comm)
{
#if OMPI_MAJOR_VERSION == 5
    comm->c_mtl_comm = (void *)(uintptr_t)comm->c_index;
    /* A later session has raised the thread level, and this is the first that we hear of it. */
    if (opal_using_threads() && !shim_threaded) {
        shim_threaded = true;
        rustmx_allow_threads();
    }
#endif
#if SHIM_SESSIONS
    int result = comm->c_contextid.cid_base ? number_from_group(comm) : OMPI_SUCCESS;
    if (result != OMPI_SUCCESS) return result;
#endif
    comm->c_pml_comm = calloc((size_t)comm->c_remote_group->grp_proc_count, sizeof *shim_peers(comm));
    if (!comm->c_pml_comm && comm->c_remote_group->grp_proc_count > 0) return OMPI_ERR_OUT_OF_RESOURCE;
    rustmx_open_context(shim_context(comm));
    return OMPI_SUCCESS;
}

int shim_del_comm(mca_mtl_base_module_t *mtl, ompi_communicator_t *comm)
{
    rustmx_close_context(shim_context(comm));
    free(comm->c_pml_comm);
    comm->c_pml_comm = NULL;
    return OMPI_SUCCESS;
}
