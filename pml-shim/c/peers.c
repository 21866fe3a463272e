/* Names, addresses and descriptions of processes. Each is looked up on first use, since Open MPI announces only some. */
#include "shim.h"

#include "ompi/mca/rte/rte.h"
#include "opal/mca/pmix/pmix.h"

/* With no version in it, so that another release finds our address and can say how it differs. */
static char address_key[] = "mtl.rustmx";

uint64_t shim_name(opal_process_name_t name)
{
    return (uint64_t)name.jobid << 32 | name.vpid;
}

static opal_process_name_t process_name(uint64_t name)
{
    return (opal_process_name_t){.jobid = name >> 32, .vpid = (uint32_t)name};
}

uint32_t shim_meet(ompi_communicator_t *comm, int rank)
{
    ompi_proc_t *proc = ompi_comm_peer_lookup(comm, rank);
    uint32_t peer = rustmx_peer(shim_name(proc->super.proc_name));
#ifdef OMPI_PROC_ENDPOINT_TAG_MTL
    proc->proc_endpoints[OMPI_PROC_ENDPOINT_TAG_MTL] = (void *)((uintptr_t)peer + 1);
#endif
    return peer;
}

bool shim_publish(const uint8_t *address, size_t len)
{
    int result;
    OPAL_MODEX_SEND_STRING(result, OPAL_PMIX_GLOBAL, address_key, address, len);
    return result == OPAL_SUCCESS;
}

size_t shim_address(uint64_t name, uint8_t *out, size_t room)
{
    opal_process_name_t process = process_name(name);
    uint8_t *address = NULL;
    size_t len = 0;
    int result;
    OPAL_MODEX_RECV_STRING(result, address_key, &process, &address, &len);
    if (result != OPAL_SUCCESS) return 0;
    if (len <= room) memcpy(out, address, len);
    free(address);
    return len;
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

bool shim_member(uint32_t context, uint32_t rank, uint64_t *name)
{
    ompi_communicator_t *comm = ompi_comm_lookup(context);
    if (!comm || !comm->c_remote_group || ompi_comm_peer_invalid(comm, (int)rank)) return false;
    *name = shim_name(ompi_comm_peer_lookup(comm, (int)rank)->super.proc_name);
    return true;
}
