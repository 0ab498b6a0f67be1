// The files of migrations/, in the order in which they are applied.
#include "db/internal.h"

const char *const embedded_migrations[] = {(const char *)(const unsigned char[]){
#embed "001_initial.sql" suffix(, 0)
                                           },
                                           (const char *)(const unsigned char[]){
#embed "002_pipelines.sql" suffix(, 0)
                                           },
                                           (const char *)(const unsigned char[]){
#embed "003_access.sql" suffix(, 0)
                                           },
                                           (const char *)(const unsigned char[]){
#embed "004_references.sql" suffix(, 0)
                                           },
                                           (const char *)(const unsigned char[]){
#embed "005_profiles.sql" suffix(, 0)
                                           },
                                           nullptr};
