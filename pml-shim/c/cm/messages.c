/* The MTL's sends, receives, probes and cancels. Trouble with a message comes in its status, except in a collective. */
#include "cm.h"

#include "../collectives.h"
#include "ompi/message/message.h"

opal_atomic_int32_t cm_buffered_sends;

/* The convertor's own flag will not do: it is for the buffer's address, which may be MPI_BOTTOM. */
static inline RustmxData data_at(const void *buffer, opal_convertor_t *convertor, layout_t *layout)
{
    ompi_datatype_t *type = (ompi_datatype_t *)convertor->pDesc;
    return shim_data(buffer, convertor->count, type, shim_locate(buffer, convertor->count, type), layout);
}

static inline RustmxData data_of(opal_convertor_t *convertor, layout_t *layout)
{
    return data_at(convertor->pBaseBuf, convertor, layout);
}

/* For a contiguous Send or Isend, cm 4.1 fills in only part of the convertor, and none of the type's flags. */
static inline RustmxData data_to_send(opal_convertor_t *convertor, layout_t *layout)
{
#if !OMPI_AT_LEAST(5, 0, 0)
    if (OPAL_LIKELY(!(convertor->flags & CONVERTOR_SEND))) {
        /* Up to 4.1.5 the pointer already includes the type's offset. */
        ptrdiff_t offset = convertor->pDesc->true_lb;
        uintptr_t first = (uintptr_t)convertor->pBaseBuf + (OMPI_AT_LEAST(4, 1, 6) ? offset : 0);
        if (shim_may_have_gpus()) return data_at((void *)(first - offset), convertor, layout);
        return (RustmxData){(uint8_t *)first, convertor->local_size, NULL};
    }
#endif
    return data_of(convertor, layout);
}

static bool end(RustmxRequest *engine_request, RustmxEnding ending, RustmxStatus status, bool in_progress)
{
    cm_request_t *request = (cm_request_t *)((char *)engine_request - offsetof(cm_request_t, engine));
    ompi_request_t *mpi_request = request->super.ompi_req;
    if (!in_progress && shim_awaits_progress(mpi_request, ending)) return false;
    shim_note_ending(&mpi_request->req_status, ending);
    if (!request->is_send) shim_note_message(&mpi_request->req_status, status);
    /* Open MPI's own signal does not release earlier stores. */
    __atomic_thread_fence(__ATOMIC_RELEASE);
    if (request->guarded) cm_complete_guarded(request);
    else request->super.completion_callback(&request->super);
    return true;
}

static inline cm_request_t *prepare(mca_mtl_request_t *mtl_request, bool is_send)
{
    cm_request_t *request = (cm_request_t *)mtl_request;
    request->engine.at_once = NULL;
    request->engine.end = end;
    request->guarded = false;
    request->is_send = is_send;
    return request;
}

/* What a call returns that has started an operation of a collective. cm leaks the request of a call that fails. */
static int collective_result(ompi_request_t *request)
{
    if (!shim_has_failed(request) || request->req_persistent) return OMPI_SUCCESS;
    ompi_request_free(&request);
    return MPI_ERR_OTHER;
}

static inline bool sent_at_once(uint32_t peer, RustmxLabel label, const RustmxData *data, mca_pml_base_send_mode_t mode)
{
    return mode != MCA_PML_BASE_SEND_SYNCHRONOUS && shim_try_send(peer, label, data);
}

static void wake(mca_mtl_request_t *mtl_request)
{
    ompi_request_complete(mtl_request->ompi_req, true);
}

static int send_now(mca_mtl_base_module_t *mtl, ompi_communicator_t *comm, int dest, int tag,
                    opal_convertor_t *convertor, mca_pml_base_send_mode_t mode)
{
    cm_request_t request;
    uint32_t peer = shim_peer(comm, dest);
    RustmxLabel label = shim_label(comm, comm->c_my_rank, tag);
    RustmxData data = data_to_send(convertor, &request.layout);
    if (OPAL_LIKELY(sent_at_once(peer, label, &data, mode))) return OMPI_SUCCESS;

    ompi_request_t waiter;
    waiter.req_complete = REQUEST_PENDING;
    waiter.req_complete_cb = NULL;
    request.super = (mca_mtl_request_t){&waiter, wake};
    rustmx_send(peer, label, mode == MCA_PML_BASE_SEND_SYNCHRONOUS, &data, &prepare(&request.super, true)->engine);
    ompi_request_wait_completion(&waiter);
    return waiter.req_status.MPI_ERROR;
}

static int start_send(mca_mtl_base_module_t *mtl, ompi_communicator_t *comm, int dest, int tag,
                      opal_convertor_t *convertor, mca_pml_base_send_mode_t mode, bool blocking,
                      mca_mtl_request_t *mtl_request)
{
    static unsigned sends;
    cm_request_t *request = (cm_request_t *)mtl_request;
    ompi_request_t *mpi_request = mtl_request->ompi_req;
    uint32_t peer = shim_peer(comm, dest);
    RustmxLabel label = shim_label(comm, comm->c_my_rank, tag);
    RustmxData data = data_to_send(convertor, &request->layout);
    /* cm leaves the last use's error in a recycled request. */
    mpi_request->req_status.MPI_ERROR = MPI_SUCCESS;
    if (shim_is_collective(tag) && !mpi_request->req_complete_cb && shim_breaks_recursion(tag, &sends)) {
        mpi_request->req_complete_cb = shim_await_progress;
    } else if (OPAL_LIKELY(!mpi_request->req_complete_cb && sent_at_once(peer, label, &data, mode))) {
        cm_plug_type_leak(mpi_request);
        mtl_request->completion_callback(mtl_request);
        return OMPI_SUCCESS;
    }
    bool buffered = request->buffered = mode == MCA_PML_BASE_SEND_BUFFERED;
    cm_guard(prepare(mtl_request, true));
    if (buffered) OPAL_THREAD_ADD_FETCH32(&cm_buffered_sends, 1);
    rustmx_send(peer, label, mode == MCA_PML_BASE_SEND_SYNCHRONOUS, &data, &request->engine);
    if (buffered) rustmx_detach(&request->engine);
    return shim_is_collective(tag) ? collective_result(mpi_request) : OMPI_SUCCESS;
}

static inline cm_request_t *prepare_receive(mca_mtl_request_t *mtl_request, const opal_convertor_t *convertor)
{
    cm_request_t *request = prepare(mtl_request, false);
    if (OPAL_UNLIKELY(shim_threaded) && !cm_is_blocking(request, convertor)) cm_guard(request);
    return request;
}

static int start_receive(mca_mtl_base_module_t *mtl, ompi_communicator_t *comm, int source, int tag,
                         opal_convertor_t *convertor, mca_mtl_request_t *mtl_request)
{
    static unsigned receives;
    cm_request_t *request = prepare_receive(mtl_request, convertor);
    ompi_request_t *mpi_request = mtl_request->ompi_req;
    bool collective = shim_is_collective(tag) && !cm_is_blocking(request, convertor);
    if (collective && !mpi_request->req_complete_cb && shim_breaks_recursion(tag, &receives))
        mpi_request->req_complete_cb = shim_await_progress;
    RustmxData data = data_of(convertor, &request->layout);
    rustmx_receive(shim_label(comm, source, tag), &data, &request->engine);
    return collective ? collective_result(mpi_request) : OMPI_SUCCESS;
}

static int start_matched_receive(mca_mtl_base_module_t *mtl, opal_convertor_t *convertor, ompi_message_t **message,
                                 mca_mtl_request_t *mtl_request)
{
    /* cm's request holds it now. */
    shim_release_comm((*message)->comm);
    cm_request_t *request = prepare_receive(mtl_request, convertor);
    RustmxData data = data_of(convertor, &request->layout);
    rustmx_receive_claimed(shim_redeem(message), &data, &request->engine);
    return OMPI_SUCCESS;
}

static int iprobe(mca_mtl_base_module_t *mtl, ompi_communicator_t *comm, int source, int tag, int *found,
                  ompi_status_public_t *status)
{
    return shim_iprobe(source, tag, comm, found, status);
}

static int improbe(mca_mtl_base_module_t *mtl, ompi_communicator_t *comm, int source, int tag, int *found,
                   ompi_message_t **message, ompi_status_public_t *status)
{
    return shim_improbe(source, tag, comm, found, message, status);
}

static int cancel(mca_mtl_base_module_t *mtl, mca_mtl_request_t *mtl_request, int flag)
{
    /* cm also passes requests that never started or were sent at once, whose part of ours holds rubbish. */
    cm_request_t *request = (cm_request_t *)mtl_request;
    ompi_request_t *mpi_request = mtl_request->ompi_req;
    if (mpi_request->req_state == OMPI_REQUEST_ACTIVE && !REQUEST_COMPLETE(mpi_request))
        rustmx_cancel(&request->engine, request->is_send);
    return OMPI_SUCCESS;
}

void cm_fill_module(mca_mtl_base_module_t *module)
{
    module->mtl_send = send_now;
    module->mtl_isend = start_send;
    module->mtl_irecv = start_receive;
    module->mtl_iprobe = iprobe;
    module->mtl_imrecv = start_matched_receive;
    module->mtl_improbe = improbe;
    module->mtl_cancel = cancel;
}
