"""What an Ollama model's Modelfile says: a system prompt, parameters and opening messages."""

from pathlib import Path
from typing import Any, Literal

from msgspec import Struct, json

from fireside.runtime.core import config
from fireside.templates.conversation import Message

# These say how to run the model on its author's machine, which the fit decides for this one.
PLACEMENT = {"num_gpu", "main_gpu", "num_thread", "num_batch", "num_keep", "use_mmap", "use_mlock"}
# The values with which these parameters ask for nothing.
OFF = {"mirostat": 0, "tfs_z": 1, "typical_p": 1, "num_predict": -1, "num_ctx": 0, "seed": -1}
# A downloaded model may set these keys of a preset, and none that names a file or a tool.
SETTINGS = {*config.GROUPS["sampling"], "stop", "max_tokens", "ctx"}


class Modelfile(Struct, frozen=True):
    # Under the keys of a preset.
    settings: dict[str, Any] = {}
    messages: list[Message] = []
    # The parameters that no setting of ours stands for.
    unused: list[str] = []


class ModelfileMessage(Struct):
    role: Literal["system", "user", "assistant"]
    content: str


def read_modelfile(blobs: dict[str, Path]) -> Modelfile:
    """`blobs` are a manifest's layers, by the last word of their media types."""
    settings: dict[str, Any] = {}
    messages, unused = [], []
    if system := blobs.get("system"):
        settings["system"] = system.read_text("utf-8")
    if turns := blobs.get("messages"):
        decoded = json.decode(turns.read_bytes(), type=list[ModelfileMessage])
        messages = [Message(turn.role, [turn.content]) for turn in decoded]
    if params := blobs.get("params"):
        for name, value in json.decode(params.read_bytes(), type=dict[str, Any]).items():
            if name in PLACEMENT or OFF.get(name) == value:
                continue
            key = config.OLLAMA_NAMES.get(name, name)
            if key in SETTINGS and config.is_valid(key, value):
                settings[key] = value
            else:
                unused.append(name)
    return Modelfile(settings, messages, unused)
