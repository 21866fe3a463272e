/* Whether another library has set PR_SET_PTRACER_ANY for its own single copy. The kernel cannot be asked, and a grant of
 * ours would replace that one. */
#include "shim.h"

#include <dlfcn.h>

#include "opal/mca/base/mca_base_var.h"

/* A component's variables go when it is closed. */
static bool open_mpi_uses_cma(void)
{
#if OMPI_AT_LEAST(5, 0, 0)
    return mca_base_var_find("opal", "smsc", "cma", "priority") >= 0;
#else
    enum { VADER_CMA = 1 };
    const int *mechanism;
    int index = mca_base_var_find("opal", "btl", "vader", "single_copy_mechanism");
    return index >= 0 && mca_base_var_get_value(index, &mechanism, NULL, NULL) == OPAL_SUCCESS && *mechanism == VADER_CMA;
#endif
}

bool shim_readers_admitted(void)
{
    void *ucx = dlopen("libuct_cma.so.0", RTLD_LAZY | RTLD_NOLOAD);
    if (ucx) dlclose(ucx);
    return ucx || open_mpi_uses_cma();
}
