/* Prints the instructions that `retinula_resize` takes on the Cortex-M4 board for some frames. */

#include <stdio.h>

#include "instructions.h"
#include "model.h"
#include "retinula.h"

static uint8_t bytes[320 * 240 * 3], pixels[MODEL_INPUT_BYTES];

int main(void) {
    static const uint32_t SIZES[][2] = {{96, 96}, {120, 160}, {240, 320}};
    static const uint32_t FORMATS[][2] = {{RETINULA_GREY, 1}, {RETINULA_YUYV, 2}, {RETINULA_RGB565_BE, 2}, {RETINULA_RGB888, 3}};
    retinula_model model;
    retinula_open(&model, model_rtn, sizeof model_rtn);
    for (int size = 0; size < 3; size++) {
        for (int format = 0; format < 4; format++) {
            uint32_t height = SIZES[size][0], width = SIZES[size][1];
            retinula_frame frame = {
                .bytes = bytes,
                .length = height * width * FORMATS[format][1],
                .format = FORMATS[format][0],
                .height = height,
                .width = width,
            };
            uint32_t start = TICKS;
            if (retinula_resize(&model, &frame, pixels, sizeof pixels) != RETINULA_OK) return 1;
            printf("%lu ", instructions_since(start));
        }
        printf("%lux%lu\n", (unsigned long)SIZES[size][1], (unsigned long)SIZES[size][0]);
    }
    return 0;
}
