/* Tells the registration cache of every page that leaves the process. */
#include "shim.h"

#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "opal/mca/memory/base/base.h"
#include "opal/mca/patcher/patcher.h"
#include "opal/memoryhooks/memory.h"
#include "opal/memoryhooks/memory_internal.h"

static bool watching;
/* A page whose release we wait to hear of, while testing the hooks. */
static void *volatile awaited;

/* Runs inside free() or munmap(), on any thread. */
static void on_release(void *start, size_t len, void *unused, bool from_allocator)
{
    if (start == awaited) awaited = NULL;
    rustmx_memory_released((uintptr_t)start, len);
}

/* In place of Open MPI's own hook, which does not report the pages that MREMAP_FIXED replaces. */
static void *hooked_mremap(void *start, size_t old_len, size_t new_len, int flags, void *destination)
{
    if (old_len > 0) opal_mem_hooks_release_hook(start, old_len, true);
    if (flags & MREMAP_FIXED) opal_mem_hooks_release_hook(destination, new_len, true);
    return (void *)syscall(SYS_mremap, start, old_len, new_len, flags, flags & MREMAP_FIXED ? destination : NULL);
}

/* Another library may have hooked the same calls, so only trying them shows whose hooks run. */
static bool hooks_fire(void)
{
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    int flags = MAP_PRIVATE | MAP_ANONYMOUS;
    char *pages = mmap(NULL, 2 * page, PROT_NONE, flags, -1, 0);
    if (pages == MAP_FAILED) return false;

    awaited = pages;
    bool fired = mmap(pages, page, PROT_NONE, flags | MAP_FIXED, -1, 0) == pages && !awaited;
    awaited = pages;
    fired &= madvise(pages, page, MADV_DONTNEED) == 0 && !awaited;
    awaited = pages;
    bool moved = mremap(pages + page, page, page, MREMAP_MAYMOVE | MREMAP_FIXED, pages) == pages;
    fired &= moved && !awaited;
    awaited = pages;
    fired &= munmap(pages, moved ? page : 2 * page) == 0 && !awaited;
    awaited = NULL;
    return fired;
}

/* Open MPI installs its hooks once in a process, and takes them out for good when their framework is closed.
 * So we never close it, and a later session finds them still in place. */
static bool install_hooks(void)
{
    const int needed = OPAL_MEMORY_FREE_SUPPORT | OPAL_MEMORY_MUNMAP_SUPPORT;
    uintptr_t original;
    return mca_base_framework_open(&opal_memory_base_framework, 0) == OPAL_SUCCESS &&
           (opal_mem_hooks_support_level() & needed) == needed && opal_patcher && opal_patcher->patch_symbol &&
           opal_patcher->patch_symbol("mremap", (uintptr_t)hooked_mremap, &original) == OPAL_SUCCESS;
}

bool shim_watch_memory(void)
{
    static bool installed;
    installed = installed || install_hooks();
    watching = installed && opal_mem_hooks_register_release(on_release, NULL) == OPAL_SUCCESS;
    return watching && hooks_fire();
}

void shim_unwatch_memory(void)
{
    if (watching) opal_mem_hooks_unregister_release(on_release);
    watching = false;
}
