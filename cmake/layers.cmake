# A layer is a library made of one directory. Its headers are included as "<directory>/file.h" through a link that
# only the layers above it can see, so an include that would close a cycle does not compile.
#
# add_layer(DIRECTORY [SOURCES file...] [EXCLUDE subdirectory...] [PUBLIC library...] [PRIVATE library...])
# Without SOURCES, the layer has every C file in and below the directory, except those in the EXCLUDE subdirectories.
function(add_layer directory)
  cmake_parse_arguments(PARSE_ARGV 1 layer "" "" "SOURCES;EXCLUDE;PUBLIC;PRIVATE")
  cmake_path(GET directory FILENAME name)
  if(NOT layer_SOURCES)
    file(GLOB_RECURSE layer_SOURCES CONFIGURE_DEPENDS ${directory}/*.c)
  endif()
  foreach(subdirectory ${layer_EXCLUDE})
    list(FILTER layer_SOURCES EXCLUDE REGEX "/${directory}/${subdirectory}/")
  endforeach()
  set(include_directory ${PROJECT_BINARY_DIR}/layers/${name})
  file(MAKE_DIRECTORY ${include_directory})
  file(CREATE_LINK ${PROJECT_SOURCE_DIR}/${directory} ${include_directory}/${name} SYMBOLIC)
  add_library(${name} STATIC ${layer_SOURCES})
  target_include_directories(${name} PUBLIC ${include_directory})
  target_link_libraries(${name} PUBLIC ${layer_PUBLIC} PRIVATE ${layer_PRIVATE})
endfunction()
