/* Tells the registration cache of every page that leaves the process.
 *
 * Open MPI and UCX both patch munmap and its kin so that each ends in the C library's syscall(). We patch that in turn.
 * So either's hooks serve, and we also hear what they leave out, and allocators that call syscall() themselves. Any
 * library may patch the same code later, so the cache asks before each use whether the hooks still work. */
#include "shim.h"

#if defined(__x86_64__) || defined(__aarch64__)

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <link.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/shm.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "opal/mca/memory/base/base.h"
#include "opal/mca/patcher/base/base.h"

#define COUNT(array) (sizeof(array) / sizeof *(array))

/* Hearing */

/* A trial of the hooks names an address that is not aligned, or a heap that cannot be, and waits to be heard. */
enum { ODD = 1 };
#define BEYOND (1L << 60)
static volatile bool heard;

/* Runs inside free() or munmap(), on any thread. */
static void release(uintptr_t start, size_t len)
{
    if (start <= ODD && len > 0) heard = true;
    rustmx_memory_released(start, len);
}

static inline long kernel(long number, long a, long b, long c, long d, long e, long f)
{
#ifdef __x86_64__
    register long r10 __asm__("r10") = d, r8 __asm__("r8") = e, r9 __asm__("r9") = f;
    __asm__ volatile("syscall"
                     : "+a"(number)
                     : "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8), "r"(r9)
                     : "rcx", "r11", "memory");
    return number;
#else
    register long x8 __asm__("x8") = number, x0 __asm__("x0") = a, x1 __asm__("x1") = b, x2 __asm__("x2") = c;
    register long x3 __asm__("x3") = d, x4 __asm__("x4") = e, x5 __asm__("x5") = f;
    __asm__ volatile("svc 0" : "+r"(x0) : "r"(x8), "r"(x1), "r"(x2), "r"(x3), "r"(x4), "r"(x5) : "memory");
    return x0;
#endif
}

/* Linux keeps adding kinds of advice, so an unknown one is taken to discard pages. */
static bool keeps_pages(int advice)
{
    switch (advice) {
    case MADV_NORMAL:
    case MADV_RANDOM:
    case MADV_SEQUENTIAL:
    case MADV_WILLNEED:
    case MADV_DONTFORK:
    case MADV_DOFORK:
    case MADV_HUGEPAGE:
    case MADV_NOHUGEPAGE:
    case MADV_DONTDUMP:
    case MADV_DODUMP:
#ifdef MADV_POPULATE_READ
    case MADV_POPULATE_READ:
    case MADV_POPULATE_WRITE:
#endif
        return true;
    default: return false;
    }
}

/* Reports before the call, since another thread may be given the addresses as soon as it is made. */
static long hooked_syscall(long number, long a, long b, long c, long d, long e, long f)
{
    switch (number) {
    case SYS_munmap:
    case SYS_remap_file_pages: release(a, b); break;
    case SYS_mmap:
        if (d & MAP_FIXED) release(a, b);
        break;
    case SYS_mremap:
        release(a, b);
        if (d & MREMAP_FIXED) release(e, c);
        break;
    case SYS_madvise:
        if (!keeps_pages((int)c)) release(a, b);
        /* That takes the pages from every mapping of the file. */
        if ((int)c == MADV_REMOVE) release(0, SIZE_MAX);
        break;
    case SYS_brk: {
        long end = kernel(SYS_brk, 0, 0, 0, 0, 0, 0);
        if (a > 0 && a < end) release(a, end - a);
        if (a >= BEYOND) heard = true;
        break;
    }
    /* These calls do not say how far the segment reaches, or where the file is mapped. All are rare. */
    case SYS_shmdt: release(a, SIZE_MAX); break;
    case SYS_shmat:
        if (c & SHM_REMAP) release(b & -(long)SHMLBA, SIZE_MAX);
        break;
    case SYS_fallocate:
        if ((int)b & ~FALLOC_FL_KEEP_SIZE) release(0, SIZE_MAX);
        break;
#ifdef SYS_process_madvise
    case SYS_process_madvise:
#endif
    case SYS_truncate:
    case SYS_ftruncate: release(0, SIZE_MAX); break;
    }
    long result = kernel(number, a, b, c, d, e, f);
    if ((unsigned long)result < -4095UL) return result;
    errno = (int)-result;
    return -1;
}

#define HOOK(name)                                                    \
    static long hooked_##name(long a, long b, long c, long d, long e) \
    {                                                                 \
        return hooked_syscall(SYS_##name, a, b, c, d, e, 0);          \
    }
HOOK(fallocate)
HOOK(ftruncate)
HOOK(truncate)
HOOK(remap_file_pages)

/* Keeping watch */

static struct function {
    const char *name;
    /* Arguments with which it reports a release, and then fails. */
    long trial[6];
    /* Null if we leave the patch to others. */
    void *hook;
    unsigned char *code;
    /* What the loader binds the name to, which a preloaded library may have defined. */
    void *bound;
    /* As long as the longest patch of ours, which is aarch64's. */
    unsigned char entry[20];
} functions[] = {
    {.name = "mmap", .trial = {ODD, 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1}},
    {.name = "munmap", .trial = {ODD, 1}},
    {.name = "mremap", .trial = {ODD, 1}},
    {.name = "madvise", .trial = {ODD, 1, MADV_DONTNEED}},
    {.name = "shmat", .trial = {-1, ODD, SHM_REMAP}},
    {.name = "shmdt", .trial = {ODD}},
    {.name = "brk", .trial = {BEYOND}},
    {.name = "sbrk", .trial = {BEYOND}},
    {.name = "syscall", .trial = {SYS_munmap, ODD, 1}, .hook = hooked_syscall},
    {.name = "fallocate", .trial = {-1, FALLOC_FL_PUNCH_HOLE}, .hook = hooked_fallocate},
    {.name = "ftruncate", .trial = {-1}, .hook = hooked_ftruncate},
    {.name = "truncate", .trial = {(long)""}, .hook = hooked_truncate},
    {.name = "remap_file_pages", .trial = {ODD, 1}, .hook = hooked_remap_file_pages},
};

/* The GOT entries for those functions, in the program and in this component. Neither is ever unloaded, and a library
 * that rewrites the entries of the whole process rewrites these. */
static struct slot {
    void *volatile *address;
    void *target;
    const struct function *function;
} slots[4 * COUNT(functions)];
static size_t slot_count;

/* Gives the component an entry for each. */
__attribute__((used)) static void import_functions(void *volatile *sink)
{
    *sink = mmap, *sink = munmap, *sink = mremap, *sink = madvise;
    *sink = shmat, *sink = shmdt, *sink = brk, *sink = sbrk;
}

static void note_slots(const struct dl_phdr_info *object, const ElfW(Dyn) * dynamic)
{
    uintptr_t value[DT_NUM] = {0};
    for (; dynamic->d_tag != DT_NULL; dynamic++)
        if (dynamic->d_tag < DT_NUM) value[dynamic->d_tag] = dynamic->d_un.d_val;
    /* The loader has relocated these addresses, unless the section is read-only. */
    uintptr_t base = value[DT_SYMTAB] < object->dlpi_addr ? object->dlpi_addr : 0;
    const ElfW(Sym) *symbols = (void *)(base + value[DT_SYMTAB]);
    const char *names = (void *)(base + value[DT_STRTAB]);
    const int tables[][2] = {{DT_JMPREL, DT_PLTRELSZ}, {DT_RELA, DT_RELASZ}};
    for (size_t table = 0; table < COUNT(tables); table++) {
        const ElfW(Rela) *relocation = (void *)(base + value[tables[table][0]]);
        for (size_t left = value[tables[table][1]] / sizeof *relocation; left > 0; left--, relocation++) {
            const char *name = names + symbols[ELF64_R_SYM(relocation->r_info)].st_name;
            void **address = (void *)(object->dlpi_addr + relocation->r_offset);
            /* Any other relocation is of a variable, which its owner may change. */
            unsigned type = ELF64_R_TYPE(relocation->r_info);
            if (type == R_X86_64_64 || type == R_AARCH64_ABS64) continue;
            if (strcmp(name, "mmap64") == 0) name = "mmap";
            for (size_t i = 0; i < COUNT(functions) && slot_count < COUNT(slots); i++)
                if (strcmp(name, functions[i].name) == 0)
                    slots[slot_count++] = (struct slot){address, *address, &functions[i]};
        }
    }
}

static int note_object(struct dl_phdr_info *object, size_t size, void *objects_seen)
{
    bool is_program = (*(int *)objects_seen)++ == 0;
    for (int i = 0; i < object->dlpi_phnum; i++) {
        const ElfW(Dyn) *dynamic = (void *)(object->dlpi_addr + object->dlpi_phdr[i].p_vaddr);
        if (object->dlpi_phdr[i].p_type == PT_DYNAMIC && (is_program || dynamic == _DYNAMIC))
            note_slots(object, dynamic);
    }
    return 0;
}

/* The loader has a munmap of its own, so a library that is unloaded takes its variables away unheard. */
static int note_unloads(struct dl_phdr_info *object, size_t size, void *unused)
{
    static unsigned long long unloads;
    if (object->dlpi_subs != unloads) release(0, SIZE_MAX);
    unloads = object->dlpi_subs;
    return 1;
}

/* Whoever has hooked a function may bypass syscall(), so only calling it shows that we hear it. */
static bool is_heard(const struct function *function, void *target)
{
    const long *trial = function->trial;
    /* Our own patch needs no trial once that of syscall() has passed, and Linux logs any use of remap_file_pages. */
    if (target == function->code && function->hook && function->hook != hooked_syscall) return true;
    heard = false;
    ((long (*)(long, long, long, long, long, long))target)(trial[0], trial[1], trial[2], trial[3], trial[4], trial[5]);
    return heard;
}

/* Tries every way into the functions, and notes how each looked. */
static bool hooks_fire(void)
{
    for (struct function *function = functions; function < functions + COUNT(functions); function++) {
        memcpy(function->entry, function->code, sizeof function->entry);
        if (!is_heard(function, function->code) || !is_heard(function, function->bound)) return false;
    }
    for (struct slot *slot = slots; slot < slots + slot_count; slot++) {
        slot->target = *slot->address;
        if (slot->target != slot->function->bound && !is_heard(slot->function, slot->target)) return false;
    }
    return true;
}

static bool hooks_still_work(void)
{
    dl_iterate_phdr(note_unloads, NULL);
    bool changed = false;
    for (const struct slot *slot = slots; slot < slots + slot_count; slot++) {
        void *target = *slot->address;
        /* The loader binds an entry at its first call. */
        changed |= target != slot->target && target != slot->function->bound;
    }
    for (const struct function *function = functions; function < functions + COUNT(functions); function++) {
        if (memcmp(function->code, function->entry, sizeof function->entry) == 0) continue;
        if (function->hook) return false;
        changed = true;
    }
    if (!changed) return true;
    /* The new hooks may end in syscall() too, as a recent UCX's do. */
    release(0, SIZE_MAX);
    return hooks_fire();
}

/* Installing */

/* Closing either framework would take the patches out for good. So we never do, and a later session finds them. */
static bool install_hooks(void)
{
    void *libc = dlopen("libc.so.6", RTLD_LAZY | RTLD_NOLOAD);
    if (!libc || mca_base_framework_open(&opal_patcher_base_framework, 0) != OPAL_SUCCESS) return false;
    if (!opal_patcher->patch_address && (opal_patcher_base_select() != OPAL_SUCCESS || !opal_patcher->patch_address))
        return false;
    for (struct function *function = functions; function < functions + COUNT(functions); function++) {
        function->bound = dlsym(RTLD_DEFAULT, function->name);
        if (!(function->code = dlsym(libc, function->name))) return false;
        uintptr_t hook = (uintptr_t)function->hook;
        if (hook && opal_patcher->patch_address((uintptr_t)function->code, hook) != OPAL_SUCCESS) return false;
    }
    dl_iterate_phdr(note_object, &(int){0});
    /* Hooks that serve are left alone, since their owner may have a cache of its own. */
    if (hooks_fire()) return true;
    return mca_base_framework_open(&opal_memory_base_framework, 0) == OPAL_SUCCESS && hooks_fire();
}

bool shim_watch_memory(void)
{
    static bool tried, working;
    if (!tried) working = install_hooks();
    tried = true;
    return working = working && hooks_still_work();
}

#else

bool shim_watch_memory(void)
{
    return false;
}

#endif
