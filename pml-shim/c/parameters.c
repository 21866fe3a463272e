/* Our MCA parameters: those that exist, and those that the user gave. Open MPI ignores a name that nobody registers. */
#include "shim.h"

#include <unistd.h>

#include "opal/mca/base/mca_base_vari.h"
#include "opal/util/argv.h"

char **shim_settings;

/* All are strings, so that one parser, in Rust, words every error. Every Open MPI takes this call alike. */
int shim_register_settings(void)
{
    size_t count = rustmx_setting_count();
    if (!shim_settings && !(shim_settings = calloc(count, sizeof *shim_settings))) return OMPI_ERR_OUT_OF_RESOURCE;
    for (size_t i = 0; i < count; i++) {
        RustmxSetting setting = rustmx_setting(i);
        shim_settings[i] = (char *)setting.fallback;
        mca_base_var_register("ompi", "mtl", "rustmx", setting.name, setting.help, MCA_BASE_VAR_TYPE_STRING, NULL, 0,
                              MCA_BASE_VAR_FLAG_DWG, OPAL_INFO_LVL_1, MCA_BASE_VAR_SCOPE_READONLY, &shim_settings[i]);
    }
    return OMPI_SUCCESS;
}

static void visit_if_ours(const char *text, const char *prefix, void (*visit)(const char *name))
{
    if (strncmp(text, prefix, strlen(prefix)) != 0) return;
    text += strlen(prefix);
    char *name = strndup(text, strcspn(text, "="));
    if (name) visit(name);
    free(name);
}

/* Open MPI keeps what it read to itself, so we read again the files that its parameter `list` names. */
static void each_in_files(const char *list, void (*visit)(const char *name))
{
    const char **value = NULL;
    int index = mca_base_var_find("opal", "mca", "base", list);
    if (index < 0 || mca_base_var_get_value(index, &value, NULL, NULL) != OPAL_SUCCESS || !*value) return;

    char **paths = opal_argv_split(*value, ',');
    opal_list_t entries;
    OBJ_CONSTRUCT(&entries, opal_list_t);
    for (char **path = paths; path && *path; path++) mca_base_parse_paramfile(*path, &entries);
    mca_base_var_file_value_t *entry;
    OPAL_LIST_FOREACH(entry, &entries, mca_base_var_file_value_t) visit_if_ours(entry->mbvfv_var, "mtl_rustmx_", visit);
    OPAL_LIST_DESTRUCT(&entries);
    opal_argv_free(paths);
}

/* Visits what follows our prefix in each. The launcher has put its command line's in the environment. */
void shim_each_parameter(void (*visit)(const char *name))
{
    for (char **variable = environ; *variable; variable++) visit_if_ours(*variable, "OMPI_MCA_mtl_rustmx_", visit);
    each_in_files("param_files", visit);
    each_in_files("override_param_file", visit);
    each_in_files("envar_file_prefix", visit);
}
