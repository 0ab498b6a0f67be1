// The text of the files in library/, which surrounds the generated functions in every kernels.c.
#pragma once

// Zero-terminated. The footer needs the array `kernels` and the macro LIBRARY_ID.
extern const unsigned char embedded_library_header[], embedded_library_footer[];
