// A mock libascendcl.so. It passes each call to acl.py, in the Python process that loaded it.
#include <stddef.h>
#include <stdint.h>

int PyGILState_Ensure(void);
void PyGILState_Release(int state);
int PyRun_SimpleStringFlags(const char* code, void* flags);

// acl.py sets both.
int (*mock_call)(const char* name, const uintptr_t* arguments);
char mock_error[1000];

static int forward(const char* name, const uintptr_t* arguments) {
  if (!mock_call) {
    const int state = PyGILState_Ensure();
    PyRun_SimpleStringFlags("__import__('support.npu.acl').npu.acl.connect()", NULL);
    PyGILState_Release(state);
  }
  return mock_call ? mock_call(name, arguments) : -1;
}

#define FORWARD(...) forward(__func__, (const uintptr_t[8]){__VA_ARGS__})
#define WORD(pointer) ((uintptr_t)(pointer))

int aclrtBinaryLoadFromData(const void* data, size_t size, const void* options, void** binary) {
  return FORWARD(WORD(data), size, WORD(options), WORD(binary));
}

int aclrtBinaryGetFunction(void* binary, const char* name, void** function) {
  return FORWARD(WORD(binary), WORD(name), WORD(function));
}

int aclrtGetHardwareSyncAddr(void** address) { return FORWARD(WORD(address)); }

int aclrtLaunchKernelWithHostArgs(void* function, uint32_t blocks, void* stream, void* config, void* arguments,
                                  size_t size, void* placeholders, size_t placeholder_count) {
  return FORWARD(WORD(function), blocks, WORD(stream), WORD(config), WORD(arguments), size, WORD(placeholders),
                 placeholder_count);
}

const char* aclGetRecentErrMsg(void) { return mock_error; }
