#include "backend/codegen/embedded_library.h"

const unsigned char embedded_library_header[] = {
#embed "library/arithmetic.h" suffix(, '\n', )
#embed "library/copies.h" suffix(, '\n', )
#embed "library/call.h" suffix(, '\n', )
#embed "library/tiles.h" suffix(, 0)
};

const unsigned char embedded_library_footer[] = {
#embed "library/operators.h" suffix(, 0)
};
