/* Opens a shared library at run time, so that the build needs neither it nor its headers.
 *
 * A library's header lists what we use of it in two macros, under the vendor's own names:
 *   FUNCTIONS(X): X(result, name, (parameters))      CONSTANTS(X): X(name, value)
 * SINGA_DECLARE makes enumerators and function pointers of them, and a loader. The tests
 * compare the same lists with the vendors' headers.
 */
#ifndef SINGA_DYNLIB_H
#define SINGA_DYNLIB_H

#include <dlfcn.h>
#include <stddef.h>
#include <stdint.h>

#define SINGA_ENUMERATOR(name, value) name = value,
#define SINGA_POINTER(result, name, parameters) static result(*name) parameters;
#define SINGA_RESOLVE(result, name, parameters) \
  if (!(*(void **)&name = dlsym(library, #name))) return dlerror();

/* The loader returns NULL, or why it failed. */
#ifndef SINGA_DECLARE
#define SINGA_DECLARE(loader, FUNCTIONS, CONSTANTS)      \
  enum { CONSTANTS(SINGA_ENUMERATOR) };                  \
  FUNCTIONS(SINGA_POINTER)                               \
  static const char *loader(const char *path) {          \
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL); \
    if (!library) return dlerror();                      \
    FUNCTIONS(SINGA_RESOLVE)                             \
    return NULL;                                         \
  }
#endif

#endif
