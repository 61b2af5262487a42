"""Plans a conversion from a repository's small files, or refuses before fetching weights."""

from msgspec import DecodeError, Struct

from fireside.runtime.core.errors import FiresideError
from fireside.runtime.store.convert import bert, granite, llama, smollm3, smolvlm
from fireside.runtime.store.convert.source import Checkpoint, RepoFiles, Unsupported, require
from fireside.runtime.store.convert.tensors import TensorPool
from fireside.runtime.store.convert.writer import GgufSpec

# By config.json's model_type. Each returns the model, and then its projector if it has one.
CONVERTERS = {
    "llama": llama.convert,
    "smollm3": smollm3.convert,
    "granite": granite.convert,
    "granitemoe": granite.convert_moe,
    "bert": bert.convert,
    "idefics3": smolvlm.convert,
}


class Conversion(Struct):
    weights: list[str]
    outputs: list[GgufSpec]
    # A hash of the settings and tokenizer files that were read, to notice when they change.
    digest: str


def plan_conversion(repository: RepoFiles) -> Conversion:
    try:
        return _plan(Checkpoint(repository))
    except Unsupported as error:
        reason = str(error)
    except (
        LookupError,
        TypeError,
        ValueError,
        AttributeError,
        ArithmeticError,
        DecodeError,
    ) as error:
        reason = f"its settings are not as expected ({error!r})"
    raise FiresideError(
        f"{repository.name} has no GGUF files, and cannot be converted: {reason}",
        f"pull a GGUF copy: huggingface.co/models?other=base_model:quantized:{repository.name}",
    )


def _plan(source: Checkpoint) -> Conversion:
    weights, config = source.weights(), source.json("config.json")
    model_type = config.get("model_type")
    supported = ", ".join(CONVERTERS)
    require(model_type in CONVERTERS, f"its architecture is {model_type}, not one of {supported}")
    require(not config.get("quantization_config"), "its weights are already quantised")
    require(not config.get("auto_map"), "it depends on code of its own")
    tensors = TensorPool(
        {name: tensor for file in weights for name, tensor in source.tensors(file).items()}
    )
    outputs = CONVERTERS[model_type](source, config, tensors)
    tensors.check_all_taken()
    for output in outputs:
        output.metadata["general.name"] = source.repository.name.partition("/")[2]
    return Conversion(weights, outputs, source.digest.hexdigest())
