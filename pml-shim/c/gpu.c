/* Open MPI's support for GPUs: whether it has any, and on 5 its accelerator framework as a driver for the Rust half. */
#include "shim.h"

#include <dlfcn.h>

#include "opal/runtime/opal_params.h"
#include "opal/runtime/opal_progress.h"

bool shim_gpus;

#if OMPI_AT_LEAST(5, 0, 0)
#include "opal/mca/accelerator/base/base.h"

/* The thread's own, as ob1 uses. */
enum { DEVICE = MCA_ACCELERATOR_NO_DEVICE_ID };

static int is_on_gpu(size_t address)
{
    return opal_accelerator.check_addr((void *)address, &(int){DEVICE}, &(uint64_t){0});
}

static int new_stream(size_t *stream)
{
    return opal_accelerator.create_stream(DEVICE, (opal_accelerator_stream_t **)stream) ? OMPI_ERROR : OMPI_SUCCESS;
}

static int new_event(size_t *event)
{
    return opal_accelerator.create_event(DEVICE, (opal_accelerator_event_t **)event) ? OMPI_ERROR : OMPI_SUCCESS;
}

static int pin(size_t address, size_t len)
{
    return opal_accelerator.host_register(DEVICE, (void *)address, len);
}

static int copy(size_t stream, size_t to, bool to_gpu, size_t from, bool from_gpu, size_t len)
{
    opal_accelerator_transfer_type_t type = !to_gpu    ? MCA_ACCELERATOR_TRANSFER_DTOH
                                            : from_gpu ? MCA_ACCELERATOR_TRANSFER_DTOD
                                                       : MCA_ACCELERATOR_TRANSFER_HTOD;
    return opal_accelerator.mem_copy_async(DEVICE, DEVICE, (void *)to, (void *)from, len, (void *)stream, type);
}

static int record(size_t event, size_t stream)
{
    return opal_accelerator.record_event(DEVICE, (void *)event, (void *)stream);
}

static int has_happened(size_t event)
{
    int result = opal_accelerator.query_event(DEVICE, (void *)event);
    return result == OPAL_SUCCESS ? 1 : result == OPAL_ERR_RESOURCE_BUSY ? 0 : result;
}

void shim_start_gpus(void)
{
    static const RustmxAccelerator accelerator = {is_on_gpu, new_stream, new_event, pin, copy, record, has_happened};
    const char *vendor = opal_accelerator_base_selected_component.base_version.mca_component_name;
    shim_gpus = strcmp(vendor, "null") != 0 && rustmx_start_gpus((const char *const *)shim_settings, vendor, &accelerator);
}

#else

/* Collectives make copies of their own, and know GPU memory only once some component has made this call. Its library
 * lies beside Open MPI's, unless it is part of that. */
static void start_open_mpi_cuda(void)
{
    Dl_info opal;
    char path[PATH_MAX];
    void *library = NULL;
    if (dladdr(opal_progress, &opal) && strrchr(opal.dli_fname, '/')) {
        int folder = (int)(strrchr(opal.dli_fname, '/') - opal.dli_fname);
        snprintf(path, sizeof path, "%.*s/libmca_common_cuda.so.40", folder, opal.dli_fname);
        library = dlopen(path, RTLD_NOW | RTLD_NODELETE);
    }
    int (*start)(void) = dlsym(library ? library : RTLD_DEFAULT, "mca_common_cuda_stage_one_init");
    if (start) start();
}

void shim_start_gpus(void)
{
    shim_gpus = OPAL_CUDA_SUPPORT && opal_cuda_support && rustmx_start_gpus((const char *const *)shim_settings, "cuda", NULL);
    if (shim_gpus) start_open_mpi_cuda();
}

#endif
