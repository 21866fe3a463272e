/* Whether the Open MPI that has loaded us is the one that we were compiled for. It has no stable binary interface for
 * components, and does not check. Until this says yes, no structure of Open MPI's may be trusted. */
#include "shim.h"

#include "ompi/datatype/ompi_datatype.h"
#include "ompi/mca/pml/base/pml_base_request.h"
#include "ompi/message/message.h"
#include "ompi/win/win.h"

#define TEXT(value) #value
#define RELEASE_TEXT(major, minor, release) TEXT(major) "." TEXT(minor) "." TEXT(release)
#define BUILT_FOR RELEASE_TEXT(OMPI_MAJOR_VERSION, OMPI_MINOR_VERSION, OMPI_RELEASE_VERSION)

/* Options such as --enable-debug and --with-cuda change these within a release, and each class knows its own size. */
static const char *misfit_structure(void)
{
#define CHECK(type) if (type##_class.cls_sizeof != sizeof(type)) return #type
    CHECK(opal_convertor_t);
    CHECK(ompi_communicator_t);
    CHECK(ompi_datatype_t);
    CHECK(ompi_group_t);
    CHECK(ompi_message_t);
    CHECK(opal_proc_t);
    CHECK(ompi_request_t);
    CHECK(ompi_win_t);
    CHECK(mca_pml_base_request_t);
    return NULL;
}

/* Null if it fits. Otherwise, the end of a sentence that begins "It was built for". */
const char *shim_misfit(void)
{
    static char text[160];
    char library[MPI_MAX_LIBRARY_VERSION_STRING], release[32] = "of another kind";
    int len;
    PMPI_Get_library_version(library, &len);
    sscanf(library, "Open MPI v%31[0-9.]", release);
    if (strcmp(release, BUILT_FOR) != 0) {
        snprintf(text, sizeof text, "Open MPI " BUILT_FOR ", but this is Open MPI %s", release);
        return text;
    }
    const char *structure = misfit_structure();
    if (!structure) return NULL;
    snprintf(text, sizeof text, "an Open MPI " BUILT_FOR " with other options, whose %s has another size", structure);
    return text;
}
