/* What main.c needs of a board. */
#include <stdint.h>

void report(const char *before, uint32_t number, const char *after);
uint32_t ram_used(void);
_Noreturn void stop(int failed);
