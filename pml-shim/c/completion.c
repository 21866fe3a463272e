/* Hands finished operations back to cm.
 *
 * Under MPI_THREAD_MULTIPLE, cm races with the user's thread in three ways. It wakes the user before it has finished
 * with a send request, which the user may then free or restart; it hands a freed request over through two plain flags;
 * and two threads may both complete a buffered send. A guarded request is counted instead: cm's own free function runs
 * only when both the user and every completion are done with it. */
#include "shim.h"

#include "ompi/mca/pml/base/pml_base_request.h"

/* For each of cm's four kinds of request, learnt from the first that we guard. */
static struct {
    ptrdiff_t our_offset;
    ompi_request_free_fn_t free;
} kinds[4];

/* cm's requests begin as this type does, with their kind where it has req_type. */
static mca_pml_base_request_t *base_of(ompi_request_t *mpi_request)
{
    return (mca_pml_base_request_t *)mpi_request;
}

static void release(request_t *request)
{
    ompi_request_t *mpi_request = request->super.ompi_req;
    if (__atomic_sub_fetch(&request->owners, 1, __ATOMIC_ACQ_REL) > 0) return;
    mpi_request->req_free = kinds[base_of(mpi_request)->req_type].free;
    ompi_request_free(&mpi_request);
}

static int guarded_free(ompi_request_t **mpi_request)
{
    release((request_t *)((char *)*mpi_request + kinds[base_of(*mpi_request)->req_type].our_offset));
    *mpi_request = MPI_REQUEST_NULL;
    return OMPI_SUCCESS;
}

void shim_guard(request_t *request, const opal_convertor_t *convertor)
{
    ompi_request_t *mpi_request = request->super.ompi_req;
    /* A blocking call's request lies on its stack, apart from its convertor, and nobody can free it. */
    if ((const char *)convertor != (char *)mpi_request + offsetof(mca_pml_base_request_t, req_convertor)) return;

    if (mpi_request->req_free == guarded_free) {
        __atomic_add_fetch(&request->owners, 1, __ATOMIC_RELAXED);
    } else {
        int kind = base_of(mpi_request)->req_type;
        if (!__atomic_load_n(&kinds[kind].free, __ATOMIC_ACQUIRE)) {
            kinds[kind].our_offset = (char *)request - (char *)mpi_request;
            __atomic_store_n(&kinds[kind].free, mpi_request->req_free, __ATOMIC_RELEASE);
        }
        mpi_request->req_free = guarded_free;
        request->owners = 2;
    }
    request->guarded = true;
    if (request->is_send && request->buffered) ompi_request_complete(mpi_request, true);
}

__attribute__((noinline)) static void complete_guarded(request_t *request)
{
    if (request->is_send && !request->buffered) {
        /* What cm does, but with the user woken last. */
        mca_pml_base_request_t *base = base_of(request->super.ompi_req);
        size_t start = 0;
        if (base->req_ompi.req_persistent) opal_convertor_set_position(&base->req_convertor, &start);
        base->req_pml_complete = true;
        ompi_request_complete(&base->req_ompi, true);
    } else {
        request->super.completion_callback(&request->super);
    }
    release(request);
}

/* For a blocking call, which waits on a bare request of its own. */
void shim_wake(mca_mtl_request_t *mtl_request)
{
    ompi_request_complete(mtl_request->ompi_req, true);
}

void shim_complete(RustmxRequest *engine_request, RustmxEnding ending, RustmxStatus status)
{
    static const int errors[] = {[RUSTMX_ENDING_TRUNCATED] = MPI_ERR_TRUNCATE, [RUSTMX_ENDING_FAILED] = MPI_ERR_OTHER};
    request_t *request = (request_t *)((char *)engine_request - offsetof(request_t, engine));
    ompi_status_public_t *out = &request->super.ompi_req->req_status;
    out->MPI_ERROR = errors[ending];
    out->_cancelled = ending == RUSTMX_ENDING_CANCELLED;
    if (!request->is_send) {
        out->MPI_SOURCE = (int)status.source;
        out->MPI_TAG = status.tag;
        out->_ucount = status.len;
    }
    /* Open MPI's own signal does not release earlier stores. */
    __atomic_thread_fence(__ATOMIC_RELEASE);
    if (OPAL_UNLIKELY(request->guarded)) complete_guarded(request);
    else request->super.completion_callback(&request->super);
}
