#include "api/embedded_files.h"

const char *const embedded_openapi[] = {(const char *)(const unsigned char[]){
#embed "openapi/audit.json" suffix(, 0)
                                        },
                                        (const char *)(const unsigned char[]){
#embed "openapi/changes.json" suffix(, 0)
                                        },
                                        (const char *)(const unsigned char[]){
#embed "openapi/core.json" suffix(, 0)
                                        },
                                        (const char *)(const unsigned char[]){
#embed "openapi/page.json" suffix(, 0)
                                        },
                                        (const char *)(const unsigned char[]){
#embed "openapi/pipelines.json" suffix(, 0)
                                        },
                                        (const char *)(const unsigned char[]){
#embed "openapi/service.json" suffix(, 0)
                                        },
                                        (const char *)(const unsigned char[]){
#embed "openapi/maintenance.json" suffix(, 0)
                                        },
                                        nullptr};

const PageFile embedded_page_files[] = {{"index.html", "text/html; charset=utf-8",
                                         (const char *)(const unsigned char[]){
#embed "index.html" suffix(, 0)
                                         }},
                                        {"main.js", "text/javascript; charset=utf-8",
                                         (const char *)(const unsigned char[]){
#embed "main.js" suffix(, 0)
                                         }},
                                        {"worker.js", "text/javascript; charset=utf-8",
                                         (const char *)(const unsigned char[]){
#embed "worker/worker.js" suffix(, 0)
                                         }},
                                        {"page.css", "text/css; charset=utf-8",
                                         (const char *)(const unsigned char[]){
#embed "styles/page.css" suffix(, 0)
                                         }},
                                        {"icon.svg", "image/svg+xml; charset=utf-8",
                                         (const char *)(const unsigned char[]){
#embed "icon.svg" suffix(, 0)
                                         }},
                                        {"licences.txt", "text/plain; charset=utf-8",
                                         (const char *)(const unsigned char[]){
#embed "licences.txt" suffix(, 0)
                                         }},
                                        {}};
