/* Puts, gets and accumulates, and their requests. */
#include "osc.h"

/* An operation that the program holds a request for, or whose result must be unpacked. */
typedef struct {
    ompi_request_t mpi;
    RustmxRequest engine;
    buffer_t result;
} operation_t;

/* One of the origin's buffers. */
typedef struct {
    const void *start;
    int count;
    ompi_datatype_t *type;
} side_t;

#define NOTHING ((side_t){NULL, 0, MPI_BYTE})

static bool end_operation(RustmxRequest *request, RustmxEnding ending, RustmxStatus status, bool in_progress)
{
    operation_t *operation = (operation_t *)((char *)request - offsetof(operation_t, engine));
    pml_release_buffer(&operation->result);
    operation->mpi.req_status.MPI_ERROR = ending == RUSTMX_ENDING_FAILED ? MPI_ERR_OTHER : MPI_SUCCESS;
    ompi_request_complete(&operation->mpi, true);
    OBJ_RELEASE(operation);
    return true;
}

static int free_request(ompi_request_t **request)
{
    OMPI_REQUEST_FINI(*request);
    OBJ_RELEASE(*request);
    *request = MPI_REQUEST_NULL;
    return OMPI_SUCCESS;
}

static int cancel_request(ompi_request_t *request, int flag)
{
    return MPI_ERR_REQUEST;
}

static OBJ_CLASS_INSTANCE(operation_t, ompi_request_t, NULL, NULL);

/* Its one reference ends with the operation. */
static operation_t *new_operation(ompi_win_t *win)
{
    operation_t *operation = OBJ_NEW(operation_t);
    if (!operation) return NULL;
    OMPI_REQUEST_INIT(&operation->mpi, false);
    operation->mpi.req_type = OMPI_REQUEST_WIN;
    operation->mpi.req_state = OMPI_REQUEST_ACTIVE;
    operation->mpi.req_mpi_object.win = win;
    operation->mpi.req_status = ompi_status_empty;
    operation->mpi.req_free = free_request;
    operation->mpi.req_cancel = cancel_request;
    operation->engine = (RustmxRequest){.end = end_operation};
    return operation;
}

static inline int issue(RustmxDeed deed, side_t data, const void *compare, side_t result, int rank, ptrdiff_t place,
                        int count, ompi_datatype_t *type, ompi_op_t *op, ompi_win_t *win, ompi_request_t **request)
{
    if (OPAL_UNLIKELY(ompi_win_peer_invalid(win, rank))) return MPI_ERR_RANK;
    const opal_datatype_t *shape = &type->super;
    RustmxOrder order = {
        .deed = deed,
        .target = {(uint32_t)rank, place, (size_t)count, shape->size, shape->true_lb, shape->true_ub, shape->ub - shape->lb, NULL},
    };
    int code = op ? osc_describe_reduction(&order, op, type) : OMPI_SUCCESS;
    if (OPAL_UNLIKELY(code != OMPI_SUCCESS)) return code;
    if (op == MPI_NO_OP) data = NOTHING;

    layout_t target_layout, data_layout, compare_layout;
    order.target.layout = shim_data(NULL, (size_t)count, type, 0, &target_layout).layout;
    order.data = shim_data(data.start, (size_t)data.count, data.type, shim_locate(data.start, (size_t)data.count, data.type), &data_layout);
    RustmxData compared;
    if (deed == RUSTMX_DEED_COMPARE_SWAP) {
        compared = shim_data(compare, 1, type, shim_locate(compare, 1, type), &compare_layout);
        order.compare = &compared;
    }
    size_t gpu = shim_locate(result.start, (size_t)result.count, result.type);
    if (OPAL_LIKELY(!request && !gpu && shim_is_contiguous(result.type, (size_t)result.count))) {
        order.result = (RustmxData){shim_first_byte(result.start, result.type), result.count * result.type->super.size, NULL};
        return osc_code(win, rustmx_window_issue(osc_window(win), &order));
    }

    operation_t *operation = new_operation(win);
    if (!operation) return MPI_ERR_NO_MEM;
    pml_describe_on(gpu, &operation->result, result.start, (size_t)result.count, result.type);
    order.result = operation->result.data;
    order.request = &operation->engine;
    /* The program's, or ours for now. */
    OBJ_RETAIN(operation);
    code = osc_code(win, rustmx_window_issue(osc_window(win), &order));
    if (code != OMPI_SUCCESS) end_operation(&operation->engine, RUSTMX_ENDING_FAILED, (RustmxStatus){0}, true);
    if (request && code == OMPI_SUCCESS) *request = &operation->mpi;
    else OBJ_RELEASE(operation);
    return code;
}

static int rput(const void *origin, int origin_count, ompi_datatype_t *origin_type, int rank, ptrdiff_t place, int count,
                ompi_datatype_t *type, ompi_win_t *win, ompi_request_t **request)
{
    return issue(RUSTMX_DEED_PUT, (side_t){origin, origin_count, origin_type}, NULL, NOTHING, rank, place, count, type, NULL,
                 win, request);
}

static int rget(void *origin, int origin_count, ompi_datatype_t *origin_type, int rank, ptrdiff_t place, int count,
                ompi_datatype_t *type, ompi_win_t *win, ompi_request_t **request)
{
    return issue(RUSTMX_DEED_GET, NOTHING, NULL, (side_t){origin, origin_count, origin_type}, rank, place, count, type, NULL,
                 win, request);
}

static int raccumulate(const void *origin, int origin_count, ompi_datatype_t *origin_type, int rank, ptrdiff_t place,
                       int count, ompi_datatype_t *type, ompi_op_t *op, ompi_win_t *win, ompi_request_t **request)
{
    if (op == MPI_NO_OP) return MPI_ERR_OP;
    return issue(RUSTMX_DEED_ACCUMULATE, (side_t){origin, origin_count, origin_type}, NULL, NOTHING, rank, place, count, type,
                 op, win, request);
}

static int rget_accumulate(const void *origin, int origin_count, ompi_datatype_t *origin_type, void *result,
                           int result_count, ompi_datatype_t *result_type, int rank, ptrdiff_t place, int count,
                           ompi_datatype_t *type, ompi_op_t *op, ompi_win_t *win, ompi_request_t **request)
{
    return issue(RUSTMX_DEED_FETCH, (side_t){origin, origin_count, origin_type}, NULL,
                 (side_t){result, result_count, result_type}, rank, place, count, type, op, win, request);
}

static int put(const void *origin, int origin_count, ompi_datatype_t *origin_type, int rank, ptrdiff_t place, int count,
               ompi_datatype_t *type, ompi_win_t *win)
{
    return rput(origin, origin_count, origin_type, rank, place, count, type, win, NULL);
}

static int get(void *origin, int origin_count, ompi_datatype_t *origin_type, int rank, ptrdiff_t place, int count,
               ompi_datatype_t *type, ompi_win_t *win)
{
    return rget(origin, origin_count, origin_type, rank, place, count, type, win, NULL);
}

static int accumulate(const void *origin, int origin_count, ompi_datatype_t *origin_type, int rank, ptrdiff_t place,
                      int count, ompi_datatype_t *type, ompi_op_t *op, ompi_win_t *win)
{
    return raccumulate(origin, origin_count, origin_type, rank, place, count, type, op, win, NULL);
}

static int get_accumulate(const void *origin, int origin_count, ompi_datatype_t *origin_type, void *result,
                          int result_count, ompi_datatype_t *result_type, int rank, ptrdiff_t place, int count,
                          ompi_datatype_t *type, ompi_op_t *op, ompi_win_t *win)
{
    return rget_accumulate(origin, origin_count, origin_type, result, result_count, result_type, rank, place, count, type, op,
                           win, NULL);
}

static int fetch_and_op(const void *origin, void *result, ompi_datatype_t *type, int rank, ptrdiff_t place, ompi_op_t *op,
                        ompi_win_t *win)
{
    return get_accumulate(origin, 1, type, result, 1, type, rank, place, 1, type, op, win);
}

static int compare_and_swap(const void *origin, const void *compare, void *result, ompi_datatype_t *type, int rank,
                            ptrdiff_t place, ompi_win_t *win)
{
    if (!ompi_datatype_is_predefined(type)) return MPI_ERR_TYPE;
    return issue(RUSTMX_DEED_COMPARE_SWAP, (side_t){origin, 1, type}, compare, (side_t){result, 1, type}, rank, place, 1, type,
                 NULL, win, NULL);
}

void osc_fill_operations(ompi_osc_base_module_t *functions)
{
    functions->osc_put = put;
    functions->osc_get = get;
    functions->osc_accumulate = accumulate;
    functions->osc_get_accumulate = get_accumulate;
    functions->osc_fetch_and_op = fetch_and_op;
    functions->osc_compare_and_swap = compare_and_swap;
    functions->osc_rput = rput;
    functions->osc_rget = rget;
    functions->osc_raccumulate = raccumulate;
    functions->osc_rget_accumulate = rget_accumulate;
}
