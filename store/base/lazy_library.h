// Loads a shared library when its first function is called, so that a command that does not use it starts
// without it and its dependencies. After the library's header, redirect each function that a file calls:
//
//     #define curl_easy_init LAZY_FUNCTION(curl_library, curl_easy_init)
#pragma once

typedef struct {
    const char *soname;     // such as "libarchive.so.13"
    _Atomic(void *) handle; // nullptr until it is loaded
} LazyLibrary;

// Returns the address of `name`. Throws if the library cannot be loaded, or lacks it. Thread-safe.
void *lazy_library_find_symbol(LazyLibrary *library, const char *name) __attribute__((returns_nonnull));

// The function `name` of `library`, with the type that its header declares.
#define LAZY_FUNCTION(library, name) ((typeof(&name))lazy_library_find_symbol(&(library), #name))
