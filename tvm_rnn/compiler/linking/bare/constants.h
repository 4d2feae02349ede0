/* What the functions of the same names return$call, so that all memory can be static. */
$sizes

/* The most bytes of stack that any function here takes. Interrupts and your parallel_for take more. */
#define ${guard}_STACK_SIZE $stack

/* Enough bytes for a call with any dimensions, in the order of ${name}_dims.
 * They are constant expressions if their arguments are. */
#define $larger(a, b) ((a) > (b) ? (a) : (b))
$macros
