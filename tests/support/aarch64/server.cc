// Calls the native kernels as XLA would, for a Python process on another kind of CPU. See __init__.py.
//
// Every number is an int64, and every string or buffer follows its length. A request is a kernel's name, its
// arguments, its results and its attributes. The reply is an error message, and if that is empty, the results.
#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <deque>
#include <string>
#include <thread>
#include <vector>

#include "xla/ffi/api/c_api.h"

struct XLA_FFI_Error {
  std::string message;
};

namespace {

void read_exactly(void* to, size_t bytes) {
  if (fread(to, 1, bytes, stdin) != bytes) std::_Exit(0);
}

int64_t read_number() {
  int64_t number;
  read_exactly(&number, sizeof number);
  return number;
}

std::string read_bytes() {
  std::string bytes(read_number(), 0);
  read_exactly(bytes.data(), bytes.size());
  return bytes;
}

void write_bytes(const std::string& bytes) {
  const int64_t size = bytes.size();
  fwrite(&size, sizeof size, 1, stdout);
  fwrite(bytes.data(), 1, size, stdout);
}

struct Array {
  XLA_FFI_DataType dtype = XLA_FFI_DataType(read_number());
  std::string dims = read_bytes(), data = read_bytes();
  XLA_FFI_Buffer buffer{XLA_FFI_Buffer_STRUCT_SIZE,
                        nullptr,
                        dtype,
                        data.data(),
                        int64_t(dims.size() / 8),
                        reinterpret_cast<int64_t*>(dims.data())};
  XLA_FFI_Scalar scalar{dtype, data.data()};
  XLA_FFI_Array list{dtype, data.size() / 8, data.data()};
};

std::vector<void*> read_buffers(std::deque<Array>& arrays) {
  std::vector<void*> buffers(read_number());
  for (void*& buffer : buffers) buffer = &arrays.emplace_back().buffer;
  return buffers;
}

XLA_FFI_Api make_api() {
  XLA_FFI_Api api{};
  api.struct_size = XLA_FFI_Api_STRUCT_SIZE;
  api.XLA_FFI_Error_Create = [](XLA_FFI_Error_Create_Args* args) { return new XLA_FFI_Error{args->message}; };
  api.XLA_FFI_ThreadPool_NumThreads = [](XLA_FFI_ThreadPool_NumThreads_Args* args) -> XLA_FFI_Error* {
    *args->num_threads = 2;
    return nullptr;
  };
  api.XLA_FFI_ThreadPool_Schedule = [](XLA_FFI_ThreadPool_Schedule_Args* args) -> XLA_FFI_Error* {
    std::thread(args->task, args->data).detach();
    return nullptr;
  };
  return api;
}

void serve_one(void* library, const XLA_FFI_Api& api) {
  const std::string kernel = read_bytes();
  std::deque<Array> inputs, outputs;
  std::vector<void*> arguments = read_buffers(inputs), results = read_buffers(outputs), values(read_number());
  std::deque<std::string> names;
  std::deque<XLA_FFI_ByteSpan> spans;
  std::vector<XLA_FFI_ByteSpan*> name_spans;
  std::vector<XLA_FFI_AttrType> kinds;
  for (void*& value : values) {
    const std::string& name = names.emplace_back(read_bytes());
    name_spans.push_back(&spans.emplace_back(XLA_FFI_ByteSpan{name.data(), name.size()}));
    Array& array = inputs.emplace_back();
    kinds.push_back(array.dims.empty() ? XLA_FFI_AttrType_SCALAR : XLA_FFI_AttrType_ARRAY);
    value = array.dims.empty() ? static_cast<void*>(&array.scalar) : &array.list;
  }
  std::vector argument_kinds(arguments.size(), XLA_FFI_ArgType_BUFFER);
  std::vector result_kinds(results.size(), XLA_FFI_RetType_BUFFER);

  XLA_FFI_CallFrame frame{};
  frame.struct_size = XLA_FFI_CallFrame_STRUCT_SIZE, frame.api = &api, frame.stage = XLA_FFI_ExecutionStage_EXECUTE;
  frame.args = {XLA_FFI_Args_STRUCT_SIZE, nullptr, int64_t(arguments.size()), argument_kinds.data(), arguments.data()};
  frame.rets = {XLA_FFI_Rets_STRUCT_SIZE, nullptr, int64_t(results.size()), result_kinds.data(), results.data()};
  frame.attrs = {XLA_FFI_Attrs_STRUCT_SIZE, nullptr,      int64_t(values.size()), kinds.data(),
                 name_spans.data(),         values.data()};
  const XLA_FFI_Error* error = reinterpret_cast<XLA_FFI_Handler*>(dlsym(library, kernel.c_str()))(&frame);
  write_bytes(error ? error->message : "");
  for (const Array& output : outputs)
    if (!error) write_bytes(output.data);
  fflush(stdout);
}

}  // namespace

// With instruction sets after the library's path, it only prints those that the CPU has.
int main(int count, char** arguments) {
  void* library = dlopen(arguments[1], RTLD_NOW);
  if (!library) return fputs(dlerror(), stderr), 1;
  const auto cpu_has = reinterpret_cast<bool (*)(const char*)>(dlsym(library, "hla_cpu_has"));
  for (int i = 2; i < count; ++i)
    if (cpu_has(arguments[i])) puts(arguments[i]);
  for (const XLA_FFI_Api api = make_api(); count == 2;) serve_one(library, api);
}
