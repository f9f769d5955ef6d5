/* Trains a digits CNN from scratch on bare metal: no operating system and no heap. */
#include <stdint.h>

#include "board.h"
#include "digits.h"

enum { BATCH = DIGITS_MAX_DIM_BATCH, PIXELS = 64, CLASSES = 10, EPOCHS = 4, HELD_OUT = 360 };

typedef struct {
    uint8_t pixels[PIXELS], label;
} record;

/* In flash, from data.S. */
extern const uint8_t first_state[DIGITS_FILE_BYTES];
extern const record records[];
extern const uint32_t record_bytes;

static _Alignas(DIGITS_ALIGNMENT) uint8_t state[DIGITS_STATE_BYTES];
static _Alignas(DIGITS_ALIGNMENT) uint8_t scratch[DIGITS_MAX_SCRATCH_BYTES];
static const digits_context context = {
    .state = state, .state_bytes = sizeof state, .scratch = scratch, .scratch_bytes = sizeof scratch,
};
static const digits_dims dims = {.batch = BATCH};
static float pixels[BATCH][PIXELS], logits[BATCH][CLASSES];
static int64_t labels[BATCH];

static void check(int status) {
    if (status == DIGITS_OK) return;
    report("error ", status, "\n");
    stop(1);
}

static void take_batch(const record *first) {
    for (int row = 0; row < BATCH; row++) {
        for (int i = 0; i < PIXELS; i++) pixels[row][i] = first[row].pixels[i] / 16.0f;
        labels[row] = first[row].label;
    }
}

static int count_correct(void) {
    int correct = 0;
    for (int start = 0; start < HELD_OUT; start += BATCH) {
        take_batch(records + start);
        check(digits_predict(&context, &dims, *pixels, sizeof pixels, *logits, sizeof logits));
        for (int row = 0; row < BATCH; row++) {
            int best = 0;
            for (int i = 1; i < CLASSES; i++) best = logits[row][i] > logits[row][best] ? i : best;
            correct += best == labels[row];
        }
    }
    return correct;
}

int main(void) {
    check(digits_load(&context, first_state, sizeof first_state));
    for (int epoch = 1; epoch <= EPOCHS; epoch++) {
        check(digits_set_lr(&context, 0.01 * (EPOCHS + 1 - epoch) / EPOCHS));
        for (uint32_t i = HELD_OUT; i + BATCH <= record_bytes / sizeof(record); i += BATCH) {
            take_batch(records + i);
            check(digits_train_step(
                &context, &dims, *pixels, sizeof pixels, labels, sizeof labels, NULL));
        }
        report("epoch ", epoch, ": ");
        report("", count_correct(), " of ");
        report("", HELD_OUT, " held-out images right\n");
    }
    report("RAM used: ", ram_used(), " bytes, stack included\n");
    return 0;
}
