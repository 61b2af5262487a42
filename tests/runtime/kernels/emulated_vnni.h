// Put before the kernels, this lets their VNNI builds run on a processor that has no VNNI.
#pragma once

#include <immintrin.h>

// vpdpbusd, exactly. The even bytes and the odd are widened to 16 bits, where nothing saturates.
#ifdef __AVX512BW__
#define __AVX512VNNI__
#define _mm512_dpbusd_epi32 emulated_dpbusd
#define EMULATE(name) _mm512_##name
using Emulated = __m512i;
#else
#define __AVXVNNI__
#undef _mm256_dpbusd_avx_epi32
#define _mm256_dpbusd_avx_epi32 emulated_dpbusd
#define EMULATE(name) _mm256_##name
using Emulated = __m256i;
#endif

inline Emulated emulated_dpbusd(Emulated sum, Emulated u, Emulated s) {
    const Emulated even_u = EMULATE(srli_epi16)(EMULATE(slli_epi16)(u, 8), 8);
    const Emulated even_s = EMULATE(srai_epi16)(EMULATE(slli_epi16)(s, 8), 8);
    const Emulated even = EMULATE(madd_epi16)(even_u, even_s);
    const Emulated odd = EMULATE(madd_epi16)(EMULATE(srli_epi16)(u, 8), EMULATE(srai_epi16)(s, 8));
    return EMULATE(add_epi32)(sum, EMULATE(add_epi32)(even, odd));
}
