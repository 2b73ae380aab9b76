/* Which builds of this library the processor can run. */
#define _GNU_SOURCE
#include "ops.h"

#if defined(__x86_64__) && defined(__linux__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Linux lets a process use the tile registers only once it has asked. */
static int has_amx(void) {
    enum { BF16_AND_TILE = 1 << 22 | 1 << 24, ARCH_REQ_XCOMP_PERM = 0x1023, XFEATURE_XTILEDATA = 18 };
    unsigned a, b, c, d;
    return __get_cpuid_count(7, 0, &a, &b, &c, &d) && (d & BF16_AND_TILE) == BF16_AND_TILE &&
           !syscall(SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA);
}
#elif defined(__x86_64__)
static int has_amx(void) { return 0; }
#elif NEON && defined(__linux__)
#include <sys/auxv.h>
#endif

/* An index into VARIANTS of library.py. */
EXPORT int64_t specfleet_cpu_level(void) {
#if defined(__x86_64__)
#define HAS __builtin_cpu_supports
    __builtin_cpu_init();
    if (!(HAS("avx2") && HAS("fma"))) return 0;
    if (!(HAS("avx512bw") && HAS("avx512dq") && HAS("avx512vl"))) return 1;
    if (!(HAS("avx512bf16") && HAS("avx512vnni"))) return 2;
    return has_amx() ? 4 : 3;
#elif NEON && defined(__linux__)
    enum { DOT_PRODUCT = 1 << 20, BFLOAT16 = 1 << 14 }; /* older headers lack the names */
    if (!(getauxval(AT_HWCAP) & DOT_PRODUCT)) return 0;
    return getauxval(AT_HWCAP2) & BFLOAT16 ? 2 : 1;
#else
    return 0;
#endif
}
