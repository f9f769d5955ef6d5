# Builds a page that trains a digits CNN in the browser, and serves it. It needs gradsmith[demo], and
# clang with wasm-ld and wasi-libc.
PYTHON = python3
BUILD = build
CC = clang --target=wasm32-wasi
CFLAGS = -std=c11 -O2 -Wall -Wextra

serve: page
	$(PYTHON) -m http.server --bind 127.0.0.1 --directory $(BUILD)

page: $(BUILD)/digits.wasm $(BUILD)/index.html $(BUILD)/train.js

$(BUILD)/digits.wasm: glue.c $(BUILD)/images.bin
	$(CC) $(CFLAGS) -I$(BUILD) -nostartfiles -Wl,--no-entry -o $@ glue.c $(BUILD)/digits.o

# The model and the data are those of the microcontroller's example.
$(BUILD)/images.bin: ../cortex_m/export.py
	$(PYTHON) $< $(BUILD) wasm32-wasi

$(BUILD)/index.html $(BUILD)/train.js: $(BUILD)/%: % | $(BUILD)/images.bin
	cp $< $@

.PHONY: serve page
