/* Run by the build, and no part of the component: fails unless the component fits the Open MPI that it is linked to. */
#include "c/osc/osc.h"

extern mca_mtl_base_component_2_0_0_t mca_mtl_rustmx_component;
extern mca_pml_base_component_t mca_pml_rustmx_component;
extern ompi_osc_base_component_t mca_osc_rustmx_component;
/* So that the linker must find all that they need. */
__attribute__((visibility("default"))) void *components[] = {&mca_mtl_rustmx_component, &mca_pml_rustmx_component,
                                                             &mca_osc_rustmx_component};

int main(void)
{
    if (!*(void *volatile *)components) return 1;
    const char *misfit = shim_misfit();
    if (misfit) printf("rustmx was built for %s", misfit);
    return misfit != NULL;
}
