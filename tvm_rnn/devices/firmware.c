// Calls an archive's functions for firmware.py, which talks to it through QEMU's semihosting.
// A request brings the whole memory of one call, and the answer takes it back, so nothing lives here in between.
#include <tvm/ffi/c_api.h>

typedef struct {
  uint32_t function, count, size;  // the memory starts with `count` arguments
} Request;

typedef struct {
  int64_t value;
  uint32_t fault, ticks, seconds;
} Answer;

// The board's FPGA counts the time, which QEMU advances by the same amount for each instruction.
#define SECONDS ((volatile uint32_t *)(FPGA + 0x10))
#define TICKS ((volatile uint32_t *)(FPGA + 0x18))
#define CPACR (*(volatile uint32_t *)0xE000ED88)
#define CFSR (*(volatile uint32_t *)0xE000ED28)

extern char stack_top[];
extern TVMFFIAny memory[];
static int input, output;

static int ask_host(int operation, const void *argument) {
  register int r0 __asm__("r0") = operation;
  register const void *r1 __asm__("r1") = argument;
  __asm__ volatile("bkpt 0xab" : "+r"(r0) : "r"(r1) : "memory");
  return r0;
}

enum { OPEN = 1, WRITE = 5, READ = 6, EXIT = 0x18 };

// Each gives the bytes that are left. If that is all of them, the pipe has closed.
static void transfer(int operation, void *start, int size) {
  for (char *end = (char *)start + size; size;) {
    int left = ask_host(operation, (int[]){operation == READ ? input : output, (int)(end - size), size});
    if (left < 0 || left == size) ask_host(EXIT, 0);
    size = left;
  }
}

static void report_fault(void) {
  static Answer answer;
  answer.fault = CFSR | 1u << 31;
  transfer(WRITE, &answer, sizeof answer);
  ask_host(EXIT, 0);
}

// Takes two instructions for each pass, and five besides.
__attribute__((naked)) static int spin(void *handle, const TVMFFIAny *passes, int32_t count, TVMFFIAny *result) {
  __asm__("ldr r0, [r1, #8]\n adds r0, #1\n 1: subs r0, #1\n bne 1b\n bx lr");
}

#define DECLARE(name) __attribute__((weak)) __typeof__(spin) name;
#define LIST(name) name,
FUNCTIONS(DECLARE)
static __typeof__(spin) *const functions[] = {spin, FUNCTIONS(LIST)};

__attribute__((noinline)) static void serve(void) {
  static Request request;
  static Answer answer;
  static TVMFFIAny result;
  for (;;) {
    transfer(READ, &request, sizeof request);
    transfer(READ, memory, request.size);
    __typeof__(spin) *function = functions[request.function];
    uint32_t seconds = *SECONDS, ticks = *TICKS;
    function((void *)TICKS, memory, request.count, &result);
    answer.ticks = *TICKS - ticks, answer.seconds = *SECONDS - seconds, answer.value = result.v_int64;
    transfer(WRITE, &answer, sizeof answer);
    transfer(WRITE, memory, request.size);
  }
}

void start(void) {
  enum { READING = 1, APPENDING = 9 };
  CPACR |= 0xF << 20;  // the FPU and Helium are off after a reset
  __asm__ volatile("dsb\n isb" ::: "memory");
  input = ask_host(OPEN, (int[]){(int)"/dev/stdin", READING, 10});
  output = ask_host(OPEN, (int[]){(int)"/dev/stdout", APPENDING, 11});
  transfer(WRITE, &(uint32_t){(uint32_t)memory}, 4);
  serve();
}

// Every fault ends as a HardFault, as the others' own handlers are off.
__attribute__((used, section(".vectors"))) static void *const vectors[] = {stack_top, start, report_fault, report_fault};
