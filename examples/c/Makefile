# `make run` builds the example and runs it under QEMU. docs/c.md tells how to make the files that it
# needs in the current folder: model.h, retinula/ and frames.npy. CORE may also be cortex-m0 or cortex-m55.

HERE := $(dir $(lastword $(MAKEFILE_LIST)))
CORE ?= cortex-m4
SOURCES ?= $(HERE)main.c $(HERE)camera.c

FLOAT_cortex-m0 := soft
FLOAT ?= $(or $(FLOAT_$(CORE)),hard)
MACHINE_cortex-m0 := microbit -global nrf51-soc.sram-size=524288
MACHINE_cortex-m4 := mps2-an386
MACHINE_cortex-m55 := mps3-an547

CFLAGS := -mcpu=$(CORE) -mthumb -mfloat-abi=$(FLOAT) -std=c99 -Os -Wall -Wextra -Wpedantic -Werror
LDFLAGS := -nostartfiles --specs=nano.specs --specs=rdimon.specs -u _printf_float -T $(HERE)link.ld \
	-Wl,--gc-sections,--fatal-warnings,-z,noexecstack

example.elf: $(SOURCES) $(HERE)start.c model.h retinula/libretinula.a
	arm-none-eabi-gcc $(CFLAGS) -I . -I retinula $(filter %.c %.a,$^) $(LDFLAGS) -o $@

run: example.elf
	qemu-system-arm -M $(MACHINE_$(CORE)) -display none -monitor none -serial none -nic none \
		-semihosting-config enable=on,target=native $(QEMU_FLAGS) -kernel $<

.PHONY: run
