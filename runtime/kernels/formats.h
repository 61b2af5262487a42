// The kernels of every quant in one table, so that the code above them needs no templates.
#pragma once

#include "panel.h"
#include "quants.h"

namespace fireside {

struct Format {
    ggml_type type;
    int block_size, activation_bytes;
    decltype(&pack_panel<Q4_0>) pack, unpack;
    decltype(&quantize_blocks<Q4_0>) quantize;
    decltype(&multiply_panel<Q4_0>) multiply;
};

template <class... Quant>
constexpr Format FORMATS_OF[] = {{Quant::TYPE, Quant::SIZE, sizeof(Activations<Quant>),
                                  pack_panel<Quant>, unpack_panel<Quant>, quantize_blocks<Quant>,
                                  multiply_panel<Quant>}...};

// Null if the tensor cannot be packed.
inline const Format *format_of(const ggml_tensor *tensor) {
    if (tensor->view_src || tensor->ne[3] != 1 || ggml_is_empty(tensor))
        return nullptr;
    for (const Format &format :
         FORMATS_OF<Q4_K, Q5_K, Q6_K, Q4_0, Q5_0, Q8_0, IQ4_XS, IQ4_NL, MXFP4>)
        if (format.type == tensor->type)
            return &format;
    return nullptr;
}

} // namespace fireside
