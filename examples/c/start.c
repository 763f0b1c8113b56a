/* Starts a Cortex-M under QEMU, with the C library's files on the host. A board's own SDK replaces this. */

#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

extern char data_start[], data_end[], data_in_flash[], bss_end[], stack_top[];
void initialise_monitor_handles(void);
int main(void);

void reset(void) {
#if defined(__ARM_FP) || __ARM_ARCH >= 8
    /* CPACR turns on the floating-point unit, and with it Helium. */
    *(volatile uint32_t *)0xE000ED88 |= 0xFu << 20;
    __asm__ volatile("dsb\n isb");
#endif
    memcpy(data_start, data_in_flash, (size_t)(data_end - data_start));
    memset(data_end, 0, (size_t)(bss_end - data_end));
    initialise_monitor_handles();
    exit(main());
}

static void fault(void) { _exit(99); }

__attribute__((used, section(".vectors"))) static const struct {
    char *stack;
    void (*handlers[3])(void);
} vectors = {stack_top, {reset, fault, fault}};
