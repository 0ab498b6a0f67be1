add_library(local_api STATIC support/local_api.c)
target_link_libraries(local_api PUBLIC api)

add_subdirectory(fuzz)
if(NOT PASSBOOK_FUZZ)
  add_subdirectory(unit)
endif()
