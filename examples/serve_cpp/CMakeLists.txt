#   oarlock export model.onnx --out sdk
#   cmake -S . -B build -DCMAKE_PREFIX_PATH="$PWD/sdk" && cmake --build build
#   build/serve sdk/model.oarlock [NEXT.oarlock]
cmake_minimum_required(VERSION 3.13)
project(serve CXX)

option(SERVE_STATIC "Link Oarlock into the program" OFF)
find_package(oarlock REQUIRED)
find_package(Threads REQUIRED)

add_executable(serve serve.cc)
target_compile_features(serve PRIVATE cxx_std_17)
target_link_libraries(serve PRIVATE Threads::Threads)
if(SERVE_STATIC)
  target_link_libraries(serve PRIVATE oarlock::static)
else()
  target_link_libraries(serve PRIVATE oarlock::oarlock)
endif()
