/* Prints the instructions that each call takes on the Cortex-M4 board. */

#include <stdio.h>
#include <stdlib.h>

#include "instructions.h"
#include "model.h"
#include "retinula.h"

#define OK(call) if ((call) != RETINULA_OK) exit(1)
#define COUNT(name, statement) do { \
        uint32_t start = TICKS; \
        statement; \
        unsigned long count = instructions_since(start); \
        printf("%s %lu\n", name, count); \
    } while (0)

static uint8_t pixels[MODEL_INPUT_BYTES], scratch[MODEL_SCRATCH_BYTES], state[200000], map[1];
static retinula_model model;
static retinula_output output;
static retinula_learner learner;

static void draw(void) {
    for (size_t place = 0; place < sizeof pixels; place++) pixels[place] = rand() >> 8;
}

static void run(void) {
    OK(retinula_run(&model, pixels, sizeof pixels, scratch, sizeof scratch, &output));
}

int main(void) {
    retinula_match match;
    retinula_anomaly anomaly;
    COUNT("open", OK(retinula_open(&model, model_rtn, sizeof model_rtn)));
    COUNT("self_test", OK(retinula_self_test(&model, pixels, sizeof pixels, scratch, sizeof scratch)));
    draw();
    COUNT("run", run());
    COUNT("confidence", retinula_confidence(&output, output.class_index));

    size_t bytes = retinula_classes_bytes(&model, 3);
    OK(retinula_start_classes(&learner, &model, state, bytes));
    COUNT("learn,class", OK(retinula_learn(&learner, &output, "new")));
    COUNT("classify", OK(retinula_classify(&learner, &output, &match)));

    bytes = retinula_normal_bytes(&model, 16);
    OK(retinula_start_normal(&learner, &model, state, bytes, 10000));
    for (int image = 0; image < 40; image++) {
        OK(retinula_learn(&learner, &output, NULL));
        draw();
        run();
    }
    COUNT("learn,normal", OK(retinula_learn(&learner, &output, NULL)));
    COUNT("judge", OK(retinula_judge(&learner, &output, map, sizeof map, &anomaly)));
    COUNT("save", retinula_save(&learner));
    COUNT("restore", OK(retinula_restore(&learner, &model, state, bytes)));
    return 0;
}
