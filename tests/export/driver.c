/* Trains a model of one input, one target and one output on the batches in batches.bin.
 *
 * A batch is four sizes (of the dimensions, the input, the target and the output), then the
 * dimensions, the input and the target. results.bin gets each step's loss, then the last batch's
 * loss and output in inference mode. Every buffer has its exact size, for valgrind.
 */
#define _POSIX_C_SOURCE 200112L
#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "model.h"

#ifdef _WIN32
#define free _aligned_free
#endif

#define REQUIRE(condition) \
    if (!(condition)) fprintf(stderr, "failed: %s\n", #condition), exit(1)

static void *allocate(size_t bytes) {
    void *block;
#ifdef __NEWLIB__
    block = memalign(MODEL_ALIGNMENT, bytes);
#elif defined _WIN32
    block = _aligned_malloc(bytes, MODEL_ALIGNMENT);
#else
    REQUIRE(posix_memalign(&block, MODEL_ALIGNMENT, bytes) == 0);
#endif
    REQUIRE(block);
    return block;
}

static void *take(FILE *file, size_t bytes) {
    void *data = allocate(bytes);
    REQUIRE(file && fread(data, 1, bytes, file) == bytes);
    return data;
}

static void *read_file(const char *path, size_t bytes) {
    FILE *file = fopen(path, "rb");
    void *data = take(file, bytes);
    fclose(file);
    return data;
}

/* Backwards and on every worker's workspace in turn, which must make no difference. */
static void parallel_for(void *pool, model_task *task, void *job, size_t tiles) {
    while (tiles--) task(job, tiles, tiles % *(size_t *)pool);
}

int main(void) {
    model_context context = {0};
    void *frozen = MODEL_FROZEN_BYTES ? read_file("model.frozen", MODEL_FROZEN_BYTES) : NULL;
    context.frozen = frozen, context.frozen_bytes = MODEL_FROZEN_BYTES;
    context.state = allocate(context.state_bytes = MODEL_STATE_BYTES);
    context.pool = &context.workers;
    void *state = read_file("model.state", MODEL_FILE_BYTES);
    REQUIRE(model_load(&context, state, MODEL_FILE_BYTES) == MODEL_OK);

    FILE *batches = fopen("batches.bin", "rb"), *results = fopen("results.bin", "wb");
    uint32_t count, sizes[4];
    REQUIRE(batches && results && fread(&count, sizeof count, 1, batches) == 1);
    while (count--) {
        REQUIRE(fread(sizes, sizeof sizes, 1, batches) == 1);
        uint32_t *given = take(batches, sizes[0]);
        size_t fields[sizeof(model_dims) / sizeof(size_t)] = {0};
        for (size_t i = 0; i < sizes[0] / sizeof *given; i++) fields[i] = given[i];
        model_dims dims;
        memcpy(&dims, fields, sizeof dims);
        void *x = take(batches, sizes[1]), *y = take(batches, sizes[2]);
        context.workers = count % 3 + 1;
        context.parallel_for = context.workers > 1 ? parallel_for : NULL;
        context.scratch_bytes = model_scratch_bytes(&dims, context.workers);
        context.scratch = allocate(context.scratch_bytes);

        double loss;
        model_dims huge;
        for (size_t size = (size_t)-1; sizes[0] && size > (size_t)-1 >> 3; size >>= 1) {
            fields[0] = size;
            memcpy(&huge, fields, sizeof huge);
            int status = model_train_step(&context, &huge, x, sizes[1], y, sizes[2], &loss);
            REQUIRE(status == MODEL_BAD_DIMS);
        }
        REQUIRE(model_train_step(&context, &dims, x, sizes[1], y, sizes[2], &loss) == MODEL_OK);
        fwrite(&loss, sizeof loss, 1, results);
        if (!count) {
            void *output = allocate(sizes[3]);
            REQUIRE(model_loss(&context, &dims, x, sizes[1], y, sizes[2], &loss) == MODEL_OK);
            REQUIRE(model_predict(&context, &dims, x, sizes[1], output, sizes[3]) == MODEL_OK);
            fwrite(&loss, sizeof loss, 1, results);
            fwrite(output, 1, sizes[3], results);
            free(output);
        }
        free(given), free(x), free(y), free(context.scratch);
    }

    REQUIRE(model_save(&context, state, MODEL_FILE_BYTES) == MODEL_OK);
    FILE *saved = fopen("trained.state", "wb");
    REQUIRE(saved && fwrite(state, MODEL_FILE_BYTES, 1, saved) == 1);
    REQUIRE(!fclose(saved) && !fclose(results) && !fclose(batches));
    free(state), free(context.state), free(frozen);
    return 0;
}
