// The end of a stream, and chunks of any length. Both cut frames into whole strides, and run the program on those.

// How an input or an output lies in time.
typedef struct {
  int shape, rank;  // its place among the values that `describe` gives
  int axis;         // of time, or -1
  int queue;        // the state in which its frames wait, or -1
  int64_t item, per_stride, delay, tail;
} Track;

// The generated part. It defines `tracks`, for the inputs and then the outputs, some constants, and:
//   set_strides   changes the dimensions to those of a chunk of so many strides
//   measure       gives each output's frames for a whole sequence, and returns the strides that the others need
//   check_length  refuses a sequence that the model cannot take
#include "stream.inc"

enum { TRACKS = INPUTS + OUTPUTS };

// Some frames of a sequence. Frame 0 is the first of the stride that is to run next.
typedef struct {
  char *data;
  int64_t first, frames;
} Span;

// A run of the program, with a place for its tensors at the start of the workspace.
typedef struct {
  int64_t dim[DIMS + 1], strides, given, bytes;
  int64_t rows[TRACKS], width[TRACKS], offset[TRACKS];  // the elements before the time axis, and the bytes after it
} Step;

static int64_t ceil_div(int64_t a, int64_t b) { return -floor_div(-a, b); }

static int plan_step(const int64_t *dim, Step *step) {
  int64_t shapes[SHAPE_VALUES + 1], bytes[STATES + 1], offset[SLOTS + 1];
  for (int i = 0; i < DIMS; i++)
    if (dim[i] < 0 || dim[i] > INT32_MAX) return dim[i] < 0 ? BAD_DIMS : TOO_LARGE;
  describe(dim, shapes, bytes);
  step->given = shapes[tracks[PACE].shape + tracks[PACE].axis];
  for (int i = 0; QUEUES && i < INPUTS; i++)
    if (tracks[i].axis >= 0 && shapes[tracks[i].shape + tracks[i].axis] != step->given) return BAD_DIMS;
  step->strides = CHUNK ? CHUNK : larger(ceil_div(step->given, STRIDE), 1);
  copy(step->dim, dim, DIMS * sizeof *dim);
  set_strides(step->dim, step->strides);
  int status = place(step->dim, offset);
  if (status) return status;
  describe(step->dim, shapes, bytes);
  step->bytes = 0;
  for (int i = 0; i < TRACKS; i++) {
    const Track *track = tracks + i;
    step->rows[i] = 1, step->width[i] = track->item, step->offset[i] = step->bytes;
    for (int axis = 0; axis < track->rank; axis++)
      if (axis != track->axis) *(axis < track->axis ? step->rows + i : step->width + i) *= shapes[track->shape + axis];
    int64_t frames = track->axis < 0 ? i >= INPUTS : step->strides * track->per_stride;
    step->bytes += aligned(step->rows[i] * frames * step->width[i]);
  }
  step->bytes += ALIGNMENT;
  return OK;
}

// A call that stands alone still needs queues, so the workspace ends with room for a state, unless that is scarce.
static int64_t bytes_for_stream(const int64_t *dim) {
  Step step;
  int64_t offset[SLOTS + STATES + 1];
  if (plan_step(dim, &step)) return 0;
  int64_t spare = QUEUES && !NEEDS_STATE ? state_offsets(step.dim, offset) + ALIGNMENT : 0;
  place(step.dim, offset);
  return step.bytes + offset[SLOTS] + ALIGNMENT + spare;
}

// The most frames that a run gives. An output with no time axis counts as one.
static int64_t most_frames(const Step *step, const Track *track) {
  return track->axis < 0 ? 1 : track->queue >= 0 ? step->given : ceil_div(step->given, STRIDE) * track->per_stride;
}

static int capacity(const int64_t *dim, int64_t *count) {
  Step step;
  int status = plan_step(dim, &step);
  for (int i = INPUTS; !status && i < TRACKS; i++)
    count[i - INPUTS] = larger(most_frames(&step, tracks + i), tracks[i].tail);
  return status;
}

// Copies the frames that both have.
static void pass(const Step *step, int i, Span to, Span from) {
  int64_t first = larger(to.first, from.first), width = step->width[i];
  int64_t frames = smaller(to.first + to.frames, from.first + from.frames) - first;
  for (int64_t row = 0; to.data && from.data && frames > 0 && row < step->rows[i]; row++)
    copy(to.data + (row * to.frames + first - to.first) * width,
         from.data + (row * from.frames + first - from.first) * width, frames * width);
}

// Where a stream stands.
typedef struct {
  char *state;
  int64_t offset[STATES + 1], length, strides, waiting;
} Progress;

static int read_progress(const Step *step, char *state, Progress *progress) {
  StateHeader header;
  copy(&header, progress->state = state, sizeof header);
  if (header.size != state_offsets(step->dim, progress->offset)) return WRONG_STATE;
  int64_t counted = header.calls ? INT32_MAX / STRIDE : 0;  // a program with no counter ends alike at any length
  if (COUNTER >= 0) copy(&counted, state + progress->offset[larger(COUNTER, 0)], sizeof counted);
  progress->length = QUEUES ? counted : counted * STRIDE;
  progress->strides = (progress->length + LEAD) / STRIDE;
  progress->waiting = (progress->length + LEAD) % STRIDE;
  return OK;
}

static Span queue(const Progress *progress, int i, int64_t first) {
  return (Span){tracks[i].queue < 0 ? NULL : progress->state + progress->offset[tracks[i].queue], first, STRIDE - 1};
}

// An output's queue holds the end of the last stride. So many of its frames have yet to be given.
static int64_t ready(const Progress *progress, int i) { return tracks[i].queue < 0 ? 0 : STRIDE - 1 - progress->waiting; }

// Runs `strides` strides, of the frames that wait, then `given` more, and then zeros. Each output takes its `count`.
// One whose length depends on values may take fewer, and its `count` is changed to say so.
static int pump(const Step *step, const Progress *progress, int64_t given, int64_t strides, void **input, void **output,
                int64_t *count, char *workspace, size_t size, Context *context) {
  char *staged = (char *)(uintptr_t)aligned((uintptr_t)workspace);
  Span own[TRACKS];
  int64_t kept[OUTPUTS] = {0};
  for (int i = 0; i < TRACKS; i++) {
    own[i] = i < INPUTS ? (Span){input[i], progress->waiting, given}
                        : (Span){output[i - INPUTS], -ready(progress, i), count[i - INPUTS]};
    if (i >= INPUTS) pass(step, i, own[i], queue(progress, i, 1 - STRIDE));
  }
  // A state that was saved before the first stride ran has no values yet.
  if (!RUNS_EMPTY && !progress->strides) zeros(progress->state + offsetof(StateHeader, calls), sizeof(uint64_t));
  for (int64_t done = 0, runs = 0; done < strides || (RUNS_EMPTY && !runs); runs++) {
    int64_t dim[DIMS + 1], now = CHUNK ? CHUNK : smaller(step->strides, strides - done);
    copy(dim, step->dim, sizeof dim);
    set_strides(dim, now);
    Span chunk[TRACKS];
    void *pointer[TRACKS];
    for (int i = 0; i < TRACKS; i++) {
      const Track *track = tracks + i;
      chunk[i] = (Span){staged + step->offset[i], done * track->per_stride, track->axis < 0 ? 1 : now * track->per_stride};
      pointer[i] = i < INPUTS && track->axis < 0 ? input[i] : chunk[i].data;
      if (i >= INPUTS || track->axis < 0) continue;
      if (context->length) zeros(chunk[i].data, step->rows[i] * chunk[i].frames * step->width[i]);
      pass(step, i, chunk[i], queue(progress, i, 0));
      pass(step, i, chunk[i], own[i]);
    }
    int status = run_chunk(dim, pointer, pointer + INPUTS, progress->state, workspace + step->bytes, size - step->bytes,
                           context);
    if (status) return status;
    done += now;
    for (int i = INPUTS; i < TRACKS; i++) {
      if (IS_BOUNDED && is_bounded[i - INPUTS]) {
        chunk[i].first = kept[i - INPUTS];
        kept[i - INPUTS] += chunk[i].frames = context->measured[i - INPUTS];
      }
      pass(step, i, own[i], chunk[i]);
      pass(step, i, queue(progress, i, done * STRIDE + 1 - STRIDE), chunk[i]);
    }
  }
  for (int i = 0; IS_BOUNDED && i < OUTPUTS; i++)
    if (is_bounded[i]) count[i] = kept[i];
  for (int i = 0; i < INPUTS; i++) {
    Span waiting = queue(progress, i, strides * STRIDE);
    if (waiting.data && strides) zeros(waiting.data, step->rows[i] * waiting.frames * step->width[i]);
    pass(step, i, waiting, own[i]);
  }
  return OK;
}

static int check_workspace(const int64_t *dim, const void *workspace, size_t size) {
  if (!workspace) return NULL_WORKSPACE;
  if (best_variant() < 0) return UNSUITED_PROCESSOR;
  return size < (uint64_t)bytes_for_stream(dim) ? SMALL_WORKSPACE : OK;
}

static int run_queued(const int64_t *dim, void **input, void **output, void *state, char *workspace, size_t size,
                      Context *context) {
  Step step;
  Progress progress;
  int status = plan_step(dim, &step);
  if (status || (status = check_workspace(dim, workspace, size))) return status;
  for (int i = 0; i < INPUTS; i++)
    if (tracks[i].axis >= 0 && !input[i] && step.given && step.rows[i] * step.width[i]) return FIRST_OUTPUT - INPUTS + i;
  if (!state && (status = borrow_state(dim, output, &state, workspace, &size))) return status;
  if ((status = read_progress(&step, state, &progress))) return status;
  int64_t count[OUTPUTS], strides = (progress.waiting + step.given) / STRIDE, length = progress.length + step.given;
  for (int i = INPUTS; i < TRACKS; i++)
    count[i - INPUTS] = tracks[i].axis < 0 ? 1 : tracks[i].queue >= 0 ? step.given : strides * tracks[i].per_stride;
  if ((status = pump(&step, &progress, step.given, strides, input, output, count, workspace, size, context))) return status;
  copy(progress.state + progress.offset[larger(COUNTER, 0)], &length, sizeof length);
  if (context->count) copy(context->count, count, sizeof count);
  return OK;
}

static int run(const int64_t *dim, void **input, void **output, void *state, void *workspace, size_t size,
               Context *context) {
  if (QUEUES) return run_queued(dim, input, output, state, workspace, size, context);
  return run_chunk(dim, input, output, state, workspace, size, context);
}

// Without queues, every run fills its outputs, unless values decide their lengths.
static int run_counted(const int64_t *dim, void **input, void **output, void *state, void *workspace, size_t size,
                       Context *context) {
  Step step;
  int status = run(dim, input, output, state, workspace, size, context);
  if (!status && !QUEUES && context->count && !plan_step(dim, &step))
    for (int i = INPUTS; i < TRACKS; i++)
      context->count[i - INPUTS] = IS_BOUNDED && is_bounded[i - INPUTS] ? context->measured[i - INPUTS]
                                                                        : most_frames(&step, tracks + i);
  return status;
}

static int flush(const int64_t *dim, void **input, void **output, void *state, void *workspace, size_t size,
                 Context *context) {
  Step step;
  Progress progress;
  if (!state) return NULL_STATE;
  int status = plan_step(dim, &step);
  if (status || (status = read_progress(&step, state, &progress))) return status;
  int64_t count[OUTPUTS] = {0};
  if (OWES && progress.length) {
    if ((status = check_workspace(dim, workspace, size)) || (status = check_length(dim, progress.length))) return status;
    int64_t strides = larger(measure(dim, progress.length, count) - progress.strides, 1);
    for (int i = INPUTS; i < TRACKS; i++) {
      const Track *track = tracks + i;
      int64_t *frames = count + i - INPUTS;
      if (track->axis < 0) continue;
      int64_t owed = track->delay + larger(*frames, 0) - progress.strides * track->per_stride;
      strides = larger(strides, ceil_div(owed, track->per_stride));
      if ((*frames = larger(owed + ready(&progress, i), 0)) > track->tail) return TOO_LARGE;
    }
    context->length = progress.length;
    if ((status = pump(&step, &progress, 0, strides, input, output, count, workspace, size, context))) return status;
  }
  if (context->count) copy(context->count, count, sizeof count);
  return reset(step.dim, state);
}
