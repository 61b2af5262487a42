"""Reads an Ollama model's Modelfile: a system prompt, parameters and opening messages."""

from pathlib import Path
from typing import Any, Literal

from msgspec import Struct, json

from fireside.runtime.core import config
from fireside.runtime.core.settings import Sampling
from fireside.templates.conversation import Message

# These parameters suit the author's machine, and fireside decides the placement for this one.
IGNORED = {"num_gpu", "main_gpu", "num_thread", "num_batch", "num_keep", "use_mmap", "use_mlock"}
# The value that turns each of these parameters off.
OFF = {"mirostat": 0, "tfs_z": 1, "typical_p": 1, "num_predict": -1, "num_ctx": 0, "seed": -1}
# A downloaded model may set these keys of a preset, and none that names a file or a tool.
ALLOWED_SETTINGS = {*Sampling.__struct_fields__, "stop", "max_tokens", "ctx"}


class Modelfile(Struct, frozen=True):
    # Under the keys of a preset.
    settings: dict[str, Any] = {}
    messages: list[Message] = []
    # The parameters that fireside has no setting for.
    unused: list[str] = []


class ModelfileMessage(Struct):
    role: Literal["system", "user", "assistant"]
    content: str


def read_modelfile(blobs: dict[str, Path]) -> Modelfile:
    """Read an Ollama manifest's layers, which `blobs` keys by the last word of the media type."""
    settings: dict[str, Any] = {}
    messages, unused = [], []
    if system := blobs.get("system"):
        settings["system"] = system.read_text("utf-8")
    if turns := blobs.get("messages"):
        decoded = json.decode(turns.read_bytes(), type=list[ModelfileMessage])
        messages = [Message(turn.role, [turn.content]) for turn in decoded]
    if params := blobs.get("params"):
        for name, value in json.decode(params.read_bytes(), type=dict[str, Any]).items():
            if name in IGNORED or OFF.get(name) == value:
                continue
            key = config.OLLAMA_NAMES.get(name, name)
            if key in ALLOWED_SETTINGS and config.is_valid(key, value):
                settings[key] = value
            else:
                unused.append(name)
    return Modelfile(settings, messages, unused)
