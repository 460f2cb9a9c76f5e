# find_package(collscope) gives the target collscope::collscope.
get_filename_component(_collscope_dir "${CMAKE_CURRENT_LIST_DIR}/../.." ABSOLUTE)
if(NOT TARGET collscope::collscope)
  add_library(collscope::collscope SHARED IMPORTED)
  set_target_properties(collscope::collscope PROPERTIES
    IMPORTED_LOCATION "${_collscope_dir}/libcollscope.so"
    IMPORTED_SONAME libcollscope.so
    INTERFACE_INCLUDE_DIRECTORIES "${_collscope_dir}/include")
endif()
unset(_collscope_dir)
