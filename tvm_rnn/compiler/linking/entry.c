// The one way into every library. The header's functions forward to those here, and so does ffi.c for Python and RPC.
// They check arguments, place buffers and call the kernels in order. They do no arithmetic on tensors.
#include <stddef.h>
#include <stdint.h>

#include "counts.inc"  // generated: the names in capitals that are not defined here

enum { OK, NULL_ARGUMENT, BAD_DIMS, TOO_LARGE, SMALL_WORKSPACE, WRONG_STATE, CANNOT_STREAM };
enum { NULL_INPUTS = CANNOT_STREAM + 1, NULL_OUTPUTS, NULL_WORKSPACE, NULL_STATE, UNSUITED_PROCESSOR, FIRST_CHECK = 16 };
enum { WRONG_COUNT = UNSUITED_PROCESSOR + 1, SMALL_WEIGHTS, NOT_PACKED };
enum { ALIGNMENT = 64 };

#define EXPORT __attribute__((visibility("default")))
#define HIDDEN __attribute__((visibility("hidden")))
#define HELPER static inline __attribute__((unused))
#ifndef IS_SIZING
#define ARITHMETIC HELPER
#endif
#if IS_BARE
#define STORED __attribute__((section(WEIGHTS_SECTION)))  // so that a linker script can move them
#else
#define STORED
#endif

// Sizes saturate instead of overflowing, and are then refused as too large.
ARITHMETIC int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
ARITHMETIC int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }
ARITHMETIC int64_t times(int64_t a, int64_t b) {
  const int64_t most = INT64_C(1) << 48;
  int64_t product;
  return __builtin_mul_overflow(a, b, &product) ? most : smaller(larger(product, -most), most);
}
ARITHMETIC int64_t floor_div(int64_t a, int64_t b) { return b ? a / b - (a % b && (a < 0) != (b < 0)) : 0; }
ARITHMETIC int64_t floor_mod(int64_t a, int64_t b) { return a - floor_div(a, b) * b; }
ARITHMETIC int64_t trunc_div(int64_t a, int64_t b) { return b ? a / b : 0; }
ARITHMETIC int64_t trunc_mod(int64_t a, int64_t b) { return b ? a % b : 0; }
HELPER int64_t aligned(int64_t size) { return (size + ALIGNMENT - 1) & -ALIGNMENT; }
HELPER int is_addressable(int64_t size) { return size < PTRDIFF_MAX - ALIGNMENT; }  // 2 GB on 32-bit ARM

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

// A probe is told when each layer ends. Calls without one run a copy of the program that has no trace of it,
// except on a microcontroller, where flash is too scarce for two.
typedef struct Probe {
  void (*mark)(struct Probe *, int layer);
  int64_t *ticks, last;
} Probe;
#if IS_BARE  // a call at each layer takes half the code of a test
__attribute__((noinline)) static void mark(Probe *probe, int layer) { if (probe) probe->mark(probe, layer); }
#define MARK(layer) mark(probe, layer)
#else
#define MARK(layer) if (probe) probe->mark(probe, layer)
#endif
#define INLINED inline __attribute__((always_inline))

#include "processor.c"

// What a call has besides its buffers. All zeros is a plain call on one thread.
typedef struct {
  void (*parallel_for)(void *pool, int count, void (*task)(void *data, int number), void *data);
  void *pool;
  Probe *probe;
  int64_t turn;      // which way a call without a state walks the weights
  int64_t fault[2];  // the value that failed a check, and its limit
  int64_t length;    // of a sequence that has ended
  int64_t *count;    // receives the frames that each output was given
  const void *weights;  // what `pack` made, or NULL for the library's own
  int64_t measured[IS_BOUNDED ? OUTPUTS : 1];  // the frames of the outputs whose length depends on values
} Context;

typedef struct {
  int (*kernel)(void *variables, int64_t number);
  void *variables;
} Task;

HELPER void run_task(void *data, int number) {
  const Task *task = data;
  int64_t mode = flush_denormals();  // each thread has a mode of its own
  task->kernel(task->variables, number);
  restore_mode(mode);
}

// A kernel's `threads` is the address of the call's context.
HELPER void share(int64_t threads, int count, Task task) {
  const Context *context = (const Context *)(uintptr_t)threads;
  context->parallel_for(context->pool, count, run_task, &task);
}

__attribute__((unused)) STORED static const _Alignas(ALIGNMENT) unsigned char constants[] = {
#embed "constants.bin" clang::offset(1)
};

// In a section that is loaded, which `strip` leaves alone. A microcontroller's is apart, as it must take no flash.
#if !IS_BARE
#ifdef __APPLE__
__attribute__((used, section("__TEXT,__tvm_rnn")))
#else
__attribute__((used, retain, section(".tvm_rnn")))
#endif
static const unsigned char manifest[] = {
#embed "manifest.bin"
};
#endif

// The generated part. It defines:
//   place     checks the dimensions, and gives the SLOTS offsets in the workspace that depend on them, then its size
//   describe  gives the shapes of the inputs, outputs and states, and the bytes of each state
//   stand_in  gives the bytes that an output takes after the workspace's slots when its pointer is NULL
//   bound     gives the capacity of an output whose length depends on values
//   execute   calls the kernels
#include "model.inc"

#if IS_SWAPPABLE
#include "weights.c"
#endif

// Without the outputs, it allows for those that are the layers' final states, which do not grow with the sequence.
static size_t bytes_for_chunk(const int64_t *dim, void *const *output) {
  int64_t offset[SLOTS + 1];
  if (place(dim, offset)) return 0;
  int64_t size = offset[SLOTS] + ALIGNMENT;
  for (int i = 0; i < OUTPUTS; i++)
    if (output ? !output[i] : is_final_state[i]) size += aligned(stand_in(dim, i));
  return is_addressable(size) ? size : 0;
}

#if IS_FRAMED
static int64_t bytes_for_stream(const int64_t *dim);
#endif

static size_t workspace_size(const int64_t *dim, void *const *output) {
  int64_t size = QUEUES ? 1 : bytes_for_chunk(dim, output);
#if IS_FRAMED
  int64_t framed = OWES && size ? bytes_for_stream(dim) : size;
  size = framed ? larger(size, framed) : 0;
#endif
  return is_addressable(size) ? size : 0;
}

// A stream's state is this header, then each of the program's states. runtime/state.py knows the layout too.
typedef struct {
  uint64_t size, calls;
} StateHeader;

static size_t state_offsets(const int64_t *dim, int64_t *offset) {
  int64_t shapes[SHAPE_VALUES + 1], bytes[STATES + 1], size = sizeof(StateHeader);
  describe(dim, shapes, bytes);
  for (int i = 0; i < STATES; size += (bytes[i++] + 3) & -4) offset[i] = size;
  return is_addressable(size) ? size : 0;
}

static size_t state_size(const int64_t *dim) {
  return STREAMS && workspace_size(dim, NULL) ? state_offsets(dim, (int64_t[STATES + 1]){0}) : 0;
}

// Every byte after the header becomes zero.
static int reset(const int64_t *dim, void *state) {
  StateHeader header = {state_size(dim), 0};
  if (!header.size) return STREAMS ? BAD_DIMS : CANNOT_STREAM;
  if (!state) return NULL_STATE;
  if (best_variant() < 0) return UNSUITED_PROCESSOR;
  copy(zeros(state, header.size), &header, sizeof header);
  return OK;
}

// Gives a call that stands alone a state at the end of its workspace. With NEEDS_STATE, `workspace_size` leaves that
// out. The rest of the workspace ends on a multiple of ALIGNMENT, so rounding down takes nothing from it.
HELPER int borrow_state(const int64_t *dim, void *const *output, void **state, char *workspace, size_t *size) {
  size_t bytes = state_size(dim);
  if (NEEDS_STATE && *size < (uint64_t)workspace_size(dim, output) + bytes) return NULL_STATE;
  *size -= bytes;
  return reset(dim, *state = (void *)((uintptr_t)(workspace + *size) & -ALIGNMENT));
}

// Gives room after the slots, which finish at `end`, to the outputs that are NULL but must be computed.
static INLINED int find_room_for_nulls(const int64_t *dim, void **output, char *slots, int64_t end, size_t size) {
  for (int final = 1; final >= 0; final--)  // any workspace has room for final states, so the others take the blame
    for (int i = 0; i < OUTPUTS; i++) {
      if (output[i] || is_final_state[i] != final || !stand_in(dim, i)) continue;
      output[i] = slots + end;
      end += aligned(stand_in(dim, i));
      if (size < (uint64_t)end + ALIGNMENT) return FIRST_OUTPUT + i;
    }
  return OK;
}

static int run_chunk(const int64_t *dim, void **input, void **output, void *state, void *workspace, size_t size,
                     Context *context) {
  if (!workspace) return NULL_WORKSPACE;
  if (state && !STREAMS) return CANNOT_STREAM;
  int64_t offset[SLOTS + 1], state_offset[STATES + 1];
  int variant = best_variant(), status = variant < 0 ? UNSUITED_PROCESSOR : place(dim, offset);
  if (!status && NEEDS_STATE && !QUEUES && !state) status = borrow_state(dim, output, &state, workspace, &size);
  if (status) return status;

  const char *weights = NULL;
#if IS_SWAPPABLE
  if (!(weights = packed_part(context->weights))) return NOT_PACKED;
#endif

  StateHeader header = {0};
  void *states[STATES + 1];
  if (state) {
    size_t expected = state_offsets(dim, state_offset);
    copy(&header, state, sizeof header);
    if (!expected) return TOO_LARGE;
    if (header.size != expected) return WRONG_STATE;
    for (int i = 0; i < STATES; i++) states[i] = (char *)state + state_offset[i];
  }
  if (size < (uint64_t)offset[SLOTS] + ALIGNMENT) return SMALL_WORKSPACE;
  char *slots = (char *)(uintptr_t)aligned((uintptr_t)workspace);
  if ((status = find_room_for_nulls(dim, output, slots, offset[SLOTS], size))) return status;

  int64_t threads = context->parallel_for ? (uintptr_t)context : 0, turn = state ? header.calls & 1 : context->turn;
  int64_t mode = flush_denormals(), length = context->length ? context->length : INT64_C(1) << 44;  // beyond any
#define EXECUTE(probe) execute(dim, input, output, state ? states : NULL, header.calls > 0, slots, offset, threads, \
                               turn, length, context->fault, context->measured, weights, variant, probe)
  status = !IS_BARE && __builtin_expect(!context->probe, 1) ? EXECUTE(NULL) : EXECUTE(context->probe);
  restore_mode(mode);
  if (state && !status) copy(state, &(StateHeader){header.size, header.calls + 1}, sizeof header);
  return status;
}

#if IS_FRAMED
#include "stream.c"
#else
#define run run_chunk
#if IS_BOUNDED
#include "counting.c"
#endif
#endif

#ifndef IS_SIZING
#include "forwarders.inc"  // generated: the header's functions

// A microcontroller loads no library, so the emulator's firmware links these. An app's linker drops them.
#if !IS_ARCHIVE || IS_BARE
#include "ffi.c"
#endif
#endif
