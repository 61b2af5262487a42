"""Works out a conversion from the small files, or refuses before any weight is fetched."""

from msgspec import DecodeError, Struct

from fireside.runtime.core.errors import FiresideError
from fireside.runtime.store.convert import bert, granite, llama, smollm3, smolvlm
from fireside.runtime.store.convert.naming import Tensors
from fireside.runtime.store.convert.source import Files, Original, Unsupported, require
from fireside.runtime.store.convert.writer import Output

# By config.json's model_type. Each gives the model, and then its projector if it has one.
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
    outputs: list[Output]
    # A hash of the settings and tokenizer files that were read, to notice when they change.
    digest: str


def plan(repository: Files) -> Conversion:
    try:
        return _plan(Original(repository))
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


def _plan(source: Original) -> Conversion:
    weights, config = source.weights(), source.json("config.json")
    kind = config.get("model_type")
    require(kind in CONVERTERS, f"its architecture is {kind}, not one of {', '.join(CONVERTERS)}")
    require(not config.get("quantization_config"), "its weights are already quantised")
    require(not config.get("auto_map"), "it depends on code of its own")
    tensors = Tensors({name: at for file in weights for name, at in source.tensors(file).items()})
    outputs = CONVERTERS[kind](source, config, tensors)
    tensors.check_all_taken()
    for output in outputs:
        output.metadata["general.name"] = source.repository.name.partition("/")[2]
    return Conversion(weights, outputs, source.digest.hexdigest())
