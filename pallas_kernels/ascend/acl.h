// The few calls of CANN's runtime (ACL) that a launch needs. They are looked up at run time, so that
// the package builds and loads without CANN.
#pragma once

#include <dlfcn.h>

#include <cstddef>
#include <cstdint>
#include <string>

namespace hla::acl {

using Status = int;  // zero is success

constexpr int32_t kLazyLoadOption = 1, kMagicOption = 2;
constexpr uint32_t kMagicOfAnyCore = 0x43554245, kMagicOfVectorCore = 0x41415246;

struct LoadOption {
  int32_t type;
  uint32_t value[4];
};

struct LoadOptions {
  LoadOption* options;
  size_t count;
};

class Runtime {
 public:
  static const Runtime& get() {
    static const Runtime* runtime = new Runtime;
    return *runtime;
  }

  // Why ACL cannot be used; empty if it can.
  std::string problem;

  Status (*load_binary)(const void* data, size_t size, const LoadOptions*, void** binary);
  Status (*get_function)(void* binary, const char* name, void** function);
  Status (*get_sync_address)(void** address);
  Status (*launch)(void* function, uint32_t blocks, void* stream, void* config, void* arguments, size_t size,
                   void* placeholders, size_t placeholder_count);
  const char* (*recent_error)();

 private:
  Runtime() {
    if (!(library_ = dlopen("libascendcl.so", RTLD_LAZY | RTLD_LOCAL))) {
      problem = dlerror();
      return;
    }
    find(load_binary, "aclrtBinaryLoadFromData");
    find(get_function, "aclrtBinaryGetFunction");
    find(get_sync_address, "aclrtGetHardwareSyncAddr");
    find(launch, "aclrtLaunchKernelWithHostArgs");
    find(recent_error, "aclGetRecentErrMsg");
  }

  template <class Function>
  void find(Function& function, const char* name) {
    function = reinterpret_cast<Function>(dlsym(library_, name));
    if (!function) problem = std::string("libascendcl.so has no ") + name;
  }

  void* library_;
};

}  // namespace hla::acl
