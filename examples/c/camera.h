#include "retinula.h"

/* Describes the next frame, which holds until the next call. Gives false after the last. */
bool camera_next(retinula_frame *frame);
