"""Decide which device holds each layer of a model, and how large its context and KV cache are.

This is arithmetic on sizes, with no native code. A `PlacementProblem` (fit.py) holds the bytes of
the weights (weights.py), the devices' free memory, the user's options, and a function that gives
the memory of a llama.cpp context. To solve it is to try candidate `Plan`s, the best first:

1. The ideal: every layer on the GPU, the default context, several slots and the draft head. If it
   fits, spare GPU memory goes to a longer context, then more slots, then a larger KV cache.
2. Fewer slots, then no draft head (slots.py), then a shorter context. The head goes early because
   a prompt that does not fit gets no reply at all, and offloading loses more than a head gains.
3. Experts and then whole layers offloaded to the CPU, and as a last resort a very short context.
4. The CPU's weights paged from disk.

A candidate fits if layout.py can split its layers over the devices. It then gets a `DeviceShare`
of layers and bytes for each. A value that the user set is never given up.

A *slot* holds one running request. All slots share one KV cache, of one *cell* per token.
explain.py words the result for the user. forecast.py solves the same problem from estimates,
before a model is downloaded.
"""
