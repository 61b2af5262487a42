"""Our own CPU kernels for ggml, in C++, and the code that compiles them."""
