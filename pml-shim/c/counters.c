/* The counters of mtl_rustmx_stats, as MPI_T performance variables. */
#include "shim.h"

#include "opal/mca/base/mca_base_pvar.h"

static int read_counter(const mca_base_pvar_t *variable, void *value, void *object)
{
    *(unsigned long long *)value = rustmx_counter_value((uintptr_t)variable->ctx, shim_in_use);
    return OMPI_SUCCESS;
}

void shim_register_counters(void)
{
    RustmxCounter counter;
    for (uintptr_t i = 0; (counter = rustmx_counter(i)).name; i++) {
        const char *help = counter.is_peak ? "The most that this rank has held at once."
                                           : "A running total for this rank. Messages and bytes are those sent.";
        int kind = counter.is_peak ? MCA_BASE_PVAR_CLASS_HIGHWATERMARK : MCA_BASE_PVAR_CLASS_COUNTER;
        mca_base_pvar_register("ompi", "mtl", "rustmx", counter.name, help, OPAL_INFO_LVL_4, kind,
                               MCA_BASE_VAR_TYPE_UNSIGNED_LONG_LONG, NULL, MCA_BASE_VAR_BIND_NO_OBJECT,
                               MCA_BASE_PVAR_FLAG_READONLY | MCA_BASE_PVAR_FLAG_CONTINUOUS | MCA_BASE_PVAR_FLAG_IWG,
                               read_counter, NULL, NULL, (void *)i);
    }
}
