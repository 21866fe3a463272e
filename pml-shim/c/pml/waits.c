/* Quicker starts for Open MPI's waits, which first hang a condition variable on every request. Whatever is slow to
 * complete, has failed or is a generalized request is left to them. */
#include "pml.h"

#include "ompi/request/request_default.h"
#include "opal/runtime/opal_progress.h"

/* Under threads, Open MPI's own wait first sets up a condition variable, which takes longer than a short reply. */
enum { POLLS_BEFORE_SLEEPING = 256 };
/* Open MPI's progress takes as long as one of our polls, and its other components can wait a microsecond. */
enum { OWN_POLLS = 32 };

int pml_own_polls;

void pml_poll_all(void)
{
    /* Only Open MPI's progress yields. */
    pml_own_polls = opal_progress_yield_when_idle ? 0 : OWN_POLLS;
    opal_progress();
}

static inline bool is_complete(ompi_request_t *request)
{
    return __atomic_load_n(&request->req_complete, __ATOMIC_ACQUIRE) == REQUEST_COMPLETED;
}

bool pml_poll_briefly(ompi_request_t *request)
{
    for (int polls = 0; !is_complete(request); polls++) {
        if (polls == POLLS_BEFORE_SLEEPING) return false;
        if (opal_using_threads() || request->req_type != OMPI_REQUEST_PML) opal_progress();
        else pml_poll();
    }
    return true;
}

static inline bool is_plain(const ompi_request_t *request)
{
    return OPAL_LIKELY(request->req_free == pml_free_plain && !opal_using_threads());
}

/* Frees a plain request that has completed, unless it has failed or freeing takes more. */
static inline bool finish_plain(ompi_request_t **handle, ompi_status_public_t *status, bool with_error)
{
    request_t *request = (request_t *)*handle;
    if (OPAL_UNLIKELY(request->mpi.req_status.MPI_ERROR != MPI_SUCCESS || !pml_put_aside(request))) return false;
    if (status != MPI_STATUS_IGNORE) OMPI_COPY_STATUS(status, request->mpi.req_status, with_error);
    *handle = MPI_REQUEST_NULL;
    return true;
}

static int wait_one(ompi_request_t **request, ompi_status_public_t *status)
{
    if (is_plain(*request)) {
        while (!REQUEST_COMPLETE(*request)) pml_poll();
        if (finish_plain(request, status, false)) return OMPI_SUCCESS;
    } else {
        pml_poll_briefly(*request);
    }
    return ompi_request_default_wait(request, status);
}

static int wait_all(size_t count, ompi_request_t **requests, ompi_status_public_t *statuses)
{
    for (; count > 0; count--, requests++) {
        ompi_request_t *request = *requests;
        bool active = request->req_state != OMPI_REQUEST_INACTIVE;
        /* A later one may have failed, and Open MPI's wait then returns without this one. */
        if (active && !is_complete(request) && !pml_poll_briefly(request)) break;
        if (is_plain(request) && finish_plain(requests, statuses, true)) {
            if (statuses != MPI_STATUSES_IGNORE) statuses++;
            continue;
        }
        if (active && OPAL_UNLIKELY(request->req_status.MPI_ERROR != MPI_SUCCESS || request->req_type == OMPI_REQUEST_GEN))
            break;
        if (statuses != MPI_STATUSES_IGNORE) {
            const ompi_status_public_t *status = active ? &request->req_status : &ompi_status_empty;
            OMPI_COPY_STATUS(statuses, *status, true);
            statuses++;
        }
        if (request->req_persistent) request->req_state = OMPI_REQUEST_INACTIVE;
        else if (request == &ompi_request_empty) *requests = MPI_REQUEST_NULL;
        else if (active && ompi_request_free(requests) != OMPI_SUCCESS) return OMPI_ERROR;
    }
    return count == 0 ? OMPI_SUCCESS : ompi_request_default_wait_all(count, requests, statuses);
}

/* Message logging has waits of its own, which must stay. */
void pml_take_waits(void)
{
    ompi_request_fns_t *table = &ompi_request_functions;
    if (table->req_wait == ompi_request_default_wait) table->req_wait = wait_one;
    if (table->req_wait_all == ompi_request_default_wait_all) table->req_wait_all = wait_all;
}

void pml_restore_waits(void)
{
    ompi_request_fns_t *table = &ompi_request_functions;
    if (table->req_wait == wait_one) table->req_wait = ompi_request_default_wait;
    if (table->req_wait_all == wait_all) table->req_wait_all = ompi_request_default_wait_all;
}
