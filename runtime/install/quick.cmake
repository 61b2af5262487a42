# Makes llama.cpp quicker to compile. CMake reads this after each project() of its source.
#
# Most of a build is code that describes models, or that fireside never calls. Here that is
# optimised less, and files are compiled in groups, which parse their headers once. The kernels of
# every backend, and whatever is not named below, keep their own flags.
include_guard(GLOBAL)
include("${CMAKE_CURRENT_LIST_DIR}/amx.cmake")

# The bindings force on llama.cpp's common library, which they never load. A plain variable
# shadows their cached one.
set(LLAMA_BUILD_COMMON OFF)
set(LLAMA_ALL_WARNINGS OFF)
set(GGML_ALL_WARNINGS OFF)

# Compile the files of `target` whose names match `pattern` at `level`, `size` of them at a time.
# The linker keeps the first copy of a template that it meets, so groups go after the other files,
# and the calls below go from the most optimised to the least.
function(regroup target level size pattern)
    if(NOT TARGET ${target})
        return()
    endif()
    get_target_property(folder ${target} SOURCE_DIR)
    get_target_property(sources ${target} SOURCES)
    set(chosen ${sources})
    list(FILTER chosen INCLUDE REGEX "(^|/)(${pattern})[.]cpp$")
    list(FILTER sources EXCLUDE REGEX "(^|/)(${pattern})[.]cpp$")
    while(chosen)
        list(SUBLIST chosen 0 ${size} members)
        list(REMOVE_ITEM chosen ${members})
        list(GET members 0 first)
        cmake_path(GET first STEM name)
        set(group "${CMAKE_BINARY_DIR}/groups/${target}.${name}.cxx")
        file(WRITE "${group}" "")
        foreach(member IN LISTS members)
            cmake_path(ABSOLUTE_PATH member BASE_DIRECTORY "${folder}")
            file(APPEND "${group}" "#include \"${member}\"\n")
        endforeach()
        set_source_files_properties(
            "${group}" TARGET_DIRECTORY ${target} PROPERTIES COMPILE_OPTIONS ${level})
        list(APPEND sources "${group}")
    endwhile()
    set_target_properties(${target} PROPERTIES SOURCES "${sources}" UNITY_BUILD OFF)
endfunction()

function(regroup_all)
    # What runs in every step, or for every token of a prompt.
    regroup(llama -O2 20 "llama-(kv-cache|memory|sampler)[-a-z0-9]*")
    regroup(llama -O2 20 "llama-(batch|context|cparams|graph|hparams|impl|io|moe-cache)")
    regroup(llama -O2 20 "llama-vocab|unicode")

    # A model's own file only lays out its graph, unless it also fills inputs in each step.
    get_target_property(folder llama SOURCE_DIR)
    file(GLOB models "${folder}/models/*.cpp")
    foreach(model IN LISTS models)
        file(STRINGS "${model}" fills REGEX "set_input[(]const llama_ubatch")
        if(fills)
            cmake_path(GET model STEM name)
            list(APPEND filling ${name})
        endif()
    endforeach()
    list(JOIN filling "|" filling)
    regroup(llama -Og 20 "models/(${filling})")
    regroup(llama -O0 90 "models/[^/]*")

    # Loading, tables, and what fireside does itself: templates and grammars.
    regroup(llama -O0 20 "llama|llama-(adapter|arch|chat|grammar|model[-a-z]*|quant)|unicode-data")
    regroup(ggml-base -O1 1 "gguf")
    regroup(ggml-base -O0 1 "ggml-opt")
    regroup(ggml-base -Og 1 "ggml-backend-meta")
    regroup(ggml-rpc -O1 1 "ggml-rpc")

    # Of vision, only resizing and the filling of inputs go pixel by pixel. The rest is mostly audio.
    regroup(mtmd -O2 1 "mtmd-image")
    regroup(mtmd -Og 2 "mtmd|mtmd-subcontext")
    regroup(mtmd -O0 90 "models/[^/]*|mtmd-(audio|graph|model)")
    regroup(mtmd -O0 3 "mtmd-helper[-a-z]*")
endfunction()

# The targets exist only once the whole project has been read.
cmake_language(DEFER DIRECTORY "${CMAKE_SOURCE_DIR}" CALL regroup_all)
