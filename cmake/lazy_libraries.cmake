# Libraries that the executable loads on first use (store/base/lazy_library.h), instead of linking them.
#
# add_lazy_library(PACKAGE source...)
# Gives the sources the headers of the pkg-config package, and its soname as <PACKAGE>_SONAME. Appends the file to
# CPACK_LAZY_LIBRARIES.
function(add_lazy_library package)
  list(GET ${package}_LINK_LIBRARIES 0 link_path)
  file(REAL_PATH ${link_path} path)
  execute_process(COMMAND ${CMAKE_OBJDUMP} -p ${path} OUTPUT_VARIABLE headers COMMAND_ERROR_IS_FATAL ANY)
  string(REGEX MATCH "SONAME +([^\n]+)" soname_line "${headers}")
  string(TOUPPER ${package} prefix)
  set_property(SOURCE ${ARGN} APPEND PROPERTY COMPILE_DEFINITIONS ${prefix}_SONAME="${CMAKE_MATCH_1}")
  set_property(SOURCE ${ARGN} APPEND PROPERTY INCLUDE_DIRECTORIES ${${package}_INCLUDE_DIRS})
  set(CPACK_LAZY_LIBRARIES ${CPACK_LAZY_LIBRARIES} ${path} PARENT_SCOPE)
endfunction()

set(CPACK_PROJECT_CONFIG_FILE ${CMAKE_CURRENT_LIST_DIR}/lazy_dependencies.cmake)
