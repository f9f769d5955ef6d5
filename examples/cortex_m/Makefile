# Trains a digits CNN on an emulated Cortex-M4. It needs gradsmith[demo], arm-none-eabi-gcc with
# newlib, and qemu-system-arm.
PYTHON = python3
BUILD = build
CC = arm-none-eabi-gcc -mcpu=cortex-m4 -mthumb -mfloat-abi=hard -mfpu=fpv4-sp-d16
CFLAGS = -std=c11 -Os -Wall -Wextra
SOURCES = main.c board.c data.S

run: $(BUILD)/digits.elf
	qemu-system-arm -M mps2-an386 -display none -monitor none -serial none \
		-chardev stdio,id=out -semihosting-config enable=on,chardev=out -kernel $<

$(BUILD)/digits.elf: $(SOURCES) board.h memory.ld $(BUILD)/images.bin
	$(CC) $(CFLAGS) -I$(BUILD) -Wa,-I$(BUILD) -nostartfiles -T memory.ld -Wl,-z,noexecstack \
		-o $@ $(SOURCES) $(BUILD)/digits.o

$(BUILD)/images.bin: export.py
	$(PYTHON) export.py $(BUILD) cortex-m4

.PHONY: run
