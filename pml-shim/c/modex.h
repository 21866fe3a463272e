/* The store through which the launcher lets ranks publish and look up values, in the words of either version. */
#pragma once

#include "shim.h"

#if OMPI_AT_LEAST(5, 0, 0)
#include "opal/mca/pmix/pmix-internal.h"
#define OPAL_PMIX_GLOBAL PMIX_GLOBAL
#define OPAL_PMIX_HOSTNAME PMIX_HOSTNAME
#undef OPAL_STRING
#define OPAL_STRING PMIX_STRING
#else
#include "opal/mca/pmix/pmix.h"
#endif

static inline opal_process_name_t process_name(uint64_t name)
{
    return (opal_process_name_t){.jobid = name >> 32, .vpid = (uint32_t)name};
}
