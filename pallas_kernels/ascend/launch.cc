// The FFI handler of every Ascend kernel: loads its binary once for each card, and launches it on the
// plugin's stream. This has not run on a card.
#include <cstring>
#include <map>
#include <mutex>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "pallas_kernels/ascend/acl.h"
#include "xla/ffi/api/ffi.h"

namespace hla::ascend {
namespace {

namespace ffi = xla::ffi;
using Integers = ffi::Span<const int32_t>;

// Special values in `pointers`. Any other indexes the operands, then the results. See lowering.py.
constexpr int32_t kNull = -1, kSyncAddress = -2;

ffi::Error failure(acl::Status status, const char* call, std::string_view kernel) {
  std::string message = std::string(call) + " failed with status " + std::to_string(status);
  message.append(" for kernel ").append(kernel);
  if (const char* detail = acl::Runtime::get().recent_error()) message.append(": ").append(detail);
  return ffi::Error::Internal(message);
}

struct Loaded {
  std::string bytes;  // a copy, since ACL may point into it after the executable is gone
  void* binary = nullptr;
  void* function = nullptr;
};

// Binaries stay loaded: a launch is asynchronous, and nothing here knows when the last one has ended.
ffi::Error load(int32_t card, std::string_view digest, std::string_view bytes, std::string_view name, bool vector_only,
                void*& function) {
  static std::mutex mutex;
  static auto& all = *new std::map<std::pair<int32_t, std::string>, Loaded>;
  const std::lock_guard<std::mutex> lock(mutex);
  const acl::Runtime& acl = acl::Runtime::get();
  Loaded& loaded = all[{card, std::string(digest)}];
  if (!loaded.binary) {
    loaded.bytes = bytes;
    acl::LoadOption each[] = {{acl::kLazyLoadOption, {0}},
                              {acl::kMagicOption, {vector_only ? acl::kMagicOfVectorCore : acl::kMagicOfAnyCore}}};
    const acl::LoadOptions options = {each, std::size(each)};
    void* binary = nullptr;
    const acl::Status status = acl.load_binary(loaded.bytes.data(), loaded.bytes.size(), &options, &binary);
    if (status) return failure(status, "aclrtBinaryLoadFromData", name);
    loaded.binary = binary;
  }
  if (!loaded.function) {
    const acl::Status status = acl.get_function(loaded.binary, std::string(name).c_str(), &function);
    if (status) return failure(status, "aclrtBinaryGetFunction", name);
    loaded.function = function;
  }
  function = loaded.function;
  return ffi::Error::Success();
}

void* address_of(ffi::RemainingArgs operands, ffi::RemainingRets results, size_t place) {
  if (place < operands.size()) return operands.get<ffi::AnyBuffer>(place)->untyped_data();
  return results.get<ffi::AnyBuffer>(place - operands.size()).value()->untyped_data();
}

ffi::Error launch(void* stream, int32_t card, ffi::RemainingArgs operands, ffi::RemainingRets results,
                  std::string_view name, std::string_view binary, std::string_view digest, bool vector_only,
                  Integers pointers, Integers grid) {
  const acl::Runtime& acl = acl::Runtime::get();
  if (!acl.problem.empty()) return ffi::Error::Internal(acl.problem);
  if (grid.size() != 3) return ffi::Error::InvalidArgument("a grid has three sides");
  const uint32_t blocks = grid[0] * grid[1] * grid[2];
  if (blocks == 0) return ffi::Error::Success();

  void* function = nullptr;
  if (ffi::Error error = load(card, digest, binary, name, vector_only, function); error.failure()) return error;

  // The pointers, then the grid's three int32, padded to a whole word.
  std::vector<void*> arguments(pointers.size() + 2);
  const int64_t buffers = operands.size() + results.size();
  for (size_t i = 0; i < pointers.size(); ++i) {
    if (pointers[i] == kSyncAddress) {
      const acl::Status status = acl.get_sync_address(&arguments[i]);
      if (status) return failure(status, "aclrtGetHardwareSyncAddr", name);
    } else if (pointers[i] >= 0 && pointers[i] < buffers) {
      arguments[i] = address_of(operands, results, pointers[i]);
    } else if (pointers[i] != kNull) {
      return ffi::Error::InvalidArgument("a kernel's argument names no buffer");
    }
  }
  std::memcpy(&arguments[pointers.size()], grid.begin(), 3 * sizeof(int32_t));
  const size_t size = arguments.size() * sizeof(void*);
  const acl::Status status = acl.launch(function, blocks, stream, nullptr, arguments.data(), size, nullptr, 0);
  return status ? failure(status, "aclrtLaunchKernelWithHostArgs", name) : ffi::Error::Success();
}

}  // namespace

extern "C" __attribute__((visibility("default"))) const char* hla_acl_problem() {
  return acl::Runtime::get().problem.c_str();
}

extern "C" __attribute__((visibility("default"))) XLA_FFI_Error* hla_ascend_launch(XLA_FFI_CallFrame*);
XLA_FFI_DEFINE_HANDLER_SYMBOL(hla_ascend_launch, launch,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::PlatformStream<void*>>()
                                  .Ctx<ffi::DeviceOrdinal>()
                                  .RemainingArgs()
                                  .RemainingRets()
                                  .Attr<std::string_view>("name")
                                  .Attr<std::string_view>("binary")
                                  .Attr<std::string_view>("digest")
                                  .Attr<bool>("vector_only")
                                  .Attr<Integers>("pointers")
                                  .Attr<Integers>("grid"));

}  // namespace hla::ascend
