// Chooses the format of an export from --format and the extension of -o.
#pragma once

#include "base/arena.h"

// Sets *format to `requested_format` or, if that is nullptr, to the format that the extension of `path`
// names, in any case. An unknown extension means ONNX. Fails if the extension names a format that Passbook
// does not write. `path` is nullptr for standard output.
[[nodiscard]] bool output_format_choose(const char *path, const char *requested_format, const char **format,
                                        Error *error);
