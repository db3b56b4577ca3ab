// XLA's CPU plugin, answering to the name "npu" and giving FFI handlers a stream. Nothing runs on Ascend.
//
// NPU_DOUBLE_CARDS: how many devices it has (1). With 0, it does not start.
// NPU_DOUBLE_SKIPS: if set, a custom call does nothing and reports success.
// NPU_DOUBLE_LACKS: StableHLO operations, with commas between them. It refuses a program that has one.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "pjrt_c_api.h"
#include "xla/ffi/api/c_api.h"

typedef struct {
  size_t struct_size;
  const char* name;
  size_t name_size;
  XLA_FFI_Handler* handler;
  const char* platform;
  size_t platform_size;
  int traits;
} Registration;

typedef struct {
  PJRT_Extension_Base base;
  void* others[2];
  PJRT_Error* (*register_handler)(Registration*);
} FfiExtension;

// The buffers of one custom call. From it, the mock ACL knows the size behind each pointer without
// trusting the handler.
typedef struct {
  int64_t count;
  struct {
    void* data;
    int64_t bytes;
  } buffers[256];
} Stream;

static const PJRT_Api* inner;
static FfiExtension inner_ffi;
static XLA_FFI_Handler* handler;
static _Thread_local Stream stream;
static _Thread_local char own_error[200];

static void* copy_of(const void* structure) {
  const size_t size = *(const size_t*)structure;
  return memcpy(malloc(size), structure, size);
}

static PJRT_Error* fail(const char* message, const char* subject) {
  snprintf(own_error, sizeof own_error, "%s%s", message, subject);
  return (PJRT_Error*)own_error;
}

static void destroy_error(PJRT_Error_Destroy_Args* args) {
  if ((char*)args->error != own_error) inner->PJRT_Error_Destroy(args);
}

static void error_message(PJRT_Error_Message_Args* args) {
  if ((const char*)args->error != own_error) return inner->PJRT_Error_Message(args);
  args->message = own_error;
  args->message_size = strlen(own_error);
}

static PJRT_Error* error_code(PJRT_Error_GetCode_Args* args) {
  if ((const char*)args->error != own_error) return inner->PJRT_Error_GetCode(args);
  args->code = PJRT_Error_Code_UNIMPLEMENTED;
  return NULL;
}

static PJRT_Error* platform_name(PJRT_Client_PlatformName_Args* args) {
  args->platform_name = "npu";
  args->platform_name_size = 3;
  return NULL;
}

static PJRT_Error* create_client(PJRT_Client_Create_Args* args) {
  const char *cards = getenv("NPU_DOUBLE_CARDS"), *name = "cpu_device_count";
  const PJRT_NamedValue count = {.struct_size = PJRT_NamedValue_STRUCT_SIZE,
                                 .name = name,
                                 .name_size = strlen(name),
                                 .type = PJRT_NamedValue_kInt64,
                                 .int64_value = cards ? atoi(cards) : 1,
                                 .value_size = 1};
  if (count.int64_value == 0) return fail("the double has no card", "");
  args->create_options = &count;
  args->num_options = 1;
  return inner->PJRT_Client_Create(args);
}

// A program is bytecode, whose table of strings has each operation's name with a version: "sort_v1".
static PJRT_Error* compile(PJRT_Client_Compile_Args* args) {
  const char* rest = getenv("NPU_DOUBLE_LACKS");
  char name[64], entry[80] = "";
  for (int used; rest && sscanf(rest, "%63[^,]%n", name, &used) == 1; rest += used + (rest[used] == ',')) {
    const int size = 1 + sprintf(entry + 1, "%s_v", name);
    if (memmem(args->program->code, args->program->code_size, entry, size)) return fail("the double lacks ", name);
  }
  return inner->PJRT_Client_Compile(args);
}

static void list_buffers(void** buffers, int64_t count) {
  static const int sizes[] = {[XLA_FFI_DataType_S16] = 2,
                              [XLA_FFI_DataType_U16] = 2,
                              [XLA_FFI_DataType_F16] = 2,
                              [XLA_FFI_DataType_BF16] = 2,
                              [XLA_FFI_DataType_S32] = 4,
                              [XLA_FFI_DataType_U32] = 4,
                              [XLA_FFI_DataType_F32] = 4,
                              [XLA_FFI_DataType_S64] = 8,
                              [XLA_FFI_DataType_U64] = 8,
                              [XLA_FFI_DataType_F64] = 8,
                              [63] = 0};
  for (int64_t i = 0; i < count; ++i) {
    const XLA_FFI_Buffer* buffer = buffers[i];
    int64_t bytes = sizes[buffer->dtype] ? sizes[buffer->dtype] : 1;
    for (int64_t axis = 0; axis < buffer->rank; ++axis) bytes *= buffer->dims[axis];
    stream.buffers[stream.count].data = buffer->data;
    stream.buffers[stream.count++].bytes = bytes;
  }
}

static XLA_FFI_Error* get_stream(XLA_FFI_Stream_Get_Args* args) {
  args->stream = &stream;
  return NULL;
}

static XLA_FFI_Error* call_handler(XLA_FFI_CallFrame* frame) {
  if (frame->extension_start) return handler(frame);  // XLA asks for the handler's version
  if (getenv("NPU_DOUBLE_SKIPS")) return NULL;
  stream.count = 0;
  list_buffers(frame->args.args, frame->args.size);
  list_buffers(frame->rets.rets, frame->rets.size);
  const XLA_FFI_Api* original = frame->api;
  XLA_FFI_Api* api = copy_of(original);
  api->XLA_FFI_Stream_Get = get_stream;
  frame->api = api;
  XLA_FFI_Error* error = handler(frame);
  frame->api = original;
  free(api);
  return error;
}

static PJRT_Error* register_handler(Registration* args) {
  if (args->platform_size != 3 || memcmp(args->platform, "npu", 3)) return fail("not this platform", "");
  if (handler) return fail("the double takes one handler", "");
  handler = args->handler;
  Registration on_host = *args;
  on_host.handler = call_handler;
  on_host.platform = "Host";
  on_host.platform_size = 4;
  return inner_ffi.register_handler(&on_host);
}

const PJRT_Api* GetPjrtApi(void) {
  static PJRT_Api* api;
  if (api) return api;
  void* library = dlopen(INNER, RTLD_NOW | RTLD_LOCAL);
  if (!library) return NULL;
  const PJRT_Api* (*get_inner)(void) = dlsym(library, "GetPjrtApi");
  api = copy_of(inner = get_inner());
  api->PJRT_Error_Destroy = destroy_error;
  api->PJRT_Error_Message = error_message;
  api->PJRT_Error_GetCode = error_code;
  api->PJRT_Client_Create = create_client;
  api->PJRT_Client_PlatformName = platform_name;
  api->PJRT_Client_Compile = compile;
  for (PJRT_Extension_Base** link = &api->extension_start; *link; link = &(*link)->next) {
    *link = copy_of(*link);
    if ((*link)->type != PJRT_Extension_Type_FFI) continue;
    inner_ffi = *(FfiExtension*)*link;
    ((FfiExtension*)*link)->register_handler = register_handler;
  }
  return api;
}
