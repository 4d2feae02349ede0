// The entry points of every library: plain C for apps, and TVM FFI for Python and RPC.
// They check arguments, place buffers and call the kernels in order. They do no arithmetic on tensors.
#include <stddef.h>
#include <stdint.h>
#include <tvm/ffi/c_api.h>

enum { OK, NULL_ARGUMENT, BAD_DIMS, TOO_LARGE, SMALL_WORKSPACE, WRONG_STATE, CANNOT_STREAM };
enum { NULL_INPUTS = CANNOT_STREAM + 1, NULL_OUTPUTS, NULL_WORKSPACE, NULL_STATE, FIRST_CHECK = 16 };
enum { ALIGNMENT = 64 };

#define EXPORT __attribute__((visibility("default")))
#define HIDDEN __attribute__((visibility("hidden")))
#define HELPER static inline __attribute__((unused))

// Sizes saturate instead of overflowing, and are then refused as too large.
HELPER int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
HELPER int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }
HELPER int64_t times(int64_t a, int64_t b) {
  const int64_t most = INT64_C(1) << 48;
  int64_t product;
  return __builtin_mul_overflow(a, b, &product) ? most : smaller(larger(product, -most), most);
}
HELPER int64_t floor_div(int64_t a, int64_t b) { return b ? a / b - (a % b && (a < 0) != (b < 0)) : 0; }
HELPER int64_t floor_mod(int64_t a, int64_t b) { return a - floor_div(a, b) * b; }
HELPER int64_t trunc_div(int64_t a, int64_t b) { return b ? a / b : 0; }
HELPER int64_t trunc_mod(int64_t a, int64_t b) { return b ? a % b : 0; }
HELPER int64_t aligned(int64_t size) { return (size + ALIGNMENT - 1) & -ALIGNMENT; }

HELPER void copy(void *target, const void *source, int64_t size) {
  if (size > 0) __builtin_memcpy(target, source, size);
}
HELPER void *zeros(char *slot, int64_t size) { return __builtin_memset(slot, 0, size); }
HELPER void *filled(char *slot, int64_t size, int64_t value) {
  for (int64_t i = 0; i < size / 8; i++) ((int64_t *)slot)[i] = value;
  return slot;
}
HELPER void *one_sequence(char *slot, int64_t size, int64_t rows) {
  return zeros(filled(slot, size, rows), smaller(size, 8));
}

// A probe is told when each layer ends. Calls without one run a copy of the program that has no trace of it.
typedef struct Probe {
  void (*mark)(struct Probe *, int layer);
  int64_t *ticks, last;
} Probe;
#define MARK(layer) if (probe) probe->mark(probe, layer)
#define INLINED inline __attribute__((always_inline))

// Decaying state ends in denormals, which can cost a hundred cycles each. Kernels on other threads call these too.
#ifdef __aarch64__
HIDDEN void tvm_rnn_restore_mode(int64_t mode) { __asm__ volatile("msr fpcr, %0" ::"r"(mode) : "memory"); }
HIDDEN int64_t tvm_rnn_flush_denormals(void) {
  int64_t mode;
  __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
  tvm_rnn_restore_mode(1 << 24);  // flush to zero, round to nearest, no traps
  return mode;
}
static int64_t ticks(void) {
  int64_t now;
  __asm__ volatile("isb\nmrs %0, cntvct_el0" : "=r"(now)::"memory");
  return now;
}
#else
HIDDEN void tvm_rnn_restore_mode(int64_t mode) { __builtin_ia32_ldmxcsr(mode); }
HIDDEN int64_t tvm_rnn_flush_denormals(void) {
  int64_t mode = __builtin_ia32_stmxcsr();
  tvm_rnn_restore_mode(0x9FC0 | (mode & 0x3F));  // likewise. Changing the sticky flags would stall the pipeline.
  return mode;
}
static int64_t ticks(void) { return __builtin_ia32_lfence(), __builtin_ia32_rdtsc(); }
#endif

__asm__(
    ".section .rodata.constants, \"a\"\n.balign 64\n.hidden constants\n"
    "constants: .incbin \"constants.bin\"\n.byte 0\n.previous");
HIDDEN extern char constants[];

// The generated part. It defines the counts in capitals, the header's interface, and:
//   place     checks the dimensions, and gives the offset of each slot in the workspace, then its size
//   describe  gives the shapes of the inputs, outputs and states, and the bytes of each state
//   stand_in  gives the bytes that an output takes after the workspace's slots when its pointer is NULL
//   execute   calls the kernels
static int place(const int64_t *dim, int64_t *offset);
static void describe(const int64_t *dim, int64_t *shapes, int64_t *state_bytes);
static int64_t stand_in(const int64_t *dim, int output);
static INLINED int execute(const int64_t *dim, void **input, void *const *output, void *const *state, int resume,
                           char *workspace, const int64_t *offset, int64_t threads, int64_t turn, int64_t *fault,
                           Probe *probe);
static size_t workspace_size(const int64_t *dim, void *const *output);
static size_t state_size(const int64_t *dim);
static int reset(const int64_t *dim, void *state);
static int run(const int64_t *dim, void **input, void **output, void *state, void *workspace, size_t size,
               Probe *probe);
#include "model.inc"

static int start(const int64_t *dim, void **input, void **output, void *const *state, int resume,
                 void *workspace, size_t size, int64_t threads, int64_t turn, int64_t *fault, Probe *probe) {
  int64_t offset[SLOTS + 1];
  int status = place(dim, offset);
  if (status) return status;
  if (size < (size_t)offset[SLOTS] + ALIGNMENT) return SMALL_WORKSPACE;
  char *slots = (char *)aligned((intptr_t)workspace);
  int64_t end = offset[SLOTS];
  for (int final = 1; final >= 0; final--)  // any workspace has room for final states, so the others take the blame
    for (int i = 0; i < OUTPUTS; i++) {
      if (output[i] || is_final_state[i] != final || !stand_in(dim, i)) continue;
      output[i] = slots + end;
      end += aligned(stand_in(dim, i));
      if (size < (size_t)end + ALIGNMENT) return FIRST_OUTPUT + i;
    }
  int64_t mode = tvm_rnn_flush_denormals();
  if (__builtin_expect(!probe, 1))
    status = execute(dim, input, output, state, resume, slots, offset, threads, turn, fault, NULL);
  else
    status = execute(dim, input, output, state, resume, slots, offset, threads, turn, fault, probe);
  tvm_rnn_restore_mode(mode);
  return status;
}

// The C interface. A state is this header, then each of the program's states.
typedef struct {
  uint64_t size, calls;
} StateHeader;

// Without the outputs, it allows for those that are the layers' final states, which do not grow with the sequence.
static size_t workspace_size(const int64_t *dim, void *const *output) {
  int64_t offset[SLOTS + 1];
  if (place(dim, offset)) return 0;
  size_t size = offset[SLOTS] + ALIGNMENT;
  for (int i = 0; i < OUTPUTS; i++)
    if (output ? !output[i] : is_final_state[i]) size += aligned(stand_in(dim, i));
  return size;
}

static size_t state_offsets(const int64_t *dim, int64_t *offset) {
  int64_t shapes[SHAPE_VALUES + 1], bytes[STATES + 1], size = sizeof(StateHeader);
  if (!STREAMS || !workspace_size(dim, NULL)) return 0;
  describe(dim, shapes, bytes);
  for (int i = 0; i < STATES; size += (bytes[i++] + 3) & -4) offset[i] = size;
  return size;
}

static size_t state_size(const int64_t *dim) { return state_offsets(dim, (int64_t[STATES + 1]){0}); }

static int reset(const int64_t *dim, void *state) {
  StateHeader header = {state_size(dim), 0};
  if (!header.size) return STREAMS ? BAD_DIMS : CANNOT_STREAM;
  if (!state) return NULL_STATE;
  copy(zeros(state, header.size), &header, sizeof header);
  return OK;
}

static int run(const int64_t *dim, void **input, void **output, void *state, void *workspace, size_t size,
               Probe *probe) {
  int64_t fault[2], offset[STATES + 1];
  if (!workspace) return NULL_WORKSPACE;
  if (!state) return start(dim, input, output, NULL, 0, workspace, size, 1, 0, fault, probe);
  if (!STREAMS) return CANNOT_STREAM;
  StateHeader header;
  copy(&header, state, sizeof header);
  size_t expected = state_offsets(dim, offset);
  if (!expected) return place(dim, (int64_t[SLOTS + 1]){0});
  if (header.size != expected) return WRONG_STATE;
  void *vectors[STATES + 1];
  for (int i = 0; i < STATES; i++) vectors[i] = (char *)state + offset[i];
  int status = start(dim, input, output, vectors, header.calls > 0, workspace, size, 1, header.calls & 1, fault, probe);
  if (!status) copy(state, &(StateHeader){expected, header.calls + 1}, sizeof header);
  return status;
}

// The FFI interface, which only our runtime calls. It has checked every shape and type.
static void *address(const TVMFFIAny *argument) {
  if (argument->type_index == kTVMFFINone) return NULL;
  const DLTensor *tensor = argument->v_ptr;
  if (argument->type_index == kTVMFFITensor) tensor = (const DLTensor *)(argument->v_obj + 1);
  return tensor->data ? (char *)tensor->data + tensor->byte_offset : constants;  // an empty tensor may have no data
}

static int answer(TVMFFIAny *result, int status) {
  *result = (TVMFFIAny){.type_index = kTVMFFIInt, .v_int64 = status};
  return 0;
}

// plan(dims, sizes) fills `sizes` with the workspace's bytes, then the shapes of the inputs, outputs and states.
EXPORT int __tvm_ffi_plan(void *handle, const TVMFFIAny *arguments, int32_t count, TVMFFIAny *result) {
  if (count != 2) return answer(result, NULL_ARGUMENT);
  int64_t *dim = address(arguments), *sizes = address(arguments + 1), offset[SLOTS + 1], bytes[STATES + 1];
  int status = place(dim, offset);
  if (status) return answer(result, status);
  sizes[0] = offset[SLOTS] + ALIGNMENT;
  describe(dim, sizes + 1, bytes);
  return answer(result, OK);
}

static int forward(const TVMFFIAny *arguments, int32_t count, Probe *probe) {
  int mode = count > 0 ? arguments->v_int64 : 0;
  if (count != 3 + INPUTS + OUTPUTS + (mode ? STATES : 0)) return NULL_ARGUMENT;
  void *tensors[INPUTS + OUTPUTS + STATES];
  for (int i = 3; i < count; i++) tensors[i - 3] = address(arguments + i);
  int64_t *dim = address(arguments + 1);
  void **state = mode ? tensors + INPUTS + OUTPUTS : NULL, *workspace = address(arguments + 2);
  int64_t turn = dim[DIMS] ^= 1, *fault = dim + DIMS + 1;
  return start(dim, tensors, tensors + INPUTS, state, mode == 2, workspace, SIZE_MAX, THREADS, turn, fault, probe);
}

// run(mode, dims, workspace, inputs..., outputs..., states...). Mode 0 has no states, 1 saves them, and 2 also
// resumes from them. Three values follow the dims: the turn, then a failed check's culprit and limit.
EXPORT int __tvm_ffi_run(void *handle, const TVMFFIAny *arguments, int32_t count, TVMFFIAny *result) {
  return answer(result, forward(arguments, count, NULL));
}

static void charge(Probe *probe, int layer) {
  probe->ticks[layer] += ticks() - probe->last;
  probe->last = ticks();
}

// profile(ticks, ...) is run(...), and adds to each layer's ticks of the processor's clock.
EXPORT int __tvm_ffi_profile(void *handle, const TVMFFIAny *arguments, int32_t count, TVMFFIAny *result) {
  if (count < 1) return answer(result, NULL_ARGUMENT);
  return answer(result, forward(arguments + 1, count - 1, &(Probe){charge, address(arguments), ticks()}));
}
