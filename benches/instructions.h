/* Counting instructions on the Cortex-M4 board, under `-icount shift=7`. */

#include <stdint.h>

/* It makes 3.2 ticks an instruction. */
#define TICKS (*(volatile uint32_t *)0x40028018)

static inline unsigned long instructions_since(uint32_t start) {
    return (TICKS - start) / 16 * 5;
}
