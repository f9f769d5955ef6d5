/* Start-up and output for an emulated MPS2 board, through semihosting. */
#include "board.h"

enum { WRITE_TEXT = 0x04, EXIT = 0x18, FINISHED = 0x20026, FAILED = 0x20023 };
#define UNTOUCHED 0xA5A5A5A5u

/* From memory.ld. */
extern uint32_t stack_bottom[], stack_top[], data_image[], data_start[], data_end[], bss_end[];

int main(void);

static void ask_host(uint32_t operation, uintptr_t argument) {
    register uint32_t r0 __asm__("r0") = operation;
    register uintptr_t r1 __asm__("r1") = argument;
    __asm__ volatile("bkpt 0xAB" : "+r"(r0) : "r"(r1) : "memory");
}

void report(const char *before, uint32_t number, const char *after) {
    char digits[11] = {0}, *first = digits + 10;
    do *--first = '0' + number % 10;
    while (number /= 10);
    ask_host(WRITE_TEXT, (uintptr_t)before);
    ask_host(WRITE_TEXT, (uintptr_t)first);
    ask_host(WRITE_TEXT, (uintptr_t)after);
}

/* The stack lies below the data, so this is all from the deepest that it has been. */
uint32_t ram_used(void) {
    const volatile uint32_t *deepest = stack_bottom;
    while (*deepest == UNTOUCHED) deepest++;
    return (uintptr_t)bss_end - (uintptr_t)deepest;
}

_Noreturn void stop(int failed) {
    for (;;) ask_host(EXIT, failed ? FAILED : FINISHED);
}

void reset(void) {
    *(volatile uint32_t *)0xE000ED88 |= 0xFu << 20; /* the library needs the FPU switched on */
    __asm__ volatile("dsb\n\tisb");
    uint32_t *word, *image = data_image, *in_use;
    for (word = data_start; word != data_end; word++) *word = *image++;
    for (; word != bss_end; word++) *word = 0;
    __asm__ volatile("mov %0, sp" : "=r"(in_use));
    for (volatile uint32_t *spare = stack_bottom; spare != in_use; spare++) *spare = UNTOUCHED;
    stop(main());
}

static void fault(void) { stop(1); }

__attribute__((section(".vectors"), used)) static const struct {
    uint32_t *stack;
    void (*handlers[3])(void);
} vectors = {stack_top, {reset, fault, fault}};
