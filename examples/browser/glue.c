/* The library's memory, and its calls in the form that suits JavaScript: numbers in, a status out. */
#include "digits.h"

#define EXPORT(name) __attribute__((export_name(#name))) name

static _Alignas(DIGITS_ALIGNMENT) char state[DIGITS_STATE_BYTES];
static _Alignas(DIGITS_ALIGNMENT) char scratch[DIGITS_MAX_SCRATCH_BYTES];
static const digits_context context = {
    .state = state, .state_bytes = sizeof state, .scratch = scratch, .scratch_bytes = sizeof scratch};

static char file[DIGITS_FILE_BYTES];
static float pixels[DIGITS_MAX_DIM_BATCH][64], logits[DIGITS_MAX_DIM_BATCH][10];
static int64_t labels[DIGITS_MAX_DIM_BATCH];
static double loss;

size_t EXPORT(batch_size)(void) { return DIGITS_MAX_DIM_BATCH; }
size_t EXPORT(file_bytes)(void) { return sizeof file; }
void *EXPORT(file_address)(void) { return file; }
void *EXPORT(pixels_address)(void) { return pixels; }
void *EXPORT(labels_address)(void) { return labels; }
void *EXPORT(logits_address)(void) { return logits; }
double EXPORT(last_loss)(void) { return loss; }

int EXPORT(load)(void) { return digits_load(&context, file, sizeof file); }

int EXPORT(set_lr)(double lr) { return digits_set_lr(&context, lr); }

int EXPORT(train)(size_t rows) {
    digits_dims dims = {.batch = rows};
    return digits_train_step(&context, &dims, *pixels, sizeof pixels, labels, sizeof labels, &loss);
}

int EXPORT(predict)(size_t rows) {
    digits_dims dims = {.batch = rows};
    return digits_predict(&context, &dims, *pixels, sizeof pixels, *logits, sizeof logits);
}
