// libmicrohttpd, which is loaded on first use. Lists every function that Passbook calls.
#pragma once

#include "base/lazy_library.h"

#include <microhttpd.h>

static LazyLibrary microhttpd_library = {.soname = LIBMICROHTTPD_SONAME};

#define MHD_add_response_header LAZY_FUNCTION(microhttpd_library, MHD_add_response_header)
#define MHD_create_response_from_buffer LAZY_FUNCTION(microhttpd_library, MHD_create_response_from_buffer)
#define MHD_create_response_from_callback LAZY_FUNCTION(microhttpd_library, MHD_create_response_from_callback)
#define MHD_destroy_response LAZY_FUNCTION(microhttpd_library, MHD_destroy_response)
#define MHD_get_connection_info LAZY_FUNCTION(microhttpd_library, MHD_get_connection_info)
#define MHD_get_connection_values LAZY_FUNCTION(microhttpd_library, MHD_get_connection_values)
#define MHD_get_daemon_info LAZY_FUNCTION(microhttpd_library, MHD_get_daemon_info)
#define MHD_http_unescape LAZY_FUNCTION(microhttpd_library, MHD_http_unescape)
#define MHD_lookup_connection_value LAZY_FUNCTION(microhttpd_library, MHD_lookup_connection_value)
#define MHD_queue_response LAZY_FUNCTION(microhttpd_library, MHD_queue_response)
#define MHD_set_connection_option LAZY_FUNCTION(microhttpd_library, MHD_set_connection_option)
#define MHD_start_daemon LAZY_FUNCTION(microhttpd_library, MHD_start_daemon)
#define MHD_stop_daemon LAZY_FUNCTION(microhttpd_library, MHD_stop_daemon)
