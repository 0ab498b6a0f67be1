// Runs the system's C compiler, $CC or else cc, on the source of a kernel library. $CFLAGS adds options.
#pragma once

#include "base/stream.h"

// Compiles `source` for the CPU `architecture`, or for this one if that is nullptr. `*library` reads the
// shared object from a temporary file, which is removed with `arena`.
[[nodiscard]] bool c_compiler_build_library(Arena *arena, Bytes source, const char *architecture,
                                            InputStream **library, Error *error);
