/* Gives each communicator its context: a number that all its ranks agree on.
 *
 * Mostly that is Open MPI's own index. A barrier follows add_comm, so nothing arrives for a reused index while it is
 * still closed. But a communicator made from a group, as sessions do, has another index on each rank, and runs that
 * barrier on itself. It takes its context from the id that PMIx gave it, which is never reused: so its first messages
 * wait for it rather than being dropped, and nobody has to ask a peer for its index. */
#include "shim.h"

#if SHIM_SESSIONS

/* SHIM_CONTEXTS if the id has a form that we do not know. */
static uint32_t context_from_group(ompi_comm_extended_cid_t id)
{
    /* PRRTE counts down from the top. Counting up instead keeps the engine's table of contexts small. */
    uint32_t serial = (int32_t)id.cid_base < 0 ? ~(uint32_t)id.cid_base : (uint32_t)id.cid_base;
    return id.cid_sub.u64 ? SHIM_CONTEXTS : SHIM_INDEXED_CONTEXTS + serial % (SHIM_CONTEXTS - SHIM_INDEXED_CONTEXTS);
}

#endif

static uint32_t context_for(const ompi_communicator_t *comm)
{
#if SHIM_SESSIONS
    if (comm->c_contextid.cid_base) return context_from_group(comm->c_contextid);
#endif
#if OMPI_AT_LEAST(5, 0, 0)
    return comm->c_index;
#else
    return comm->c_contextid;
#endif
}

/* Processes of other jobs may wait for us without ever having heard from us, so they are owed a goodbye. Each first
 * appears in an intercommunicator: Open MPI 5 does not pass them to `add_procs`. */
static void meet_other_jobs(ompi_group_t *group)
{
    for (int rank = 0; rank < group->grp_proc_count; rank++) {
        opal_process_name_t name = ompi_group_get_proc_name(group, rank);
        if (name.jobid == OMPI_PROC_MY_NAME->jobid) continue;
        shim_note_job(name);
        rustmx_peer(shim_name(name));
        rustmx_expect(shim_name(name), 1);
    }
}

int shim_add_comm(ompi_communicator_t *comm)
{
    uint32_t context = context_for(comm), size = (uint32_t)comm->c_remote_group->grp_proc_count;
#if OMPI_AT_LEAST(5, 0, 0)
    comm->c_mtl_comm = (void *)(uintptr_t)context;
    /* A later session has raised the thread level, and this is the first that we hear of it. */
    if (opal_using_threads() && !shim_threaded) {
        shim_threaded = true;
        rustmx_allow_threads();
    }
#endif
    comm->c_pml_comm = calloc(size, sizeof *shim_peers(comm));
    if (!comm->c_pml_comm && size > 0) return OMPI_ERR_OUT_OF_RESOURCE;
    RustmxCommunicator members = {comm, (uint32_t)comm->c_my_rank, size, 0};
    if (OMPI_COMM_IS_INTER(comm)) {
        members.local_size = (uint32_t)comm->c_local_group->grp_proc_count;
        meet_other_jobs(comm->c_remote_group);
    }
    if (context < SHIM_CONTEXTS && rustmx_open_context(context, members)) return OMPI_SUCCESS;

    fprintf(stderr, "rustmx: no context is free for a new communicator. The launcher has made over %d since one that "
            "is still in use; free that one.\n", SHIM_CONTEXTS - SHIM_INDEXED_CONTEXTS - 1);
    free(comm->c_pml_comm);
    comm->c_pml_comm = NULL;
    return OMPI_ERR_OUT_OF_RESOURCE;
}

int shim_del_comm(ompi_communicator_t *comm)
{
    rustmx_close_context(shim_context(comm));
    free(comm->c_pml_comm);
    comm->c_pml_comm = NULL;
    return OMPI_SUCCESS;
}

uint64_t shim_member(void *handle, bool local, uint32_t rank)
{
    ompi_communicator_t *comm = handle;
    return shim_name(ompi_group_get_proc_name(local ? comm->c_local_group : comm->c_remote_group, (int)rank));
}
