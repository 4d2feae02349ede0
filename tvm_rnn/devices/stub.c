// Serves the emulated 32-bit board over stdin and stdout, as TVM's RPC server has no 32-bit build.
// A request is an operation, an address and a size, and then that many bytes if it brings any. Its answer is a
// number, and then the bytes that were asked for, if any.
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/auxv.h>
#include <tvm/ffi/c_api.h>

enum { HWCAP, OPEN, FIND, ALLOCATE, FREE, WRITE, READ, CALL };

static void *found(void *pointer) {
  if (!pointer) fprintf(stderr, "%s\n", dlerror() ?: "out of memory"), exit(1);
  return pointer;
}

static void *received(void *target, size_t size) {
  if (fread(target, 1, size, stdin) != size) exit(0);
  return target;
}

static DLTensor *tensor(size_t size) {
  DLTensor *made = aligned_alloc(64, 128 + (size & -64));
  if (made) *made = (DLTensor){.data = (char *)made + 64};
  return made;
}

int main(void) {
  for (;;) {
    uint64_t request[3];
    received(request, sizeof request);
    void *address = (void *)(uintptr_t)request[1];
    size_t size = request[2];
    int operation = request[0], has_bytes = operation == OPEN || operation == FIND || operation == CALL;
    void *bytes = has_bytes ? received(found(calloc(1, size + 1)), size) : NULL;
    TVMFFIAny answer = {0};
    switch (operation) {
      case HWCAP: answer.v_int64 = getauxval(AT_HWCAP); break;
      case OPEN: answer.v_int64 = (uintptr_t)found(dlopen(bytes, RTLD_NOW)); break;
      case FIND: answer.v_int64 = (uintptr_t)found(dlsym(address, bytes)); break;
      case ALLOCATE: answer.v_int64 = request[2] < PTRDIFF_MAX ? (uintptr_t)tensor(size) : 0; break;
      case FREE: free(address); break;
      case WRITE: received(((DLTensor *)address)->data, size); break;
      case CALL: ((TVMFFISafeCallType)address)(NULL, bytes, size / sizeof answer, &answer); break;
    }
    fwrite(&answer.v_int64, sizeof answer.v_int64, 1, stdout);
    if (operation == READ) fwrite(((DLTensor *)address)->data, 1, size, stdout);
    fflush(stdout);
    free(bytes);
  }
}
