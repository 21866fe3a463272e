/* Names, addresses and descriptions of processes. Each is looked up on first use: Open MPI announces only some. */
#include "shim.h"

#if OMPI_AT_LEAST(5, 0, 0)
#include "opal/mca/pmix/pmix-internal.h"
#define OPAL_PMIX_GLOBAL PMIX_GLOBAL
#define OPAL_PMIX_HOSTNAME PMIX_HOSTNAME
#undef OPAL_STRING
#define OPAL_STRING PMIX_STRING
#else
#include "opal/mca/pmix/pmix.h"
#endif

/* With no version in it, so that another release finds our address and can say how it differs. */
static char address_key[] = "mtl.rustmx";
static char warnings_key[] = "mtl.rustmx.warnings";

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
    __atomic_store_n(&shim_peers(comm)[rank], peer + 1, __ATOMIC_RELAXED);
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

/* Even if there are none, since a look-up would wait for a missing key. */
void shim_publish_warnings(void)
{
    if (OMPI_PROC_MY_NAME->vpid != 0) return;
    RustmxTrouble warnings;
    rustmx_held_warnings(&warnings);
    int result;
    OPAL_MODEX_SEND_STRING(result, OPAL_PMIX_GLOBAL, warnings_key, warnings.text, strlen(warnings.text) + 1);
    (void)result; /* At worst, each node repeats them. */
}

/* Prints the warnings of the start, but for those that the first rank prints. */
void shim_release_warnings(void)
{
    RustmxTrouble ours;
    rustmx_held_warnings(&ours);
    opal_process_name_t first = {.jobid = OMPI_PROC_MY_NAME->jobid, .vpid = 0};
    uint8_t *said = NULL;
    size_t len = 0;
    int result = OPAL_ERR_NOT_FOUND;
    if (ours.text[0] && OMPI_PROC_MY_NAME->vpid != 0) OPAL_MODEX_RECV_STRING(result, warnings_key, &first, &said, &len);
    rustmx_release_warnings(result == OPAL_SUCCESS && len > 0 ? (char *)said : "");
    free(said);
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
