"""Decide which device holds each layer of a model, and how large its context and KV cache are.

This is arithmetic on sizes, with no native code. A `PlacementProblem` (fit.py) holds the bytes of
the weights (weights.py), the devices' free memory, the user's options, and a function that gives
the memory of a llama.cpp context. To solve it is to try candidate `Plan`s, the best first:

1. The ideal: every layer on the GPU, the default context, several slots and the draft head. If it
   fits, spare GPU memory goes to a longer context, then more slots, then a larger KV cache.
2. Fewer slots, then no draft head (slots.py), then a shorter context. The head goes early because
   a prompt that does not fit gets no reply at all, and weights on the CPU cost more speed than a
   head adds.
3. The RAM that is normally kept free.
4. Experts on the CPU, with the full context and the base slots tried first.
5. Whole layers on the CPU, and as a last resort a context of 4,096 and then 2,048.
6. The CPU's weights paged from disk.

A candidate fits if layout.py can split its layers over the devices. It then gets a `DeviceShare`
of layers and bytes for each. A value that the user set is never given up.

A *slot* holds one running request. All slots share one KV cache, of one *cell* per token.
explain.py words the result for the user. forecast.py solves the same problem from estimates,
before a model is downloaded.

speed.py predicts a plan's decode step from the devices' measured speeds (speed_cache.py), and
diagnosis.py names the cause when real steps take much longer.
"""
