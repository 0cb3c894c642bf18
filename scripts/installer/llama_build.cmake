# Shortens llama.cpp's build without changing its source. CMake reads this as CMAKE_PROJECT_INCLUDE.
#
# Much of a plain build goes on parsing the same headers, and on optimising code that seldom runs.
# So files are compiled in groups. Those with no flags below keep Release's -O3, as does the rest
# of ggml. A group with a probed function needs line tables, so it cannot be COLD.
# The groups suit the pinned commit: two files whose private names clash cannot share one.

include_guard(GLOBAL)

# Compiles a target's C++ files that match `pattern`, and that no earlier call took, as one file.
# Further arguments are compiler flags, which override Release's.
function(group target name pattern)
  get_target_property(folder ${target} SOURCE_DIR)
  get_target_property(sources ${target} SOURCES)
  set(members ${sources})
  list(FILTER members INCLUDE REGEX "(^|/)(${pattern})\\.cpp$")
  list(FILTER members EXCLUDE REGEX "/groups/${target}-")
  if(NOT members)
    message(FATAL_ERROR "${target} has no files that match ${pattern}")
  endif()
  list(REMOVE_ITEM sources ${members})

  set(text "")
  foreach(member IN LISTS members)
    cmake_path(ABSOLUTE_PATH member BASE_DIRECTORY "${folder}")
    string(APPEND text "#include \"${member}\"\n")
  endforeach()
  set(file "${CMAKE_BINARY_DIR}/groups/${target}-${name}.cpp")
  file(GENERATE OUTPUT "${file}" CONTENT "${text}")
  # With up to 1 GiB of heap, GCC spends less time collecting its own garbage.
  set(flags "$<$<CXX_COMPILER_ID:GNU>:--param=ggc-min-heapsize=1048576>" ${ARGN})
  set_source_files_properties("${file}" TARGET_DIRECTORY ${target} PROPERTIES COMPILE_OPTIONS "${flags}")
  # Of the copies of a template the linker keeps the first, so optimised groups must come first.
  set_target_properties(${target} PROPERTIES SOURCES "${sources};${file}" UNITY_BUILD OFF)
endfunction()

function(group_sources)
  set(COLD -O0 -g0)
  group(ggml-base cold "ggml-opt|ggml-backend-meta" ${COLD})

  group(llama step "llama-(batch|context|cparams|graph|hparams|impl|io|kv-cache|memory)")
  group(llama sampler "llama-sampler")
  group(llama tokenizer "llama-vocab|unicode" -O1)
  group(llama data "unicode-data" ${COLD})
  group(llama clashing-models "models/(glm5-next|modern-bert)" ${COLD})
  group(llama models "models/.*" ${COLD})
  group(llama cold ".*" ${COLD})

  group(llama-common token "common|sampling|log|unicode|reasoning-budget|trie")
  group(llama-common json "json" -O1)
  group(llama-common peg "peg-parser" -O1)
  group(llama-common clashing-chat "chat-tts-norm" ${COLD})
  group(llama-common chat "parsers/.*|chat.*" -O0)
  group(llama-common jinja "jinja/.*" ${COLD})
  group(llama-common cold ".*" ${COLD})

  group(mtmd helper "mtmd-helper.*" ${COLD})
  group(mtmd cold ".*" ${COLD})

  group(cpp-httplib http "httplib" -O1)
  group(server-context loop "server-(context|queue|task|common|stream|slot-sched)")
  group(server-context cold ".*" ${COLD})
  group(llama-server-impl cold ".*" ${COLD})
endfunction()

# The targets exist only once the whole project has been read.
cmake_language(DEFER CALL group_sources)
