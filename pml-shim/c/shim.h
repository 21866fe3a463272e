/* What the C files of the library share. `pml/` is our own table of PML functions, and `cm/` the MTL under cm's. */
#pragma once

#include "ompi_config.h"

#include "ompi/communicator/communicator.h"
#include "ompi/datatype/ompi_datatype.h"
#include "ompi/mca/mtl/mtl.h"
#include "ompi/mca/pml/pml.h"
#include "ompi/proc/proc.h"
#include "opal/datatype/opal_convertor.h"

#define OMPI_AT_LEAST(major, minor, release)                                                \
    (OMPI_MAJOR_VERSION * 1000000 + OMPI_MINOR_VERSION * 1000 + OMPI_RELEASE_VERSION >= \
     (major) * 1000000 + (minor) * 1000 + (release))

#if !OMPI_AT_LEAST(4, 1, 0) || OMPI_AT_LEAST(5, 1, 0)
#error "rustmx supports Open MPI 4.1 and 5.0 only"
#elif OMPI_AT_LEAST(5, 0, 0)
#include "ompi/runtime/ompi_rte.h"
#else
#include "ompi/mca/rte/rte.h"
#endif

#if MCA_ompi_pml_DIRECT_CALL
#error "rustmx needs an Open MPI that chooses its PML at run time: this one was built with --enable-mca-direct"
#endif

#pragma GCC visibility push(hidden)

#include "rustmx.h"

/* Earlier releases give extended ids to derived communicators too, which contexts.c could not number. */
#define SHIM_SESSIONS OMPI_AT_LEAST(5, 0, 7)

_Static_assert(MPI_ANY_SOURCE == -1 && MPI_ANY_TAG == -1, "the engine takes wildcards as they are");

/* lifecycle.c */
extern bool shim_threaded;
extern bool shim_started;
/* Open MPI has selected us. */
extern bool shim_in_use;
void shim_give_up(const char *why);
int shim_bid(bool named);
void shim_start(bool threads);
int shim_add_procs(ompi_proc_t **procs, size_t count, int (*take_calls)(void));
void shim_stop(void);

/* gpu.c */
/* Whether a buffer may be on a GPU. */
extern bool shim_gpus;
void shim_start_gpus(void);

/* fit.c */
const char *shim_misfit(void);

/* parameters.c */
extern char **shim_settings;
int shim_register_settings(void);
void shim_follow_btl_interfaces(void);
void shim_each_parameter(void (*visit)(const char *name));

/* counters.c */
void shim_register_counters(void);

/* contexts.c */
/* Communicators made from groups are numbered above the others, whose limit is still twice ob1's. */
enum { SHIM_CONTEXTS = 1 << 24, SHIM_INDEXED_CONTEXTS = SHIM_SESSIONS ? 1 << 17 : SHIM_CONTEXTS };
int shim_add_comm(ompi_communicator_t *comm);
int shim_del_comm(ompi_communicator_t *comm);
uint64_t shim_member(void *comm, bool local, uint32_t rank);

/* names.c */
void shim_communicator_name(void *comm, char *out, size_t room);
const char *shim_collective(int32_t tag);
bool shim_is_finalizing(void);

/* layout.c */
/* Each loop that repeats doubles a type's size at least, so no type nests more of them. */
enum { SHIM_MOST_LOOPS = 64 };

/* A buffer that is not contiguous host memory, and how far it has been packed or unpacked. */
typedef struct {
    RustmxLayout summary;
    ompi_datatype_t *type;
    /* What the current entry's offsets count from. */
    uintptr_t origin;
    size_t entry, block, offset;
    unsigned depth;
    uint32_t passes_left[SHIM_MOST_LOOPS];
} layout_t;

size_t shim_pack(RustmxLayout *layout, uint8_t *out, size_t len);
void shim_unpack(RustmxLayout *layout, const uint8_t *bytes, size_t len);
RustmxEntry shim_entry(RustmxLayout *layout, size_t index);

/* probes.c */
int shim_iprobe(int source, int tag, ompi_communicator_t *comm, int *found, ompi_status_public_t *status);
int shim_improbe(int source, int tag, ompi_communicator_t *comm, int *found, struct ompi_message_t **message,
                 ompi_status_public_t *status);
uint64_t shim_redeem(struct ompi_message_t **message);

/* peers.c */
uint64_t shim_name(opal_process_name_t name);
uint32_t shim_meet(ompi_communicator_t *comm, int rank);
char *shim_node(void);
void shim_describe(uint64_t name, char *out, size_t room);

/* modex.c */
void shim_note_job(opal_process_name_t process);
bool shim_publish(const uint8_t *address, size_t len);
size_t shim_address(uint64_t name, uint8_t *out, size_t room);
void shim_publish_warnings(void);
void shim_release_warnings(void);

/* memory.c */
bool shim_watch_memory(void);

/* ptracer.c */
bool shim_readers_admitted(void);

/* osc/ */
/* Open MPI has opened our one-sided component. */
extern bool shim_has_osc;
void osc_stop(void);

/* pml/ */
int pml_open(void);
void pml_close(void);
void pml_fill_table(mca_pml_base_module_t *table);
int pml_send_bytes_and_wait(uint32_t peer, uint32_t context, uint32_t source, int32_t tag, uint8_t *base, size_t len);

#pragma GCC visibility pop

static inline uint32_t shim_context(const ompi_communicator_t *comm)
{
#if OMPI_AT_LEAST(5, 0, 0)
    return (uint32_t)(uintptr_t)comm->c_mtl_comm;
#else
    return comm->c_contextid;
#endif
}

static inline RustmxLabel shim_label(const ompi_communicator_t *comm, int source, int tag)
{
    return (RustmxLabel){shim_context(comm), (uint32_t)source, tag};
}

/* For each rank, the engine's id for it plus one, or zero until it is first sent to. cm has no use for this field. */
static inline uint32_t *shim_peers(const ompi_communicator_t *comm)
{
    return (uint32_t *)comm->c_pml_comm;
}

static inline uint32_t shim_peer(ompi_communicator_t *comm, int rank)
{
    uint32_t known = __atomic_load_n(&shim_peers(comm)[rank], __ATOMIC_RELAXED);
    return OPAL_LIKELY(known) ? known - 1 : shim_meet(comm, rank);
}

/* Keeps a communicator from being destroyed. The world never is, and under threads each count is an atomic operation. */
static inline void shim_hold_comm(ompi_communicator_t *comm)
{
    if (comm != MPI_COMM_WORLD) OBJ_RETAIN(comm);
}

/* May destroy the communicator, which calls the engine. */
static inline void shim_release_comm(ompi_communicator_t *comm)
{
    if (comm != MPI_COMM_WORLD) OBJ_RELEASE(comm);
}

static inline bool shim_is_contiguous(const ompi_datatype_t *type, size_t count)
{
    return (type->super.flags & OPAL_DATATYPE_FLAG_NO_GAPS) || count == 0 || type->super.size == 0 ||
           ((type->super.flags & OPAL_DATATYPE_FLAG_CONTIGUOUS) && count == 1);
}

static inline uint8_t *shim_first_byte(const void *buffer, const ompi_datatype_t *type)
{
    return (uint8_t *)((uintptr_t)buffer + type->super.true_lb);
}

static inline bool shim_may_have_gpus(void)
{
    return OPAL_UNLIKELY((OMPI_AT_LEAST(5, 0, 0) || OPAL_CUDA_SUPPORT) && shim_gpus);
}

/* Which GPU holds a buffer, or zero for the host. Its address may be MPI_BOTTOM, so its lowest byte decides. */
static inline size_t shim_locate(const void *buffer, size_t count, const ompi_datatype_t *type)
{
    return shim_may_have_gpus() && count > 0 && type->super.size > 0 ? rustmx_locate(shim_first_byte(buffer, type)) : 0;
}

/* Describes a buffer, through `layout` if need be. `gpu` is what `shim_locate` has said. */
static inline RustmxData shim_data(const void *buffer, size_t count, ompi_datatype_t *type, size_t gpu, layout_t *layout)
{
    size_t len = count * type->super.size;
    if (shim_is_contiguous(type, count)) {
        if (gpu) layout->summary = (RustmxLayout){.gpu = gpu};
        return (RustmxData){shim_first_byte(buffer, type), len, gpu ? &layout->summary : NULL};
    }
    layout->summary = (RustmxLayout){&type->pml_data, type->super.opt_desc.used, type->super.ub - type->super.lb,
                                     type->super.size, gpu};
    layout->type = type;
    layout->origin = (uintptr_t)buffer;
    layout->entry = layout->block = layout->offset = layout->depth = 0;
    return (RustmxData){(uint8_t *)buffer, len, &layout->summary};
}

static inline bool shim_try_send(uint32_t peer, RustmxLabel label, const RustmxData *data)
{
    if (data->layout) return rustmx_try_send_packed(peer, label, data);
    return rustmx_try_send(peer, label.context, label.source, label.tag, data->base, data->len);
}

static inline void shim_note_ending(ompi_status_public_t *out, RustmxEnding ending)
{
    out->MPI_ERROR = ending == RUSTMX_ENDING_TRUNCATED ? MPI_ERR_TRUNCATE
                     : ending == RUSTMX_ENDING_FAILED  ? MPI_ERR_OTHER
                                                       : MPI_SUCCESS;
    out->_cancelled = ending == RUSTMX_ENDING_CANCELLED;
}

static inline void shim_note_message(ompi_status_public_t *out, RustmxStatus status)
{
    out->MPI_SOURCE = (int)status.source;
    out->MPI_TAG = status.tag;
    out->_ucount = status.len;
}
