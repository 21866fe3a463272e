/* Takes the commonest calls past cm: receives, and standard sends that block or can go at once, of contiguous data.
 *
 * For those, cm's requests and convertors cost more than all the rest of rustmx. Every other call goes on to cm, and
 * since both ways end in the same engine, MPI's order holds between them. */
#include "shim.h"

#include "ompi/datatype/ompi_datatype.h"
#include "ompi/mca/pml/base/base.h"
#include "ompi/mca/pml/pml.h"
#include "opal/class/opal_free_list.h"
#include "opal/runtime/opal_params.h"
#if OMPI_MAJOR_VERSION == 5
#include "opal/mca/accelerator/base/base.h"
#endif

/* A window of receives at a time. */
enum { RECEIVES_PER_BLOCK = 64 };
/* Under threads, Open MPI's own wait first sets up a condition variable, which takes longer than a short reply. */
enum { POLLS_BEFORE_SLEEPING = 256 };

/* In `req_complete` once the user has freed a pending receive, so that one swap both ends it and tells who recycles it. */
#define REQUEST_ABANDONED ((void *)2)

typedef struct {
    ompi_request_t mpi;
    request_t ours;
} receive_t;

static mca_pml_base_module_t cm;
static opal_free_list_t spare_receives;

static inline bool is_contiguous(const ompi_datatype_t *type)
{
    return OPAL_LIKELY(type->super.flags & OPAL_DATATYPE_FLAG_NO_GAPS);
}

static inline uint8_t *first_byte(const void *buffer, const ompi_datatype_t *type)
{
    return (uint8_t *)((uintptr_t)buffer + type->super.true_lb);
}

/* The engine's id for the peer plus one, or zero if the send is cm's. */
static inline uint32_t short_way_to(ompi_communicator_t *comm, int dest, const ompi_datatype_t *type,
                                    mca_pml_base_send_mode_t mode)
{
    if (OPAL_UNLIKELY(mode != MCA_PML_BASE_SEND_STANDARD || !is_contiguous(type))) return 0;
    return __atomic_load_n(&shim_peers(comm)[dest], __ATOMIC_RELAXED);
}

static int send_now(const void *buffer, size_t count, ompi_datatype_t *type, int dest, int tag,
                    mca_pml_base_send_mode_t mode, ompi_communicator_t *comm)
{
    uint32_t known = short_way_to(comm, dest, type, mode);
    if (OPAL_UNLIKELY(!known)) return cm.pml_send(buffer, count, type, dest, tag, mode, comm);
    return rustmx_send_bytes(known - 1, shim_context(comm), (uint32_t)comm->c_my_rank, tag, first_byte(buffer, type),
                             count * type->super.size);
}

int shim_send_and_wait(uint32_t peer, uint32_t context, uint32_t source, int32_t tag, uint8_t *base, size_t len)
{
    ompi_request_t waiter;
    waiter.req_complete = REQUEST_PENDING;
    waiter.req_complete_cb = NULL;
    request_t request = {.super = {&waiter, shim_wake}, .is_send = true};
    rustmx_send(peer, (RustmxLabel){context, source, tag}, false, base, len, NULL, &request.engine);
    ompi_request_wait_completion(&waiter);
    return waiter.req_status.MPI_ERROR;
}

static int start_send(const void *buffer, size_t count, ompi_datatype_t *type, int dest, int tag,
                      mca_pml_base_send_mode_t mode, ompi_communicator_t *comm, ompi_request_t **request)
{
    /* Collectives may hang a callback on the request, and threads would then fight over the one that all share. */
    uint32_t known = OPAL_UNLIKELY(tag < 0 && shim_threaded) ? 0 : short_way_to(comm, dest, type, mode);
    if (OPAL_UNLIKELY(!known || !rustmx_try_send(known - 1, shim_context(comm), (uint32_t)comm->c_my_rank, tag,
                                                 first_byte(buffer, type), count * type->super.size)))
        return cm.pml_isend(buffer, count, type, dest, tag, mode, comm, request);
    /* As ob1 does: all that a send's status tells is that it was not cancelled. */
    *request = &ompi_request_empty;
    return OMPI_SUCCESS;
}

static inline receive_t *receive_of(RustmxRequest *engine_request)
{
    return (receive_t *)((char *)engine_request - offsetof(receive_t, ours.engine));
}

static inline void note(ompi_request_t *request, RustmxStatus status)
{
    request->req_status.MPI_SOURCE = (int)status.source;
    request->req_status.MPI_TAG = status.tag;
    request->req_status.MPI_ERROR = MPI_SUCCESS;
    request->req_status._cancelled = false;
    request->req_status._ucount = status.len;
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

static bool end_blocking_at_once(RustmxRequest *engine_request, RustmxStatus status)
{
    ompi_request_t *request = &receive_of(engine_request)->mpi;
    note(request, status);
    return announce(request, MPI_SUCCESS);
}

static int receive_now(void *buffer, size_t count, ompi_datatype_t *type, int source, int tag,
                       ompi_communicator_t *comm, ompi_status_public_t *status)
{
    if (!is_contiguous(type)) return cm.pml_recv(buffer, count, type, source, tag, comm, status);
    receive_t receive;
    receive.mpi.req_complete = REQUEST_PENDING;
    receive.mpi.req_complete_cb = NULL;
    receive.ours = (request_t){.super = {&receive.mpi, shim_wake}, .engine.at_once = end_blocking_at_once};
    rustmx_receive_bytes(shim_context(comm), (uint32_t)source, tag, first_byte(buffer, type), count * type->super.size,
                         &receive.ours.engine);
    for (int polls = 0; polls < POLLS_BEFORE_SLEEPING && !REQUEST_COMPLETE(&receive.mpi); polls++) opal_progress();
    ompi_request_wait_completion(&receive.mpi);
    if (status != MPI_STATUS_IGNORE) {
        /* MPI leaves this field alone in a call that has one status. */
        int error = status->MPI_ERROR;
        *status = receive.mpi.req_status;
        status->MPI_ERROR = error;
    }
    return receive.mpi.req_status.MPI_ERROR;
}

/* The world is never freed, and under threads each count costs an atomic operation. */
static inline bool is_counted(const ompi_communicator_t *comm)
{
    return comm != MPI_COMM_WORLD;
}

/* May free the communicator, which calls the engine. */
static void recycle(receive_t *receive)
{
    /* Pairs with the release by whichever side let go first. */
    __atomic_thread_fence(__ATOMIC_ACQUIRE);
    ompi_communicator_t *comm = receive->mpi.req_mpi_object.comm;
    OMPI_REQUEST_FINI(&receive->mpi);
    opal_free_list_return(&spare_receives, &receive->mpi.super);
    if (is_counted(comm)) OBJ_RELEASE(comm);
}

/* Apart, since waking a thread takes calls, for which registers would have to be saved. */
__attribute__((noinline)) static bool announce_among_threads(ompi_request_t *request)
{
    return announce(request, MPI_SUCCESS);
}

static bool end_at_once(RustmxRequest *engine_request, RustmxStatus status)
{
    ompi_request_t *request = &receive_of(engine_request)->mpi;
    if (OPAL_UNLIKELY(request->req_complete_cb)) return false;
    note(request, status);
    return OPAL_UNLIKELY(opal_using_threads()) ? announce_among_threads(request) : announce(request, MPI_SUCCESS);
}

static void end_later(mca_mtl_request_t *mtl_request)
{
    ompi_request_t *request = mtl_request->ompi_req;
    /* If it is complete, `end_at_once` found it abandoned. */
    if (!REQUEST_COMPLETE(request)) {
        ompi_request_complete_fn_t callback = request->req_complete_cb;
        request->req_complete_cb = NULL;
        /* One that frees the request only abandons it. It must then never look complete, or the thread that is still
         * setting the callback would call it again. */
        bool freed = callback && callback(request) && request->req_complete == REQUEST_ABANDONED;
        if (!freed && announce(request, request->req_status.MPI_ERROR)) return;
    }
    recycle((receive_t *)request);
}

__attribute__((noinline)) static int let_go(receive_t *receive)
{
    volatile void *pending = REQUEST_PENDING;
    bool abandoned = !REQUEST_COMPLETE(&receive->mpi) &&
                     __atomic_compare_exchange_n(&receive->mpi.req_complete, &pending, REQUEST_ABANDONED, false,
                                                 __ATOMIC_RELEASE, __ATOMIC_RELAXED);
    if (!abandoned) recycle(receive);
    return OMPI_SUCCESS;
}

static int free_receive(ompi_request_t **request)
{
    receive_t *receive = (receive_t *)*request;
    *request = MPI_REQUEST_NULL;
    if (OPAL_UNLIKELY(opal_using_threads() || !REQUEST_COMPLETE(&receive->mpi) ||
                      receive->mpi.req_f_to_c_index != MPI_UNDEFINED))
        return let_go(receive);
    if (is_counted(receive->mpi.req_mpi_object.comm)) {
        opal_object_t *comm = (opal_object_t *)receive->mpi.req_mpi_object.comm;
        if (OPAL_UNLIKELY(comm->obj_reference_count == 1)) return let_go(receive);
        comm->obj_reference_count = comm->obj_reference_count - 1;
    }
    /* All that is then left of `recycle`. */
    receive->mpi.req_state = OMPI_REQUEST_INVALID;
    opal_lifo_push_st(&spare_receives.super, &receive->mpi.super.super);
    return OMPI_SUCCESS;
}

static int cancel_receive(ompi_request_t *request, int flag)
{
    return shim_cancel(NULL, &((receive_t *)request)->ours.super, flag);
}

static void construct_receive(receive_t *receive)
{
    receive->mpi.req_type = OMPI_REQUEST_PML;
    receive->mpi.req_free = free_receive;
    receive->mpi.req_cancel = cancel_receive;
    receive->ours = (request_t){.super = {&receive->mpi, end_later}, .engine.at_once = end_at_once};
}

static OBJ_CLASS_INSTANCE(receive_t, ompi_request_t, construct_receive, NULL);

static inline int post(receive_t *receive, void *buffer, size_t count, ompi_datatype_t *type, int source, int tag,
                       ompi_communicator_t *comm, ompi_request_t **request)
{
    if (is_counted(comm)) OBJ_RETAIN(comm);
    receive->mpi.req_mpi_object.comm = comm;
    receive->mpi.req_state = OMPI_REQUEST_ACTIVE;
    receive->mpi.req_complete = REQUEST_PENDING;
    receive->mpi.req_complete_cb = NULL;
    /* A failed MPI_Waitall reads it early. */
    receive->mpi.req_status.MPI_ERROR = MPI_SUCCESS;
    *request = &receive->mpi;
    return rustmx_receive_bytes(shim_context(comm), (uint32_t)source, tag, first_byte(buffer, type),
                                count * type->super.size, &receive->ours.engine);
}

__attribute__((noinline)) static int start_any_receive(void *buffer, size_t count, ompi_datatype_t *type, int source,
                                                       int tag, ompi_communicator_t *comm, ompi_request_t **request)
{
    if (!is_contiguous(type)) return cm.pml_irecv(buffer, count, type, source, tag, comm, request);
    receive_t *receive = (receive_t *)opal_free_list_get(&spare_receives);
    return receive ? post(receive, buffer, count, type, source, tag, comm, request) : OMPI_ERR_OUT_OF_RESOURCE;
}

/* Both ways end in a jump, so that few registers are saved. */
static int start_receive(void *buffer, size_t count, ompi_datatype_t *type, int source, int tag,
                         ompi_communicator_t *comm, ompi_request_t **request)
{
    if (OPAL_UNLIKELY(opal_using_threads() || !is_contiguous(type) || opal_lifo_is_empty(&spare_receives.super)))
        return start_any_receive(buffer, count, type, source, tag, comm, request);
    return post((receive_t *)opal_lifo_pop_st(&spare_receives.super), buffer, count, type, source, tag, comm, request);
}

/* Why every call must pass through cm, or null. */
static const char *obstacle(void)
{
    /* Monitoring and message logging put their own names there. */
    if (strcmp(mca_pml_base_selected_component.pmlm_version.mca_component_name, "cm") != 0)
        return "another component watches cm's calls";
#if OMPI_MAJOR_VERSION == 4
    bool devices = OPAL_CUDA_SUPPORT && opal_cuda_support;
#else
    bool devices = strcmp(opal_accelerator_base_selected_component.base_version.mca_component_name, "null") != 0;
#endif
    if (devices) return "buffers may be on a GPU";
#if OMPI_MAJOR_VERSION == 5 && OPAL_ENABLE_FT_MPI
    if (ompi_ftmpi_enabled) return "fault-tolerant MPI reads cm's requests";
#endif
    return NULL;
}

int shim_open_shortcut(void)
{
    if (!rustmx_takes_shortcut(obstacle())) return OMPI_SUCCESS;
    OBJ_CONSTRUCT(&spare_receives, opal_free_list_t);
    int result = opal_free_list_init(&spare_receives, sizeof(receive_t), 64, OBJ_CLASS(receive_t), 0, 0, 0, -1,
                                     RECEIVES_PER_BLOCK, NULL, 0, NULL, NULL, NULL);
    if (result != OPAL_SUCCESS) return result;
    cm = mca_pml;
    mca_pml.pml_send = send_now;
    mca_pml.pml_isend = start_send;
    mca_pml.pml_recv = receive_now;
    mca_pml.pml_irecv = start_receive;
    return OMPI_SUCCESS;
}

void shim_close_shortcut(void)
{
    if (mca_pml.pml_send != send_now) return;
    mca_pml.pml_send = cm.pml_send;
    mca_pml.pml_isend = cm.pml_isend;
    mca_pml.pml_recv = cm.pml_recv;
    mca_pml.pml_irecv = cm.pml_irecv;
    OBJ_DESTRUCT(&spare_receives);
}
