/* Whether rustmx takes a job, and its start and end, through whichever framework Open MPI has loaded it. */
#include "shim.h"

#include <dlfcn.h>
#include <unistd.h>

#include "ompi/mca/bml/base/base.h"
#include "ompi/runtime/mpiruntime.h"
#include "ompi/runtime/params.h"
#include "opal/runtime/opal_params.h"
#include "opal/runtime/opal_progress.h"

/* Above every PML of Open MPI's own, so that naming rustmx is enough. */
enum { NAMED_PRIORITY = 100 };
/* Long enough for a launcher to end the job once one rank has aborted. */
enum { SECONDS_TO_ABORT = 3 };

bool shim_threaded;
bool shim_started;
bool shim_in_use;

static const RustmxHost host = {
    .send_and_wait = pml_send_bytes_and_wait,
    .pack = shim_pack,
    .unpack = shim_unpack,
    .entry = shim_entry,
    .address = shim_address,
    .describe = shim_describe,
    .member = shim_member,
    .communicator_name = shim_communicator_name,
    .collective = shim_collective,
    .is_finalizing = shim_is_finalizing,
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

void shim_give_up(const char *why)
{
    wait_to_speak(OMPI_PROC_MY_NAME->vpid == 0, ompi_process_info.my_local_rank == 0);
    rustmx_release_warnings("");
    say("cannot start: ", why);
    ompi_rte_abort(1, NULL);
}

static bool spans_nodes(void)
{
    return (size_t)ompi_process_info.num_local_peers + 1 < ompi_process_info.num_procs;
}

/* The ranks of a session start at any time, or never. */
static bool starts_together(void)
{
    return ompi_mpi_state != OMPI_MPI_STATE_NOT_INITIALIZED;
}

/* Launchers tell a process its rank in the environment. A process with none is alone. */
static bool is_zero_or_unset(const char *variable)
{
    const char *value = getenv(variable);
    return !value || strcmp(value, "0") == 0;
}

/* Another Open MPI has loaded us, so its idea of this process is not to be read. A raised priority may be meant for
 * the right Open MPI, since all read the same files, and so it does not stop the job. */
static void decline_foreign(const char *misfit, bool named)
{
    Dl_info self = {.dli_fname = "it"};
    dladdr(&host, &self);
    char why[PATH_MAX];
    snprintf(why, sizeof why,
             "%s was built for %s. Build one for this Open MPI with `make install MPICC=... PREFIX=...`", self.dli_fname,
             misfit);
    bool first = is_zero_or_unset("PMIX_RANK");
    if (named) {
        wait_to_speak(first, is_zero_or_unset("OMPI_COMM_WORLD_LOCAL_RANK"));
        fprintf(stderr, "rustmx: cannot start: %s\n", why);
        exit(1);
    }
    RustmxTrouble ignored;
    if (first && rustmx_priority((const char *const *)shim_settings, &ignored) > 0)
        fprintf(stderr, "rustmx: not used, despite mtl_rustmx_priority: %s\n", why);
}

/* The one misspelling that keeps rustmx from running, and so from checking the others. */
static void report_misspelt_priority(const char *name)
{
    RustmxTrouble trouble;
    if (rustmx_resembles_priority(name, &trouble)) say("not used: ", trouble.text);
}

/* Its recovery reads the insides of ob1's requests, and travels over the BTLs. */
static bool is_fault_tolerant(void)
{
#if OMPI_AT_LEAST(5, 0, 0) && OPAL_ENABLE_FT_MPI
    return ompi_ftmpi_enabled;
#else
    return false;
#endif
}

/* Our priority, or zero to decline the job. A job that has `named` us is ended instead, with the reason. */
int shim_bid(bool named)
{
    const char *misfit = shim_misfit();
    if (misfit) {
        decline_foreign(misfit, named);
        return 0;
    }
    RustmxTrouble trouble;
    int priority = rustmx_priority((const char *const *)shim_settings, &trouble);
    if (trouble.text[0]) shim_give_up(trouble.text);
    if (priority == 0 && named) priority = NAMED_PRIORITY;
    if (priority == 0 && OMPI_PROC_MY_NAME->vpid == 0) shim_each_parameter(report_misspelt_priority);
    if (priority > 0 && is_fault_tolerant()) {
        const char *why = "fault-tolerant MPI (ULFM) works only with Open MPI's ob1; run with --mca pml ob1";
        if (named) shim_give_up(why);
        if (OMPI_PROC_MY_NAME->vpid == 0) say("not used: ", why);
        return 0;
    }
    /* The settings leave out TCP, so ob1 runs it. */
    if (priority > 0 && !named && spans_nodes() && !rustmx_has_network((const char *const *)shim_settings)) return 0;
    return priority;
}

void shim_start(bool threads)
{
    /* On Open MPI 5 the argument tells only of MPI_Init_thread, and not of a session. */
    shim_threaded = threads || opal_using_threads();
    shim_started = true;
    RustmxTrouble trouble;
    char *node = shim_node();
    shim_follow_btl_interfaces();
    RustmxJob job = {
        .name = shim_name(*OMPI_PROC_MY_NAME),
        .node = node ? node : ompi_process_info.nodename,
        .folder = ompi_process_info.job_session_dir,
        .size = ompi_process_info.num_procs,
        .local_rank = ompi_process_info.my_local_rank,
        .local_size = (size_t)ompi_process_info.num_local_peers + 1,
        .spans_nodes = spans_nodes(),
        .starts_together = starts_together(),
        .crowded = (long)ompi_process_info.num_local_peers >= sysconf(_SC_NPROCESSORS_ONLN),
        .threaded = shim_threaded,
        .watch_memory = shim_watch_memory,
        .readers_admitted = shim_readers_admitted,
        .settings = (const char *const *)shim_settings,
    };
    bool started = rustmx_start(&job, &host, shim_publish, &trouble);
    free(node);
    shim_each_parameter(rustmx_check_name);
    if (!started) shim_give_up(trouble.text);
    shim_start_gpus();
    shim_publish_warnings();
#if OMPI_AT_LEAST(5, 0, 0)
    /* The job has left out our windows. Open MPI's own need the BTLs, which from 5.0 only ob1 starts. They publish
     * addresses, so it must be now. */
    if (!shim_has_osc) mca_bml_base_init(false, shim_threaded);
#endif
}

/* A component that loses the selection is started and stopped too, but only the winner is given processes. The first
 * time, no communicator or request exists yet, and `take_calls` sets up the table of PML functions. */
int shim_add_procs(ompi_proc_t **procs, size_t count, int (*take_calls)(void))
{
    /* In a session, these may wait for us without ever having heard from us, so they are owed a goodbye. */
    for (size_t i = 0; !starts_together() && i < count; i++)
        rustmx_peer(shim_name(procs[i]->super.proc_name));
    if (shim_in_use) return OMPI_SUCCESS;
    shim_in_use = true;
    shim_release_warnings();
    if (spans_nodes() && starts_together())
        rustmx_expect(shim_name((opal_process_name_t){.jobid = OMPI_PROC_MY_NAME->jobid}), ompi_process_info.num_procs);
    int result = take_calls();
    return result == OMPI_SUCCESS ? opal_progress_register(rustmx_progress) : result;
}

/* MPI_Finalize waits for the whole job, but not for other jobs. The end of a session waits for nobody. */
static bool outlives_us(uint64_t name)
{
    uint64_t us = shim_name(*OMPI_PROC_MY_NAME);
    bool fenced = ompi_mpi_state == OMPI_MPI_STATE_FINALIZE_PAST_COMM_SELF_DESTRUCT && !ompi_async_mpi_finalize;
    return name != us && (!fenced || name >> 32 != us >> 32);
}

void shim_stop(void)
{
    if (shim_in_use) opal_progress_unregister(rustmx_progress);
    osc_stop();
    shim_started = shim_in_use = false;
    rustmx_stop(outlives_us);
    /* Only now, since a last frame may still end one of its receives. */
    pml_close();
}
