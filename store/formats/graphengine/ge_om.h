// Reads GraphEngine's compiled models (.om): a header, a partition table, and partitions that include a
// ModelDef and its weights.
#pragma once

#include "formats/graphengine/ge_attrs.h"

// The first bytes of an .om file.
constexpr char OM_MAGIC[] = "IMOD";

// As ge_read_graph(), for an .om file. The weights are streamed.
[[nodiscard]] bool ge_read_om(Graph *graph, InputStream *input, GeAttrConverter *attrs, Arena *scratch);
