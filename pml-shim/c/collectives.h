/* What Open MPI's collectives need of the operations that they start. */
#pragma once

#include "shim.h"

#include "ompi/mca/coll/base/coll_tags.h"

/* As a request's callback, it does nothing but leave the request for progress to end. */
__attribute__((visibility("hidden"))) int shim_await_progress(ompi_request_t *request);

/* Open MPI's own tags, which its collectives use. */
static inline bool shim_is_collective(int tag)
{
    return OPAL_UNLIKELY(tag < MPI_ANY_TAG);
}

/* A callback that is set on a complete request runs at once, and those of coll/adapt start the next segment's
 * operation. If each were complete on return, they would recurse once for every segment. So now and then an operation
 * of a non-blocking collective is left for progress to end. Threads may miscount, which does no harm. */
static inline bool shim_breaks_recursion(int tag, unsigned *count)
{
    if (tag > MCA_COLL_BASE_TAG_NONBLOCKING_BASE) return false;
    unsigned next = __atomic_load_n(count, __ATOMIC_RELAXED) + 1;
    __atomic_store_n(count, next, __ATOMIC_RELAXED);
    return next % 16 == 0;
}

/* Whether only progress may end a request. A failure that nobody has a callback for is wanted at once. */
static inline bool shim_awaits_progress(const ompi_request_t *request, RustmxEnding ending)
{
    return request->req_complete_cb && (request->req_complete_cb != shim_await_progress || ending != RUSTMX_ENDING_FAILED);
}

/* Open MPI builds communicators with non-blocking collectives, and retries for ever if one fails in its status. Only
 * an error from the call that starts it ends that. */
static inline bool shim_has_failed(const ompi_request_t *request)
{
    return REQUEST_COMPLETE(request) && request->req_status.MPI_ERROR == MPI_ERR_OTHER;
}
