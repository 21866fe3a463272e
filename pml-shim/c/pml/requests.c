/* The life of a request: its pool, its end, and its freeing. */
#include "pml.h"

#include "ompi/mca/pml/base/pml_base_bsend.h"

/* A window of operations at a time. */
enum { REQUESTS_PER_BLOCK = 64 };

static opal_free_list_t plain_requests, full_requests;
request_t *pml_spare;
static bool is_open;

static inline request_t *request_of(RustmxRequest *engine_request)
{
    return (request_t *)((char *)engine_request - offsetof(request_t, engine));
}

/* `ompi_request_complete` without its callback, so the engine may be borrowed meanwhile. Says whether the user still
 * holds the request, which we must then leave alone. */
static inline bool announce(ompi_request_t *request, int error)
{
    /* Open MPI's swap does not release earlier stores. */
    if (opal_using_threads()) __atomic_thread_fence(__ATOMIC_RELEASE);
    void *waiter = (void *)OPAL_THREAD_SWAP_PTR(&request->req_complete, REQUEST_COMPLETED);
    if (OPAL_LIKELY(waiter == REQUEST_PENDING)) return true;
    if (waiter == REQUEST_ABANDONED) return false;
    wait_sync_update((ompi_wait_sync_t *)waiter, 1, error);
    return true;
}

/* Apart, since waking a thread takes calls, for which registers would have to be saved. */
__attribute__((noinline)) static bool announce_among_threads(ompi_request_t *request)
{
    return announce(request, MPI_SUCCESS);
}

bool pml_end_at_once(RustmxRequest *engine_request, RustmxStatus status)
{
    ompi_request_t *request = &request_of(engine_request)->mpi;
    if (OPAL_UNLIKELY(request->req_complete_cb)) return false;
    shim_note_message(&request->req_status, status);
    shim_note_ending(&request->req_status, RUSTMX_ENDING_RECEIVED);
    return OPAL_UNLIKELY(opal_using_threads()) ? announce_among_threads(request) : announce(request, MPI_SUCCESS);
}

/* May free the communicator or the datatype, which calls the engine and the user. */
static void recycle(request_t *request)
{
    /* Pairs with the release by whichever side let go first. */
    __atomic_thread_fence(__ATOMIC_ACQUIRE);
    ompi_communicator_t *comm = request->mpi.req_mpi_object.comm;
    if (request->full) {
        full_request_t *full = (full_request_t *)request;
        if (full->room) mca_pml_base_bsend_request_free(full->room);
        full->room = NULL;
        pml_release_buffer(&full->buffer);
    }
    request->is_send = request->kept = request->mpi.req_persistent = false;
    OMPI_REQUEST_FINI(&request->mpi);
    opal_free_list_return(request->full ? &full_requests : &plain_requests, &request->mpi.super);
    shim_release_comm(comm);
}

bool pml_end(RustmxRequest *engine_request, RustmxEnding ending, RustmxStatus status, bool in_progress)
{
    request_t *request = request_of(engine_request);
    ompi_request_t *mpi = &request->mpi;
    /* If it is complete, `pml_end_at_once` found it abandoned. */
    if (!REQUEST_COMPLETE(mpi) && mpi->req_complete != REQUEST_ABANDONED) {
        if (!in_progress && shim_awaits_progress(mpi, ending)) return false;
        shim_note_ending(&mpi->req_status, ending);
        if (!request->is_send) shim_note_message(&mpi->req_status, status);
        ompi_request_complete_fn_t callback = mpi->req_complete_cb;
        if (callback) {
            mpi->req_complete_cb = NULL;
            /* A callback that has freed or restarted the request, or will, says so. Ours leaves it to the user. */
            request->kept = callback != shim_await_progress;
            if (callback(mpi)) return true;
            request->kept = false;
        }
        if (announce(mpi, mpi->req_status.MPI_ERROR)) return true;
    }
    recycle(request);
    return true;
}

__attribute__((noinline)) static int let_go(request_t *request)
{
    bool pending = !REQUEST_COMPLETE(&request->mpi) && !request->kept;
    if (pending && request->is_send) rustmx_detach(&request->engine);
    volatile void *expected = REQUEST_PENDING;
    bool abandoned = pending && __atomic_compare_exchange_n(&request->mpi.req_complete, &expected, REQUEST_ABANDONED,
                                                            false, __ATOMIC_RELEASE, __ATOMIC_RELAXED);
    if (!abandoned) recycle(request);
    return OMPI_SUCCESS;
}

static int free_full(ompi_request_t **handle)
{
    request_t *request = (request_t *)*handle;
    *handle = MPI_REQUEST_NULL;
    return let_go(request);
}

int pml_free_plain(ompi_request_t **handle)
{
    request_t *request = (request_t *)*handle;
    *handle = MPI_REQUEST_NULL;
    if (OPAL_LIKELY(!opal_using_threads() && REQUEST_COMPLETE(&request->mpi) && pml_put_aside(request))) return OMPI_SUCCESS;
    return let_go(request);
}

static int cancel(ompi_request_t *mpi, int flag)
{
    request_t *request = (request_t *)mpi;
    if (mpi->req_state == OMPI_REQUEST_ACTIVE && !REQUEST_COMPLETE(mpi)) rustmx_cancel(&request->engine, request->is_send);
    return OMPI_SUCCESS;
}

static void construct_plain(request_t *request)
{
    request->mpi.req_type = OMPI_REQUEST_PML;
    request->mpi.req_start = pml_start;
    request->mpi.req_free = pml_free_plain;
    request->mpi.req_cancel = cancel;
    request->engine = (RustmxRequest){.at_once = pml_end_at_once, .end = pml_end};
    request->is_send = request->kept = request->full = false;
}

static void construct_full(full_request_t *request)
{
    request->plain.mpi.req_free = free_full;
    request->plain.full = true;
    request->room = NULL;
}

static OBJ_CLASS_INSTANCE(request_t, ompi_request_t, construct_plain, NULL);
static OBJ_CLASS_INSTANCE(full_request_t, request_t, construct_full, NULL);

/* An active request that holds its communicator, or null if memory has run out. A full one needs its buffer. */
request_t *pml_new_request(ompi_communicator_t *comm, bool is_send, bool full)
{
    request_t *request = full || opal_using_threads() ? NULL : pml_spare;
    if (request) pml_spare = request->next_spare;
    else request = (request_t *)opal_free_list_get(full ? &full_requests : &plain_requests);
    if (!request) return NULL;
    shim_hold_comm(comm);
    request->is_send = is_send;
    request->mpi.req_mpi_object.comm = comm;
    request->mpi.req_state = OMPI_REQUEST_ACTIVE;
    request->mpi.req_complete = REQUEST_PENDING;
    request->mpi.req_complete_cb = NULL;
    request->mpi.req_status = (ompi_status_public_t){.MPI_SOURCE = comm->c_my_rank};
    return request;
}

/* Ends a non-blocking call whose operation has started. */
int pml_hand_out(request_t *request, int tag, ompi_request_t **handle)
{
    if (shim_is_collective(tag) && shim_has_failed(&request->mpi)) {
        recycle(request);
        return MPI_ERR_OTHER;
    }
    *handle = &request->mpi;
    return OMPI_SUCCESS;
}

static int open_pool(opal_free_list_t *pool, opal_class_t *class)
{
    OBJ_CONSTRUCT(pool, opal_free_list_t);
    return opal_free_list_init(pool, class->cls_sizeof, 64, class, 0, 0, 0, -1, REQUESTS_PER_BLOCK, NULL, 0, NULL, NULL,
                               NULL);
}

int pml_open(void)
{
    is_open = true;
    pml_take_waits();
    int plain = open_pool(&plain_requests, OBJ_CLASS(request_t));
    int full = open_pool(&full_requests, OBJ_CLASS(full_request_t));
    return plain != OPAL_SUCCESS ? plain : full;
}

void pml_close(void)
{
    if (!is_open) return;
    is_open = false;
    pml_restore_waits();
    for (; pml_spare; pml_spare = pml_spare->next_spare) opal_free_list_return(&plain_requests, &pml_spare->mpi.super);
    OBJ_DESTRUCT(&plain_requests);
    OBJ_DESTRUCT(&full_requests);
}
