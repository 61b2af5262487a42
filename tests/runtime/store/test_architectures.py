"""The tables of architectures, against llama.cpp's source."""

import re

from fireside.runtime.store.architectures import EAGLE3_TARGETS
from tests.support.sources import engine_source


def test_eagle3_targets_are_the_architectures_whose_graph_exposes_its_layers():
    def find(pattern, file):
        return re.findall(pattern, (engine_source() / "src" / file).read_text("utf-8"), re.S | re.M)

    exposing = {
        model
        for file in (engine_source() / "src/models").glob("*.cpp")
        if find("t_layer_inp", file)
        for model in find(r"(\w+)::build_arch_graph", file)
    }
    for model, body in find(r"^struct (\w+) : public \w+ \{(.*?)^\};", "models/models.h"):
        if exposing.intersection(re.findall(r"using graph = (\w+)::graph", body)):
            exposing.add(model)
    names = dict(find(r'\{ (LLM_ARCH_\w+), +"(.*?)"', "llama-arch.cpp"))
    models = find(r"case (LLM_ARCH_\w+):\s*return new (\w+)", "llama-model.cpp")
    assert {names[each] for each, model in models if model in exposing} == EAGLE3_TARGETS
