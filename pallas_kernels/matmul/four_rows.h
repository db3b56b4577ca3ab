// The sums of 4 rows of activations with 3 rows of BF16 weights, on AVX2. A token and its drafts spend most time here.
//
// It is in assembly because it needs all 16 registers. A compiler keeps a mask in one of them, and then loads the
// activations again for each row of weights, which is a tenth slower. The sums are formed as in tile_from_weights.
#pragma once

#include "pallas_kernels/cpu/simd.h"

#if defined(__AVX2__) && !defined(__AVX512F__)
#define HLA_HAS_FOUR_ROWS

namespace hla::matmul {

// `step` is the offset in bytes of a step's weights. Its activations take eight times as many.
#define HLA_EVEN(row, to) "vmovdqu \\step" row ", %%" to "\n vpslld $16, %%" to ", %%" to "\n"
#define HLA_ODD(row, to) "vpxor %%" to ", %%" to ", %%" to "\n vpblendw $0xaa, \\step" row ", %%" to ", %%" to "\n"
#define HLA_ROW(at, a, b, c)                                                              \
  "vmovups 8*\\step+" #at "(%[x]), %%ymm15\n vfmadd231ps %%ymm15, %%ymm12, %" #a "\n" \
  "vfmadd231ps %%ymm15, %%ymm13, %" #b "\n vfmadd231ps %%ymm15, %%ymm14, %" #c "\n"
#define HLA_HALF(widen, at)                                                                    \
  widen("(%[w])", "ymm12") widen("(%[w],%[apart])", "ymm13") widen("(%[w],%[apart],2)", "ymm14") \
  HLA_ROW(at, 0, 1, 2) HLA_ROW(at + 32, 3, 4, 5) HLA_ROW(at + 64, 6, 7, 8) HLA_ROW(at + 96, 9, 10, 11)

// The rows of `w` are `apart` bytes apart. `width` is a positive multiple of 32, the values in a cache line.
template <int BytesAhead>
HLA_INLINE void sum_four_rows(const float* x, const uint16_t* w, Index apart, Index width, Vec (&s)[12]) {
  asm(".irp sum, %0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11\n vxorps \\sum, \\sum, \\sum\n .endr\n"
      ".p2align 5\n 1:\n"
      ".irp step, 0, 32\n" HLA_HALF(HLA_EVEN, 0) HLA_HALF(HLA_ODD, 128) ".endr\n"
      "prefetcht1 %c[ahead](%[w])\n prefetcht1 %c[ahead](%[w],%[apart])\n prefetcht1 %c[ahead](%[w],%[apart],2)\n"
      "add $64, %[w]\n add $512, %[x]\n sub $32, %[width]\n jg 1b"
      : "=x"(s[0]), "=x"(s[1]), "=x"(s[2]), "=x"(s[3]), "=x"(s[4]), "=x"(s[5]), "=x"(s[6]), "=x"(s[7]), "=x"(s[8]),
        "=x"(s[9]), "=x"(s[10]), "=x"(s[11]), [x] "+&r"(x), [w] "+&r"(w), [width] "+&r"(width)
      : [apart] "r"(apart), [ahead] "i"(BytesAhead)
      : "xmm12", "xmm13", "xmm14", "xmm15", "cc", "memory");
}

#undef HLA_EVEN
#undef HLA_ODD
#undef HLA_ROW
#undef HLA_HALF

}  // namespace hla::matmul
#endif
