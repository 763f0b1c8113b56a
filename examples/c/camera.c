/* A stand-in camera. Its frames are the bytes in frames.npy, from `retinula data convert`. */

#include "camera.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static uint8_t bytes[320 * 240 * 3];
static unsigned height, width, channels;

static FILE *open_frames(void) {
    /* The header's text starts at byte 10, and ends with its line. */
    char header[256];
    FILE *file = fopen("frames.npy", "rb");
    if (file && !fseek(file, 10, SEEK_SET) && fgets(header, sizeof header, file) && strstr(header, "u1") &&
        sscanf(header, "%*[^(](%*u, %u, %u, %u", &height, &width, &channels) == 3 &&
        (uint64_t)height * width * channels <= sizeof bytes) {
        return file;
    }
    fputs("error: frames.npy must hold grey or RGB bytes, of at most 320x240 pixels\n", stderr);
    exit(1);
}

bool camera_next(retinula_frame *frame) {
    static FILE *file;
    if (file == NULL) {
        file = open_frames();
    }
    *frame = (retinula_frame){
        .bytes = bytes,
        .length = height * width * channels,
        .format = channels == 1 ? RETINULA_GREY : RETINULA_RGB888,
        .height = height,
        .width = width,
    };
    return fread(bytes, frame->length, 1, file) == 1;
}
