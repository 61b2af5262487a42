"""What the pinned llama.cpp supports for each architecture, where it has no call that tells."""

# fmt: off
# Those whose graph exposes its layers' inputs, which an EAGLE-3 head reads. The others abort.
EAGLE3_TARGETS = {
    "bailingmoe3", "clover_moe", "deepseek4", "deepseek41", "flint", "gemma4", "gpt-oss", "granite",
    "granite_swa", "granitehybrid", "granitemoe", "graniteswitch", "hunyuan-dense", "hunyuan_vl",
    "k2-horizon", "lfm2", "lfm2moe", "lfm3", "llama", "llama-embed", "maion-coder", "mimo2",
    "minicpm", "minimax-01", "minimax-m2", "minimax-m3", "mistral-large4", "muse-glimmer",
    "muse-spark", "nanbeige", "nemotron_h", "nemotron_h_moe", "qwen3", "qwen35", "qwen35moe",
    "qwen3moe", "qwen3next", "qwen3vl", "qwen4exp", "ricursive", "sensenova_u1", "zaya1",
}
# fmt: on
