/* Quicker starts for Open MPI's waits, which first hang a condition variable on every request. Whatever is slow to
 * complete, has failed or is a generalized request is left to them. */
#include "pml.h"

#include "ompi/request/request_default.h"

static int wait_one(ompi_request_t **request, ompi_status_public_t *status)
{
    pml_poll_for(*request);
    return ompi_request_default_wait(request, status);
}

static int wait_all(size_t count, ompi_request_t **requests, ompi_status_public_t *statuses)
{
    for (; count > 0; count--, requests++) {
        ompi_request_t *request = *requests;
        bool active = request->req_state != OMPI_REQUEST_INACTIVE;
        if (active) {
            if (OPAL_UNLIKELY(!pml_poll_for(request) || request->req_status.MPI_ERROR != MPI_SUCCESS ||
                              request->req_type == OMPI_REQUEST_GEN))
                return ompi_request_default_wait_all(count, requests, statuses);
        }
        if (statuses != MPI_STATUSES_IGNORE) {
            const ompi_status_public_t *status = active ? &request->req_status : &ompi_status_empty;
            OMPI_COPY_STATUS(statuses, *status, true);
            statuses++;
        }
        if (request->req_persistent) request->req_state = OMPI_REQUEST_INACTIVE;
        else if (request == &ompi_request_empty) *requests = MPI_REQUEST_NULL;
        else if (active && ompi_request_free(requests) != OMPI_SUCCESS) return OMPI_ERROR;
    }
    return OMPI_SUCCESS;
}

/* Message logging has waits of its own, which must stay. */
void pml_take_waits(void)
{
    ompi_request_fns_t *table = &ompi_request_functions;
    if (table->req_wait == ompi_request_default_wait && shim_threaded) table->req_wait = wait_one;
    if (table->req_wait_all == ompi_request_default_wait_all) table->req_wait_all = wait_all;
}

void pml_restore_waits(void)
{
    ompi_request_fns_t *table = &ompi_request_functions;
    if (table->req_wait == wait_one) table->req_wait = ompi_request_default_wait;
    if (table->req_wait_all == wait_all) table->req_wait_all = ompi_request_default_wait_all;
}
