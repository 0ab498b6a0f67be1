#include "base/lazy_library.h"

#include "base/error.h"

#include <dlfcn.h>

void *lazy_library_find_symbol(LazyLibrary *library, const char *name) {
    if (!library->handle) library->handle = dlopen(library->soname, RTLD_NOW);
    void *symbol = library->handle ? dlsym(library->handle, name) : nullptr;
    if (!symbol) error_throw(ERROR_INTERNAL, "cannot load %s from %s: %s", name, library->soname, dlerror());
    return symbol;
}
