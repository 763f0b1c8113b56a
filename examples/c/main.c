/* Runs a model on each frame of a stand-in camera, and prints its answer. */

#include <stdio.h>
#include <stdlib.h>

#include "camera.h"
#include "model.h"
#include "retinula.h"

static uint8_t pixels[MODEL_INPUT_BYTES];
static uint8_t scratch[MODEL_SCRATCH_BYTES];

static void check(retinula_status status) {
    if (status != RETINULA_OK) {
        fprintf(stderr, "error: %s\n", retinula_explain(status));
        exit(1);
    }
}

int main(void) {
    retinula_model model;
    check(retinula_open(&model, model_rtn, sizeof model_rtn));
    check(retinula_self_test(&model, pixels, sizeof pixels, scratch, sizeof scratch));

    retinula_frame frame;
    while (camera_next(&frame)) {
        retinula_output output;
        check(retinula_resize(&model, &frame, pixels, sizeof pixels));
        check(retinula_run(&model, pixels, sizeof pixels, scratch, sizeof scratch, &output));

        const char *name = retinula_class_name(&model, output.class_index);
        if (name == NULL) {
            printf("%d features\n", (int)output.feature_bytes);
        } else if (output.anomaly.map != NULL) {
            printf("%s\t%.4f\n", name, (double)output.anomaly.score / output.anomaly.threshold);
        } else {
            printf("%s\t%.4f\n", name, (double)retinula_confidence(&output, output.class_index));
        }
    }
    return 0;
}
