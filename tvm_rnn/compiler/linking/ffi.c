// The TVM FFI interface of a shared library, which only our runtime calls. It has checked every shape and type.
#include <tvm/ffi/c_api.h>

static void *address(const TVMFFIAny *argument) {
  if (argument->type_index == kTVMFFINone) return NULL;
  const DLTensor *tensor = argument->v_ptr;
  if (argument->type_index == kTVMFFITensor) tensor = (const DLTensor *)(argument->v_obj + 1);
  return tensor->data ? (char *)tensor->data + tensor->byte_offset : (char *)constants;  // an empty tensor may have no data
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

EXPORT extern __typeof__(probed) __tvm_ffi_probed __attribute__((alias("probed")));  // for the estimator
