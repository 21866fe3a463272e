/* Run by the build, and no part of the component: fails unless the component fits the Open MPI that it is linked to. */
#include "c/shim.h"

int main(void)
{
    const char *misfit = shim_misfit();
    if (misfit) printf("%s was built for %s", mca_mtl_rustmx_component.mtl_version.mca_component_name, misfit);
    return misfit != NULL;
}
