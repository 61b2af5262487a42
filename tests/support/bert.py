"""BERT in NumPy, on a repository's own tokenizer and float32 weights, to check conversions by."""

import json

import numpy as np
from tokenizers import Tokenizer

from tests.support.models import real_file


class Bert:
    def __init__(self, repo):
        settings = json.loads(real_file(repo, "tokenizer.json").read_text())
        settings |= {"padding": None, "truncation": None}
        self._tokenizer = Tokenizer.from_str(json.dumps(settings)).compile()
        self._config = json.loads(real_file(repo, "config.json").read_text())
        self._data = real_file(repo, "model.safetensors").read_bytes()
        self._start = 8 + int.from_bytes(self._data[:8], "little")
        header = json.loads(self._data[8 : self._start])
        self._header = {name.removeprefix("bert."): place for name, place in header.items()}

    def tokens(self, text):
        return list(self._tokenizer.encode(text).ids)

    def embedding(self, text):
        mean = self._states(self.tokens(text), 0).mean(0)
        return mean / np.linalg.norm(mean)

    def logit(self, query, document):
        """A cross-encoder's score, for [CLS] query [SEP] document [SEP]."""
        first, second = self.tokens(query), self.tokens(document)[1:]
        states = self._states(first + second, [0] * len(first) + [1] * len(second))
        return self._dense(np.tanh(self._dense(states[0], "pooler.dense")), "classifier").item()

    def _states(self, tokens, segments):
        rows = {"word": tokens, "position": slice(len(tokens)), "token_type": segments}
        x = sum(self._get(f"embeddings.{kind}_embeddings.weight")[at] for kind, at in rows.items())
        x = self._norm(x, "embeddings")
        for n in range(self._config["num_hidden_layers"]):
            x = self._layer(x, f"encoder.layer.{n}")
        return x

    def _layer(self, x, layer):
        dense, shape = self._dense, (len(x), self._config["num_attention_heads"], -1)
        q, k, v = (
            dense(x, f"{layer}.attention.self.{part}").reshape(shape).swapaxes(0, 1)
            for part in ("query", "key", "value")
        )
        scores = q @ k.swapaxes(1, 2) / q.shape[-1] ** 0.5
        shares = np.exp(scores - scores.max(-1, keepdims=True))
        mixed = (shares / shares.sum(-1, keepdims=True) @ v).swapaxes(0, 1).reshape(x.shape)
        x = x + dense(mixed, f"{layer}.attention.output.dense")
        x = self._norm(x, f"{layer}.attention.output")
        up = dense(x, f"{layer}.intermediate.dense")
        up = up / 2 * (1 + np.tanh(0.7978846 * (up + 0.044715 * up**3)))
        return self._norm(x + dense(up, f"{layer}.output.dense"), f"{layer}.output")

    def _get(self, name):
        shape, offset = self._header[name]["shape"], self._header[name]["data_offsets"][0]
        return np.frombuffer(self._data, "<f4", np.prod(shape), self._start + offset).reshape(shape)

    def _dense(self, x, name):
        return x @ self._get(f"{name}.weight").T + self._get(f"{name}.bias")

    def _norm(self, x, name):
        x = (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True)
        return x * self._get(f"{name}.LayerNorm.weight") + self._get(f"{name}.LayerNorm.bias")
