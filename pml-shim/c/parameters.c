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

/* Given the rest of a parameter's name after the prefix asked for, and its value. */
typedef void visit_t(const char *name, const char *value, void *context);

/* Open MPI keeps what it read to itself, so we read again the files that its parameter `list` names. */
static void each_in_files(const char *list, const char *prefix, visit_t *visit, void *context)
{
    const char **value = NULL;
    int index = mca_base_var_find("opal", "mca", "base", list);
    if (index < 0 || mca_base_var_get_value(index, &value, NULL, NULL) != OPAL_SUCCESS || !*value) return;

    char **paths = opal_argv_split(*value, ',');
    opal_list_t entries;
    OBJ_CONSTRUCT(&entries, opal_list_t);
    /* Backwards, since an earlier file overrides a later. */
    for (int i = opal_argv_count(paths); i-- > 0;) mca_base_parse_paramfile(paths[i], &entries);
    mca_base_var_file_value_t *entry;
    OPAL_LIST_FOREACH(entry, &entries, mca_base_var_file_value_t) {
        if (strncmp(entry->mbvfv_var, prefix, strlen(prefix)) == 0)
            visit(entry->mbvfv_var + strlen(prefix), entry->mbvfv_value ? entry->mbvfv_value : "", context);
    }
    OPAL_LIST_DESTRUCT(&entries);
    opal_argv_free(paths);
}

/* The weakest source comes first. The launcher has put its command line's parameters in the environment. */
static void each_given(const char *prefix, visit_t *visit, void *context)
{
    static const char mark[] = "OMPI_MCA_";
    each_in_files("param_files", prefix, visit, context);
    each_in_files("envar_file_prefix", prefix, visit, context);
    for (char **variable = environ; *variable; variable++) {
        if (strncmp(*variable, mark, strlen(mark)) != 0) continue;
        const char *whole = *variable + strlen(mark), *equals = strchr(whole, '=');
        if (!equals || strncmp(whole, prefix, strlen(prefix)) != 0) continue;
        char *name = strndup(whole + strlen(prefix), (size_t)(equals - whole) - strlen(prefix));
        if (name) visit(name, equals + 1, context);
        free(name);
    }
    each_in_files("override_param_file", prefix, visit, context);
}

static void pass_name(const char *name, const char *value, void *visit)
{
    (*(void (**)(const char *))visit)(name);
}

/* Visits what follows our prefix in each. */
void shim_each_parameter(void (*visit)(const char *name))
{
    each_given("mtl_rustmx_", pass_name, &visit);
}

static void note_interfaces(const char *name, const char *value, void *context)
{
    char **list = context;
    bool excludes = strcmp(name, "exclude") == 0;
    if (!excludes && strcmp(name, "include") != 0) return;
    free(*list);
    if (!value[0] || asprintf(list, "%s%s", excludes ? "^" : "", value) < 0) *list = NULL;
}

/* A site has most likely told Open MPI's own TCP which networks to keep to. */
void shim_follow_btl_interfaces(void)
{
    for (size_t i = 0; i < rustmx_setting_count(); i++) {
        RustmxSetting setting = rustmx_setting(i);
        if (strcmp(setting.name, "interfaces") != 0) continue;
        int index = mca_base_var_find("ompi", "mtl", "rustmx", setting.name);
        mca_base_var_source_t source;
        if (mca_base_var_get_value(index, NULL, &source, NULL) != OPAL_SUCCESS || source != MCA_BASE_VAR_SOURCE_DEFAULT)
            return;
        char *list = NULL;
        each_given("btl_tcp_if_", note_interfaces, &list);
        if (!list) return;
        /* Open MPI owns the text, and frees it in the end. */
        free(shim_settings[i]);
        shim_settings[i] = list;
    }
}
