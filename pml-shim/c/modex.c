/* What ranks publish for each other at the start: their addresses, and the first rank's warnings. */
#include "modex.h"

/* With no version in it, so that another release finds our address and can say how it differs. */
static char address_key[] = "mtl.rustmx";
static char warnings_key[] = "mtl.rustmx.warnings";

#if OMPI_AT_LEAST(5, 0, 0)

/* Open MPI 5 forgets other jobs' namespaces before it stops us, and would then look up our own job's process instead. */
static struct job {
    opal_jobid_t id;
    pmix_nspace_t nspace;
    struct job *next;
} *jobs;

static int find_nspace(pmix_nspace_t nspace, opal_jobid_t id)
{
    struct job *job = __atomic_load_n(&jobs, __ATOMIC_ACQUIRE);
    while (job && job->id != id) job = job->next;
    if (!job) return opal_pmix_convert_jobid(nspace, id);
    memcpy(nspace, job->nspace, sizeof job->nspace);
    return OPAL_EXISTS;
}

#undef OPAL_PMIX_CONVERT_JOBID
#define OPAL_PMIX_CONVERT_JOBID find_nspace

#endif

void shim_note_job(opal_process_name_t process)
{
#if OMPI_AT_LEAST(5, 0, 0)
    struct job found = {.id = process.jobid, .next = __atomic_load_n(&jobs, __ATOMIC_RELAXED)}, *job;
    if (find_nspace(found.nspace, found.id) != OPAL_SUCCESS || !(job = malloc(sizeof found))) return;
    for (*job = found; !__atomic_compare_exchange_n(&jobs, &job->next, job, true, __ATOMIC_RELEASE, __ATOMIC_RELAXED);) {}
#endif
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
