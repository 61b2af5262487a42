"""Our own CPU kernels for ggml, in C++, and the code that compiles them.

Only matrix products and attention are replaced: an operation is worth a kernel if it takes a fifth
of a step and can be halved. A hybrid's copies of its recurrent state are bound by memory, and only
a change to llama.cpp's graph would remove them.

A token's product has the same bits whatever else is in its step, and on any number of threads.
"""
