/* Calls every function of the C interface, and prints what `suite/c.rs` compares with the host's answers. */

#include <stdio.h>
#include <string.h>

#include "model.h"
#include "retinula.h"

/* The test's frames, as FRAMES, and its images, as IMAGES. */
#include "cases.h"

#define COUNT(array) (sizeof array / sizeof *array)
#define EXPECT(call, status) \
    if ((call) != (status)) printf("line %d is not %s\n", __LINE__, #status)
#define OK(call) EXPECT(call, RETINULA_OK)

/* Both buffers start at an odd address. */
static uint32_t memory[(MODEL_INPUT_BYTES + MODEL_SCRATCH_BYTES) / 4 + 4], copy[COUNT(model_rtn) + 1];
static uint8_t *const pixels = (uint8_t *)memory + 1;
static uint8_t *const scratch = (uint8_t *)memory + MODEL_INPUT_BYTES / 4 * 4 + 5;
static uint8_t state[4001], stored[4000];
static retinula_model model;
static retinula_output output;
static retinula_learner learner;

static void print(const void *bytes, size_t length) {
    for (size_t i = 0; i < length; i++) printf("%02x", ((const uint8_t *)bytes)[i]);
    puts("");
}

static void run(size_t image) {
    memcpy(pixels, IMAGES[image], MODEL_INPUT_BYTES);
    memset(scratch, 0xAA, MODEL_SCRATCH_BYTES);
    OK(retinula_run(&model, pixels, MODEL_INPUT_BYTES, scratch, MODEL_SCRATCH_BYTES, &output));
}

static void misuse(void) {
    EXPECT(retinula_run(&model, pixels, 1, scratch, 1, &output), RETINULA_NOT_READY);
    EXPECT(retinula_open(NULL, model_rtn, sizeof model_rtn), RETINULA_NULL);
    EXPECT(retinula_open(&model, NULL, 4), RETINULA_NULL);
    EXPECT(retinula_open(&model, model_rtn, sizeof model_rtn - 1), RETINULA_TRUNCATED);
    memcpy((char *)copy + 1, model_rtn, sizeof model_rtn);
    EXPECT(retinula_open(&model, (char *)copy + 1, sizeof model_rtn), RETINULA_MISALIGNED);
    memcpy(copy, model_rtn, sizeof model_rtn);
    copy[100] ^= 1;
    EXPECT(retinula_open(&model, copy, sizeof copy), RETINULA_DAMAGED_MODEL);
    EXPECT(retinula_scratch_bytes(&model), 0);

    OK(retinula_open(&model, model_rtn, sizeof model_rtn));
    EXPECT(retinula_scratch_bytes(&model), MODEL_SCRATCH_BYTES);
    EXPECT(retinula_input(&model).width, MODEL_INPUT_WIDTH);
    retinula_shape features = retinula_features(&model);
    EXPECT(features.height * features.width * features.channels, MODEL_FEATURE_BYTES);
    OK(retinula_self_test(&model, pixels, MODEL_INPUT_BYTES, scratch, MODEL_SCRATCH_BYTES));
    run(0);
    EXPECT(retinula_run(&model, pixels, MODEL_INPUT_BYTES, scratch, MODEL_SCRATCH_BYTES - 1, &output), RETINULA_SCRATCH_SIZE);
    EXPECT(output.class_index, -1);
    EXPECT(retinula_run(&model, pixels, MODEL_INPUT_BYTES - 1, scratch, MODEL_SCRATCH_BYTES, &output), RETINULA_IMAGE_SIZE);
    EXPECT(retinula_learn(&learner, &output, "a"), RETINULA_NOT_READY);
    EXPECT(retinula_class_name(&model, MODEL_CLASSES), NULL);
    EXPECT(retinula_class_name(&model, -1), NULL);

    retinula_frame frame = FRAMES[0];
    frame.format = 9;
    EXPECT(retinula_resize(&model, &frame, pixels, MODEL_INPUT_BYTES), RETINULA_BAD_FRAME);
    frame = FRAMES[0];
    frame.crop = (retinula_area){0xFFFFFFFF, 0, 2, 1};
    EXPECT(retinula_resize(&model, &frame, pixels, MODEL_INPUT_BYTES), RETINULA_BAD_CROP);
    EXPECT(strcmp(retinula_explain(RETINULA_TOO_FEW_EXAMPLES), "too few examples have been learned"), 0);
    EXPECT(strcmp(retinula_explain(RETINULA_TOO_FEW_EXAMPLES + 1), "unknown status"), 0);
}

/* Stores the state as a program would in flash, and goes on from there. */
static void save_and_restore(size_t buffer_bytes) {
    size_t length = retinula_save(&learner);
    print(state + 1, length);
    memcpy(stored, state + 1, length);
    memset(state, 0, sizeof state);
    EXPECT(retinula_restore(&learner, &model, state + 1, buffer_bytes), RETINULA_BAD_STATE);
    OK(retinula_restore(&learner, &model, stored, buffer_bytes));
    EXPECT(retinula_examples(&learner), COUNT(IMAGES));
}

int main(void) {
    misuse();
    const char *names[] = MODEL_CLASS_NAMES;
    for (int class = 0; class < MODEL_CLASSES; class++) {
        EXPECT(strcmp(names[class], retinula_class_name(&model, class)), 0);
        puts(names[class]);
    }
    for (size_t frame = 0; frame < COUNT(FRAMES); frame++) {
        OK(retinula_resize(&model, &FRAMES[frame], pixels, MODEL_INPUT_BYTES));
        print(pixels, MODEL_INPUT_BYTES);
    }

    size_t bytes = retinula_classes_bytes(&model, 3);
    OK(retinula_start_classes(&learner, &model, state + 1, bytes));
    for (size_t image = 0; image < COUNT(IMAGES); image++) {
        run(image);
        float confidence = retinula_confidence(&output, output.class_index);
        print(output.features, output.feature_bytes);
        print(output.scores, output.classes * sizeof *output.scores);
        print(&confidence, sizeof confidence);
        OK(retinula_learn(&learner, &output, (const char *[]){"a", "b", "c"}[image % 3]));
    }
    EXPECT(retinula_learn(&learner, &output, "d"), RETINULA_STATE_SIZE);
    EXPECT(retinula_learn(&learner, &output, "\xff"), RETINULA_BAD_NAME);
    OK(retinula_forget(&learner, "b"));
    save_and_restore(bytes);
    retinula_match match;
    retinula_anomaly anomaly;
    EXPECT(retinula_judge(&learner, &output, NULL, 0, &anomaly), RETINULA_OTHER_GOAL);
    OK(retinula_classify(&learner, &output, &match));
    printf("%.*s %lu\n", (int)match.name_bytes, match.name, (unsigned long)match.distance);

    bytes = retinula_normal_bytes(&model, 3);
    OK(retinula_start_normal(&learner, &model, state + 1, bytes, 50000));
    for (size_t image = 0; image < COUNT(IMAGES); image++) {
        run(image);
        OK(retinula_learn(&learner, &output, NULL));
    }
    save_and_restore(bytes);
    uint8_t map[100];
    OK(retinula_judge(&learner, &output, map, sizeof map, &anomaly));
    printf("%d %ld %ld\n", anomaly.is_alarm, (long)anomaly.score, (long)anomaly.threshold);
    print(anomaly.map, anomaly.map_bytes);
    return 0;
}
