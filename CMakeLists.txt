cmake_minimum_required(VERSION 3.20)
project(hla_jax LANGUAGES NONE)

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER OR WIN32)
  message(WARNING "No usable C++ compiler: hla-jax is built without its native kernels.")
  return()
endif()
enable_language(CXX)

if(NOT FFI_HEADERS)
  find_package(Python REQUIRED COMPONENTS Interpreter)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "import importlib.util as u; print(u.find_spec('jaxlib').submodule_search_locations[0])"
    OUTPUT_VARIABLE jaxlib OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(FFI_HEADERS "${jaxlib}/include")
endif()
find_package(Threads REQUIRED)
file(GLOB sources CONFIGURE_DEPENDS pallas_kernels/*/*.cc)
list(FILTER sources EXCLUDE REGEX "/pallas_kernels/ascend/[^/]*$")

# One library per instruction set. In a shared one, the linker could hand an inline function
# compiled for AVX-512 to the portable code.
function(add_kernels name)
  add_library(${name} MODULE ${sources})
  set_target_properties(${name} PROPERTIES
    PREFIX "kernels_" SUFFIX ".so" UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0
    CXX_STANDARD 17 CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
  target_include_directories(${name} PRIVATE "${PROJECT_SOURCE_DIR}")
  target_include_directories(${name} SYSTEM PRIVATE "${FFI_HEADERS}")
  target_compile_options(${name} PRIVATE -Wall -Wno-uninitialized -ffp-contract=off -fno-math-errno ${ARGN})
  target_link_libraries(${name} PRIVATE Threads::Threads)
  install(TARGETS ${name} DESTINATION pallas_kernels/cpu)
endfunction()

add_kernels(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")  # every CPU with AVX2 also has F16C
  add_kernels(avx2 -mavx2 -mfma -mf16c)
  add_kernels(avx512 -mavx2 -mfma -mf16c -mavx512f -mavx512bw -mavx512dq -mavx512vl)
endif()

# The handler that launches Ascend kernels. It opens CANN's library at run time, so it needs none here.
if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  add_library(acl_launcher MODULE pallas_kernels/ascend/launch.cc)
  set_target_properties(acl_launcher PROPERTIES
    PREFIX "" SUFFIX ".so" CXX_STANDARD 17 CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
  target_include_directories(acl_launcher PRIVATE "${PROJECT_SOURCE_DIR}")
  target_include_directories(acl_launcher SYSTEM PRIVATE "${FFI_HEADERS}")
  target_compile_options(acl_launcher PRIVATE -Wall)
  target_link_libraries(acl_launcher PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
  install(TARGETS acl_launcher DESTINATION pallas_kernels/ascend)
endif()
