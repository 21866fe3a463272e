/* Names and descriptions of processes. Each is looked up on first use: Open MPI announces only some. */
#include "modex.h"

uint64_t shim_name(opal_process_name_t name)
{
    return (uint64_t)name.jobid << 32 | name.vpid;
}

uint32_t shim_meet(ompi_communicator_t *comm, int rank)
{
    ompi_proc_t *proc = ompi_comm_peer_lookup(comm, rank);
    uint32_t peer = rustmx_peer(shim_name(proc->super.proc_name));
    __atomic_store_n(&shim_peers(comm)[rank], peer + 1, __ATOMIC_RELAXED);
    return peer;
}

/* The launcher's name for this node, since a rank in a container may have a host name of its own. The caller frees it. */
char *shim_node(void)
{
    char *found = NULL;
    int result;
    OPAL_MODEX_RECV_VALUE_OPTIONAL(result, OPAL_PMIX_HOSTNAME, OMPI_PROC_MY_NAME, &found, OPAL_STRING);
    return result == OPAL_SUCCESS ? found : NULL;
}

void shim_describe(uint64_t name, char *out, size_t room)
{
    opal_process_name_t process = process_name(name);
    const char *node = ompi_process_info.nodename;
    char *found = NULL;
    if (name != shim_name(*OMPI_PROC_MY_NAME)) {
        int result;
        OPAL_MODEX_RECV_VALUE_OPTIONAL(result, OPAL_PMIX_HOSTNAME, &process, &found, OPAL_STRING);
        node = result == OPAL_SUCCESS && found ? found : "an unknown host";
    }
    if (process.jobid == OMPI_PROC_MY_NAME->jobid) snprintf(out, room, "rank %u on %s", process.vpid, node);
    else snprintf(out, room, "rank %u of job %u on %s", process.vpid, process.jobid, node);
    free(found);
}
