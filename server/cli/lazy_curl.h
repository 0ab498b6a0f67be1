// libcurl, which is loaded on first use. Lists every function that Passbook calls.
#pragma once

#include "base/lazy_library.h"

#include <curl/curl.h>

static LazyLibrary curl_library = {.soname = LIBCURL_SONAME};

// The header defines these two as macros.
#undef curl_easy_getinfo
#undef curl_easy_setopt
#define curl_easy_cleanup LAZY_FUNCTION(curl_library, curl_easy_cleanup)
#define curl_easy_escape LAZY_FUNCTION(curl_library, curl_easy_escape)
#define curl_easy_getinfo LAZY_FUNCTION(curl_library, curl_easy_getinfo)
#define curl_easy_init LAZY_FUNCTION(curl_library, curl_easy_init)
#define curl_easy_perform LAZY_FUNCTION(curl_library, curl_easy_perform)
#define curl_easy_setopt LAZY_FUNCTION(curl_library, curl_easy_setopt)
#define curl_easy_strerror LAZY_FUNCTION(curl_library, curl_easy_strerror)
#define curl_free LAZY_FUNCTION(curl_library, curl_free)
#define curl_slist_append LAZY_FUNCTION(curl_library, curl_slist_append)
#define curl_slist_free_all LAZY_FUNCTION(curl_library, curl_slist_free_all)
