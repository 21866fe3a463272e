/* Preloaded, makes a rank's surroundings look as the PRETEND_ variables say. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/types.h>
#include <time.h>

/* As opal/class/opal_object.h has it, in every release. */
typedef struct {
    void *name, *parent, *construct, *destruct;
    int initialized, depth;
    void *constructors, *destructors;
    size_t cls_sizeof;
} opal_class_t;

int PMPI_Get_library_version(char *version, int *len)
{
    int (*real)(char *, int *) = dlsym(RTLD_NEXT, "PMPI_Get_library_version");
    if (!getenv("PRETEND_RELEASE")) return real(version, len);
    *len = sprintf(version, "Open MPI v%s, package: another", getenv("PRETEND_RELEASE"));
    return 0;
}

int open64(const char *path, int flags, mode_t mode)
{
    int (*real)(const char *, int, ...) = dlsym(RTLD_NEXT, "open64");
    if (!getenv("PRETEND_NO_FOLDER") || !strstr(path, "rustmx-said")) return real(path, flags, mode);
    errno = ENOENT;
    return -1;
}

/* For rustmx alone. Rust's standard library panics when its clock fails. */
int clock_gettime(clockid_t clock, struct timespec *time)
{
    int (*real)(clockid_t, struct timespec *) = dlsym(RTLD_NEXT, "clock_gettime");
    Dl_info caller;
    if (!getenv("PRETEND_NO_CLOCK") || !dladdr(__builtin_return_address(0), &caller) ||
        !strstr(caller.dli_fname, "mca_mtl_rustmx"))
        return real(clock, time);
    errno = EINVAL;
    return -1;
}

__attribute__((constructor)) static void lengthen_convertor(void)
{
    opal_class_t *class = dlsym(RTLD_DEFAULT, "opal_convertor_t_class");
    if (class && getenv("PRETEND_LONGER_CONVERTOR")) class->cls_sizeof += 16;
}
