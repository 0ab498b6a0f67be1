# Run by cpack: makes the .deb depend on the packages of the libraries that are loaded on first use, which
# dpkg-shlibdeps cannot see.
foreach(path ${CPACK_LAZY_LIBRARIES})
  execute_process(COMMAND dpkg-query --search ${path} OUTPUT_VARIABLE owner COMMAND_ERROR_IS_FATAL ANY)
  string(REGEX MATCH "^[^:]+" package "${owner}")
  string(PREPEND CPACK_DEBIAN_PACKAGE_DEPENDS "${package}, ")
endforeach()
