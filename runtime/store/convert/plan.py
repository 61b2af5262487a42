"""Plans a conversion from a repository's small files, or refuses before fetching weights."""

from collections.abc import Callable

from fireside.runtime.core.errors import FiresideError
from fireside.runtime.store.convert import bert, llama, smolvlm
from fireside.runtime.store.convert.source import Checkpoint, Unsupported, require
from fireside.runtime.store.convert.writer import GgufSpec

# By config.json's model_type. Each returns the model, and then its projector if it has one.
CONVERTERS = {
    "llama": llama.convert,
    "smollm3": llama.convert_smollm3,
    "granite": llama.convert_granite,
    "granitemoe": llama.convert_granite,
    "bert": bert.convert,
    "idefics3": smolvlm.convert,
}


def plan_conversion(
    repo: str, paths: list[str], read: Callable[[str, int], bytes]
) -> tuple[Checkpoint, list[GgufSpec]]:
    try:
        source = Checkpoint(paths, read)
        return source, _plan_outputs(source, repo)
    except Unsupported as error:
        reason = str(error)
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        reason = f"its settings are not as expected ({error!r})"
    raise FiresideError(
        f"{repo} has no GGUF files, and cannot be converted: {reason}",
        f"pull a GGUF copy: huggingface.co/models?other=base_model:quantized:{repo}",
    )


def _plan_outputs(source: Checkpoint, repo: str) -> list[GgufSpec]:
    config = source.config
    model_type = config.get("model_type")
    supported = ", ".join(CONVERTERS)
    require(model_type in CONVERTERS, f"its architecture is {model_type}, not one of {supported}")
    require(not config.get("quantization_config"), "its weights are already quantised")
    require(not config.get("auto_map"), "it depends on code of its own")
    source.read_tensor_tables()
    outputs = CONVERTERS[config["model_type"]](source)
    unused = next(iter(source.unused), None)
    require(unused is None, f"it has a tensor of unknown use, {unused}")
    for output in outputs:
        output.metadata["general.name"] = repo.partition("/")[2]
    return outputs
