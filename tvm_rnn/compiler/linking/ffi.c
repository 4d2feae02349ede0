// A shell over entry.c for our runtime, in TVM FFI's calling convention. The runtime has checked every shape and type.
#include <tvm/ffi/c_api.h>

static void *address(const TVMFFIAny *argument) {
  if (argument->type_index == kTVMFFINone) return NULL;
  const DLTensor *tensor = argument->v_ptr;
  if (argument->type_index == kTVMFFITensor) tensor = (const DLTensor *)(argument->v_obj + 1);
  return tensor->data ? (char *)tensor->data + tensor->byte_offset : (char *)constants;  // an empty tensor may have no data
}

static int answer(TVMFFIAny *result, int64_t value) {
  *result = (TVMFFIAny){.type_index = kTVMFFIInt, .v_int64 = value};
  return 0;
}

// plan(dims, sizes) fills `sizes` with the workspace's bytes, then the shapes of the inputs, outputs and states.
EXPORT int __tvm_ffi_plan(void *handle, const TVMFFIAny *arguments, int32_t count, TVMFFIAny *result) {
  if (count != 2) return answer(result, NULL_ARGUMENT);
  int64_t *dim = address(arguments), *sizes = address(arguments + 1), offset[SLOTS + 1], bytes[STATES + 1];
  int status = QUEUES ? OK : place(dim, offset);
  if (status) return answer(result, status);
  sizes[0] = QUEUES ? 0 : offset[SLOTS] + ALIGNMENT;
  describe(dim, sizes + 1, bytes);
#if IS_FRAMED
  Step step;
  if (OWES && (status = plan_step(dim, &step))) return answer(result, status);
  if (OWES) sizes[0] = larger(sizes[0], bytes_for_stream(dim));
  for (int i = INPUTS; QUEUES && i < TRACKS; i++)
    if (tracks[i].axis >= 0) sizes[1 + tracks[i].shape + tracks[i].axis] = most_frames(&step, tracks + i);
#endif
  if (NEEDS_STATE) sizes[0] += state_size(dim);
  return answer(result, OK);
}

// state_size(dims) and reset(dims, state) are as in the header.
EXPORT int __tvm_ffi_state_size(void *handle, const TVMFFIAny *arguments, int32_t count, TVMFFIAny *result) {
  return answer(result, count == 1 ? state_size(address(arguments)) : 0);
}

EXPORT int __tvm_ffi_reset(void *handle, const TVMFFIAny *arguments, int32_t count, TVMFFIAny *result) {
  return answer(result, count == 2 ? reset(address(arguments), address(arguments + 1)) : NULL_ARGUMENT);
}

// TVM's thread pool as a `parallel_for`. It calls `work` once on each of its threads.
typedef struct {
  void *barrier;
  int32_t threads;
} Team;
typedef int Launch(int (*work)(int thread, Team *, void *job), void *job, int threads);
typedef struct {
  int count;
  void (*task)(void *data, int number), *data;
} Job;

static int work(int thread, Team *team, void *argument) {
  const Job *job = argument;
  for (int number = thread; number < job->count; number += team->threads) job->task(job->data, number);
  return 0;
}

static void on_tvm_pool(void *launch, int count, void (*task)(void *data, int number), void *data) {
  ((Launch *)launch)(work, &(Job){count, task, data}, 0);
}

#if THREADS > 1 && !IS_ARCHIVE
EXPORT Launch *__TVMBackendParallelLaunch;  // TVM's runtime fills it in as it loads the library. Apps never use it.
#else
static Launch *const __TVMBackendParallelLaunch = NULL;
#endif

static INLINED int forward(__typeof__(run) *function, const TVMFFIAny *arguments, int32_t count, Probe *probe) {
  enum { TURN = DIMS, CULPRIT, LIMIT, WORKSPACE_SIZE, COUNTS };
  enum { WEIGHTS = 3 + INPUTS, OUTPUT = WEIGHTS + IS_SWAPPABLE };
  if (count != OUTPUT + OUTPUTS) return NULL_ARGUMENT;
  void *pointer[OUTPUT + OUTPUTS], *pool = __TVMBackendParallelLaunch;
  for (int i = 0; i < count; i++) pointer[i] = address(arguments + i);
  int64_t *dim = pointer[1];
  Context context = {pool ? on_tvm_pool : NULL, pool, probe, dim[TURN] ^= 1, .count = dim + COUNTS};
  if (IS_SWAPPABLE) context.weights = pointer[WEIGHTS];
  int status = function(dim, pointer + 3, pointer + OUTPUT, pointer[0], pointer[2], dim[WORKSPACE_SIZE], &context);
  copy(dim + CULPRIT, context.fault, sizeof context.fault);
  return status;
}

// run(state, dims, workspace, inputs..., outputs...). The values that `forward` names follow the dims.
// A swappable library takes its weights, or None, after the inputs.
EXPORT int __tvm_ffi_run(void *handle, const TVMFFIAny *arguments, int32_t count, TVMFFIAny *result) {
#if IS_BOUNDED
  return answer(result, forward(run_counted, arguments, count, NULL));
#else
  return answer(result, forward(run, arguments, count, NULL));
#endif
}

#if IS_FRAMED
// flush takes the same arguments as run.
EXPORT int __tvm_ffi_flush(void *handle, const TVMFFIAny *arguments, int32_t count, TVMFFIAny *result) {
  return answer(result, forward(flush, arguments, count, NULL));
}
#endif

#if IS_SWAPPABLE
// These are as in the header.
EXPORT int __tvm_ffi_weights_size(void *handle, const TVMFFIAny *arguments, int32_t count, TVMFFIAny *result) {
  return answer(result, weights_size());
}

EXPORT int __tvm_ffi_pack_workspace_size(void *handle, const TVMFFIAny *arguments, int32_t count, TVMFFIAny *result) {
  return answer(result, packing_room());
}

EXPORT int __tvm_ffi_pack(void *handle, const TVMFFIAny *arguments, int32_t count, TVMFFIAny *result) {
  if (count != 6) return answer(result, NULL_ARGUMENT);
  return answer(result, pack(address(arguments), arguments[1].v_int64, address(arguments + 2), arguments[3].v_int64,
                             address(arguments + 4), arguments[5].v_int64));
}
#endif

#if IS_BARE
// A microcontroller's clock is its board's, and has 32 bits. The firmware passes its address as the handle.
typedef struct {
  Probe probe;
  const volatile uint32_t *clock;
} BoardProbe;
#define PROBE(sums) &(BoardProbe){{charge, sums, *(const volatile uint32_t *)handle}, handle}.probe

static void charge(Probe *probe, int layer) {
  probe->ticks[layer] += *((BoardProbe *)probe)->clock - (uint32_t)probe->last;
  probe->last = *((BoardProbe *)probe)->clock;
}
#else
#define PROBE(sums) &(Probe){charge, sums, ticks()}

static void charge(Probe *probe, int layer) {
  probe->ticks[layer] += ticks() - probe->last;
  probe->last = ticks();
}
#endif

// profile(ticks, ...) is run(...), and adds to each layer's ticks of the processor's clock.
EXPORT int __tvm_ffi_profile(void *handle, const TVMFFIAny *arguments, int32_t count, TVMFFIAny *result) {
  if (count < 1) return answer(result, NULL_ARGUMENT);
  return answer(result, forward(run, arguments + 1, count - 1, PROBE(address(arguments))));
}

// The header's `run` with a probe, which the estimator calls from C.
EXPORT int __tvm_ffi_probed(const void *dims, const void *inputs, const void *outputs, void *state, void *workspace,
                            size_t size, Probe *probe) {
  return run_structs(dims, inputs, outputs, state, workspace, size, &(Context){.probe = probe});
}
