"""A reranker's pairs, tokenized with a real vocabulary."""

from fireside.runtime.core.requests import RerankRequest, Target
from fireside.runtime.engine import reranking
from tests.runtime.engine.test_embedding import PROSE
from tests.runtime.llama.test_vocabulary import vocabulary


def test_a_templates_pair_is_tokenized_as_one_text():
    qwen = vocabulary("qwen2")
    template = "<|im_start|>user\n<Query>: {query}\n<Document>: {document}<|im_end|>\n"
    request = RerankRequest(Target(""), "who met?", [])
    before, document, after = reranking._template_pair_tokenizer(qwen, template, request)(PROSE)
    text = template.format(query=request.query, document=PROSE)
    assert before + document + after == qwen.tokenize(text, special=True)
    assert qwen.decode(document) == f" {PROSE}"
