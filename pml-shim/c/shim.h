/* What the C files of the component share. */
#pragma once

#include "ompi_config.h"

#include "ompi/communicator/communicator.h"
#include "ompi/mca/mtl/mtl.h"
#include "ompi/proc/proc.h"
#include "opal/datatype/opal_convertor.h"

#if OMPI_MAJOR_VERSION == 4 && OMPI_MINOR_VERSION == 1
#include "ompi/mca/rte/rte.h"
#elif OMPI_MAJOR_VERSION == 5 && OMPI_MINOR_VERSION == 0
#include "ompi/runtime/ompi_rte.h"
#else
#error "rustmx supports Open MPI 4.1 and 5.0 only"
#endif

#include "rustmx.h"

/* Earlier releases give extended ids to derived communicators too, which contexts.c could not number. */
#define SHIM_SESSIONS (OMPI_MAJOR_VERSION == 5 && OMPI_RELEASE_VERSION >= 7)

_Static_assert(MPI_ANY_SOURCE == -1 && MPI_ANY_TAG == -1, "the engine takes wildcards as they are");

/* cm puts this at the end of its request, and neither clears nor constructs it. */
typedef struct {
    mca_mtl_request_t super;
    RustmxRequest engine;
    /* The user, and each operation in flight. Of cm's requests, only guarded ones are counted: see completion.c. */
    int32_t owners;
    bool guarded;
    bool is_send;
    bool buffered;
} request_t;

/* component.c */
extern mca_mtl_base_component_2_0_0_t mca_mtl_rustmx_component;
extern __attribute__((visibility("hidden"))) bool shim_threaded;
extern bool shim_in_use;

/* fit.c */
const char *shim_misfit(void);

/* parameters.c */
extern char **shim_settings;
int shim_register_settings(void);
void shim_each_parameter(void (*visit)(const char *name));

/* counters.c */
void shim_register_counters(void);

/* contexts.c */
/* Communicators made from groups are numbered above the others, whose limit is still twice ob1's. */
enum { SHIM_CONTEXTS = 1 << 24, SHIM_INDEXED_CONTEXTS = SHIM_SESSIONS ? 1 << 17 : SHIM_CONTEXTS };
int shim_add_comm(mca_mtl_base_module_t *mtl, ompi_communicator_t *comm);
int shim_del_comm(mca_mtl_base_module_t *mtl, ompi_communicator_t *comm);
ompi_communicator_t *shim_communicator(uint32_t context);

/* messages.c */
int shim_send(mca_mtl_base_module_t *mtl, ompi_communicator_t *comm, int dest, int tag, opal_convertor_t *convertor,
              mca_pml_base_send_mode_t mode);
int shim_isend(mca_mtl_base_module_t *mtl, ompi_communicator_t *comm, int dest, int tag, opal_convertor_t *convertor,
               mca_pml_base_send_mode_t mode, bool blocking, mca_mtl_request_t *mtl_request);
int shim_irecv(mca_mtl_base_module_t *mtl, ompi_communicator_t *comm, int source, int tag, opal_convertor_t *convertor,
               mca_mtl_request_t *mtl_request);
int shim_iprobe(mca_mtl_base_module_t *mtl, ompi_communicator_t *comm, int source, int tag, int *found,
                ompi_status_public_t *status);
int shim_improbe(mca_mtl_base_module_t *mtl, ompi_communicator_t *comm, int source, int tag, int *found,
                 struct ompi_message_t **message, ompi_status_public_t *status);
int shim_imrecv(mca_mtl_base_module_t *mtl, opal_convertor_t *convertor, struct ompi_message_t **message,
                mca_mtl_request_t *mtl_request);
int shim_cancel(mca_mtl_base_module_t *mtl, mca_mtl_request_t *mtl_request, int flag);

/* completion.c */
void shim_wake(mca_mtl_request_t *mtl_request);
void shim_guard(request_t *request, const opal_convertor_t *convertor);
void shim_complete(RustmxRequest *engine_request, RustmxEnding ending, RustmxStatus status);

/* datatype.c */
size_t shim_pack(void *convertor, uint8_t *out, size_t len);
void shim_unpack(void *convertor, const uint8_t *bytes, size_t len);
RustmxDatatype shim_datatype(void *convertor);
RustmxEntry shim_entry(void *convertor, size_t index);

/* peers.c */
uint64_t shim_name(opal_process_name_t name);
uint32_t shim_meet(ompi_communicator_t *comm, int rank);
bool shim_publish(const uint8_t *address, size_t len);
size_t shim_address(uint64_t name, uint8_t *out, size_t room);
char *shim_node(void);
void shim_describe(uint64_t name, char *out, size_t room);
void shim_publish_warnings(void);
void shim_release_warnings(void);
bool shim_member(uint32_t context, uint32_t rank, uint64_t *name);

/* memory.c */
bool shim_watch_memory(void);

/* ptracer.c */
bool shim_readers_admitted(void);

/* shortcut.c */
int shim_open_shortcut(void);
void shim_close_shortcut(void);
int shim_send_and_wait(uint32_t peer, uint32_t context, uint32_t source, int32_t tag, uint8_t *base, size_t len);

/* bsend.c */
void shim_wrap_bsend_init(void);
void shim_unwrap_bsend_init(void);

static inline uint32_t shim_context(const ompi_communicator_t *comm)
{
#if OMPI_MAJOR_VERSION == 4
    return comm->c_contextid;
#else
    return (uint32_t)(uintptr_t)comm->c_mtl_comm;
#endif
}

/* For each rank, the engine's id for it plus one, or zero until it is first sent to. cm has no use for this field. */
static inline uint32_t *shim_peers(const ompi_communicator_t *comm)
{
    return (uint32_t *)comm->c_pml_comm;
}

static inline bool shim_on_device(const opal_convertor_t *convertor)
{
#if OMPI_MAJOR_VERSION == 4
    return OPAL_CUDA_SUPPORT && (convertor->flags & (CONVERTOR_CUDA | CONVERTOR_CUDA_UNIFIED));
#else
    return opal_convertor_on_device(convertor);
#endif
}
