/* Decides when cm may free a request.
 *
 * Under MPI_THREAD_MULTIPLE, cm races with the user's thread in three ways. It wakes the user before it has finished
 * with a send request, which the user may then free or restart; it hands a freed request over through two plain flags;
 * and two threads may both complete a buffered send. A guarded request is counted instead: cm's own free function runs
 * only when both the user and every completion are done with it. Sends are guarded without threads too, since the
 * engine must hear when one is freed in flight. */
#include "cm.h"

#include "ompi/mca/pml/base/pml_base_request.h"

/* cm's kinds of request, whose header is not installed. */
enum { HEAVY_SEND, THIN_SEND, HEAVY_RECEIVE, THIN_RECEIVE, KINDS };

/* Learnt from the first request of each kind. Threads that race write the same values. */
static struct {
    ptrdiff_t our_offset;
    ompi_request_free_fn_t free;
} kinds[KINDS];

/* cm's requests begin as this type does, with their kind where it has req_type. */
static mca_pml_base_request_t *base_of(ompi_request_t *mpi_request)
{
    return (mca_pml_base_request_t *)mpi_request;
}

/* A blocking call's request lies on its stack, apart from its convertor, and nobody can free it. */
bool cm_is_blocking(const cm_request_t *request, const opal_convertor_t *convertor)
{
    return (const char *)convertor != (char *)request->super.ompi_req + offsetof(mca_pml_base_request_t, req_convertor);
}

/* For a request with nothing in flight. */
static int free_now(ompi_request_t **mpi_request)
{
    mca_pml_base_request_t *base = base_of(*mpi_request);
    int kind = base->req_type;
    ompi_datatype_t *type = base->req_datatype;
    /* cm counts no reference to a predefined type, so this is right even where a packager has mended it. */
    base->req_datatype = MPI_BYTE;
    base->req_ompi.req_free = __atomic_load_n(&kinds[kind].free, __ATOMIC_RELAXED);
    int result = ompi_request_free(mpi_request);
    OMPI_DATATYPE_RELEASE(type);
    return result;
}

static void release(cm_request_t *request)
{
    ompi_request_t *mpi_request = request->super.ompi_req;
    if (__atomic_sub_fetch(&request->owners, 1, __ATOMIC_ACQ_REL) == 0) free_now(&mpi_request);
}

static int guarded_free(ompi_request_t **mpi_request)
{
    ptrdiff_t offset = __atomic_load_n(&kinds[base_of(*mpi_request)->req_type].our_offset, __ATOMIC_RELAXED);
    cm_request_t *request = (cm_request_t *)((char *)*mpi_request + offset);
    if (request->is_send && __atomic_load_n(&request->owners, __ATOMIC_RELAXED) > 1) rustmx_detach(&request->engine);
    release(request);
    *mpi_request = MPI_REQUEST_NULL;
    return OMPI_SUCCESS;
}

static void replace_free(ompi_request_t *mpi_request, ompi_request_free_fn_t ours)
{
    if (mpi_request->req_free != free_now)
        __atomic_store_n(&kinds[base_of(mpi_request)->req_type].free, mpi_request->req_free, __ATOMIC_RELAXED);
    mpi_request->req_free = ours;
}

/* For a send that is not in flight, and whose datatype cm would never let go. */
void cm_plug_type_leak(ompi_request_t *send)
{
    if (CM_LEAKS_TYPES && !ompi_datatype_is_predefined(base_of(send)->req_datatype) && send->req_free != guarded_free)
        replace_free(send, free_now);
}

/* Counts an operation that is about to start. */
void cm_guard(cm_request_t *request)
{
    ompi_request_t *mpi_request = request->super.ompi_req;
    if (mpi_request->req_free == guarded_free) {
        __atomic_add_fetch(&request->owners, 1, __ATOMIC_RELAXED);
    } else {
        ptrdiff_t offset = (char *)request - (char *)mpi_request;
        __atomic_store_n(&kinds[base_of(mpi_request)->req_type].our_offset, offset, __ATOMIC_RELAXED);
        replace_free(mpi_request, guarded_free);
        request->owners = 2;
    }
    request->guarded = true;
    if (request->is_send && request->buffered) ompi_request_complete(mpi_request, true);
}

void cm_complete_guarded(cm_request_t *request)
{
    if (request->is_send && !request->buffered) {
        /* What cm does, but with the user woken last. */
        mca_pml_base_request_t *base = base_of(request->super.ompi_req);
        size_t start = 0;
        if (base->req_ompi.req_persistent) opal_convertor_set_position(&base->req_convertor, &start);
        base->req_pml_complete = true;
        ompi_request_complete(&base->req_ompi, true);
    } else {
        if (request->is_send) OPAL_THREAD_ADD_FETCH32(&cm_buffered_sends, -1);
        request->super.completion_callback(&request->super);
    }
    release(request);
}
