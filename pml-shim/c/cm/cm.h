/* The MTL under cm's own requests. */
#pragma once

#include "../shim.h"

#if !OMPI_AT_LEAST(5, 0, 0)
typedef volatile int32_t opal_atomic_int32_t;
#endif

#pragma GCC visibility push(hidden)

/* cm puts this at the end of its request, and neither clears nor constructs it. */
typedef struct {
    mca_mtl_request_t super;
    RustmxRequest engine;
    /* The user, and each operation in flight. Only guarded requests are counted: see guard.c. */
    int32_t owners;
    bool guarded;
    bool is_send;
    bool buffered;
    layout_t layout;
} cm_request_t;

/* messages.c */
void cm_fill_module(mca_mtl_base_module_t *module);
/* Buffered sends that hold room in the attached buffer. */
extern opal_atomic_int32_t cm_buffered_sends;

/* guard.c */
bool cm_is_blocking(const cm_request_t *request, const opal_convertor_t *convertor);
void cm_guard(cm_request_t *request);
void cm_complete_guarded(cm_request_t *request);
void cm_plug_type_leak(ompi_request_t *send);

/* repairs.c */
void cm_repair_table(void);

/* bsend_init.c */
int cm_bsend_init(const void *buffer, size_t count, ompi_datatype_t *type, int dest, int tag, ompi_communicator_t *comm,
                  ompi_request_t **request);

#pragma GCC visibility pop

/* These releases take a reference to a send's datatype where they should give one up. */
#define CM_LEAKS_TYPES (!OMPI_AT_LEAST(4, 1, 7) || (OMPI_AT_LEAST(5, 0, 0) && !OMPI_AT_LEAST(5, 0, 4)))
