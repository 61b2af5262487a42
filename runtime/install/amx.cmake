# Keeps GCC from breaking ggml's AMX kernels. CMake reads this after each project() of llama.cpp.
#
# GCC 12's AMX intrinsics do not declare all the memory that they read. So it drops the stores that
# describe the tiles as dead, and the first product crashes.
include_guard(GLOBAL)

function(keep_amx_stores)
    if(TARGET ggml-cpu AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
        get_target_property(folder ggml-cpu SOURCE_DIR)
        set_source_files_properties(
            "${folder}/ggml-cpu/amx/mmq.cpp" TARGET_DIRECTORY ggml-cpu
            PROPERTIES COMPILE_OPTIONS "-fno-tree-dse;-fno-dse")
    endif()
endfunction()

# The target exists only once the whole project has been read.
cmake_language(DEFER DIRECTORY "${CMAKE_SOURCE_DIR}" CALL keep_amx_stores)
