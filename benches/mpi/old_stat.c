/* conda-forge's libraries are built for a glibc before 2.33, whose stat and fstat had these names. The software card
 * answers only to the new ones, so a program that exports these lets those libraries find it. */
#include <sys/stat.h>

int __xstat(int version __attribute__((unused)), const char *path, struct stat *status) { return stat(path, status); }
int __fxstat(int version __attribute__((unused)), int file, struct stat *status) { return fstat(file, status); }
