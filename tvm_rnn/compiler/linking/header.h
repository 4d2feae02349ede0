/* The C interface of a model compiled by tvm_rnn for $core, in $precision.
 *
 * The caller owns all memory. No function allocates, locks or makes a system call, and any number of
 * threads may run the model at once, each with its own workspace and state.
 * Tensors are dense, row-major and aligned to their elements. Outputs must not overlap inputs.
 */
#ifndef TVM_RNN_${guard}_H
#define TVM_RNN_${guard}_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
$constants
/* The sizes that may change from call to call. If there are none, pass NULL. */
typedef struct {
$dims
} ${name}_dims;

/* An optional input may be NULL. A stream reads initial states only in its first call. */
typedef struct {
$inputs
} ${name}_inputs;

/* An output that is not wanted may be NULL. Except for a layer's final state, that may take more workspace. */
typedef struct {
$outputs
} ${name}_outputs;

/* Bytes of scratch for one call, at any alignment, or 0 if the dimensions are refused. */
size_t ${name}_workspace_size(const ${name}_dims *dims);

/* The same, for calls that leave out the outputs which are NULL here. */
size_t ${name}_workspace_size_for(const ${name}_dims *dims, const ${name}_outputs *outputs);

/* Bytes of a stream's state, aligned as for float, or 0 if it cannot stream: reset's error says why. */
size_t ${name}_state_size(const ${name}_dims *dims);

/* Starts a stream afresh. Call it before the first run, and whenever the batch size changes. */
int ${name}_reset(const ${name}_dims *dims, void *state);

/* Returns 0, or an error code and leaves the state as it was. With a NULL state, the call stands alone. */
int ${name}_run(const ${name}_dims *dims, const ${name}_inputs *inputs, const ${name}_outputs *outputs,
    void *state, void *workspace, size_t workspace_size);

/* The most threads that a call can keep busy, which is the `threads` that the library was built with. */
#define ${guard}_THREADS $threads

/* Calls task(data, number) once for each number from 0 to count - 1, in any order and on any threads, and returns
 * when all have finished. Tasks never wait for each other, and count is at most THREADS. */
typedef void ${name}_parallel_for(void *pool, int count, void (*task)(void *data, int number), void *data);

/* The same as run, but shares out large layers through parallel_for, to which it passes pool. */
int ${name}_run_parallel(const ${name}_dims *dims, const ${name}_inputs *inputs, const ${name}_outputs *outputs,
    void *state, void *workspace, size_t workspace_size, ${name}_parallel_for *parallel_for, void *pool);

${stream}${weights}/* The text of an error code. */
const char *${name}_error(int code);

#ifdef __cplusplus
}
#endif

#endif
