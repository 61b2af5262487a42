"""A service's definition: the arguments of `fireside serve`, and its environment variables."""

import re
import shlex

from msgspec import Struct

from fireside.runtime.core import keys
from fireside.runtime.core.errors import InvalidRequest

# Options that are passed as variables, since other users can read a command line.
SECRETS = {"api-key": keys.API_VARIABLE, "worker-key": keys.WORKER_VARIABLE}
# Opposites: giving either one drops both from the installed options.
KEY_OPTIONS = {"api-key", "no-api-key"}
# The options that name a file made for one model.
MODEL_FILE_OPTIONS = ["template", "mmproj", "lora", "draft"]


class Definition(Struct, frozen=True):
    model: str | None = None
    # Each flag's values, by its name without the leading dashes. A switch has none; --lora several.
    options: dict[str, list[str]] = {}
    variables: dict[str, str] = {}

    @classmethod
    def parse(cls, arguments: list[str], variables: dict[str, str]) -> "Definition":
        """The reverse of `arguments` and `environment`. Raises ValueError for any other form."""
        model = arguments[0] if arguments and not arguments[0].startswith("-") else None
        options = {name: [variables[key]] for name, key in SECRETS.items() if key in variables}
        for word in arguments[1:] if model else arguments:
            if not (flag := re.fullmatch(r"--([a-z-]+)(?:=(.*))?", word, re.DOTALL)):
                raise ValueError
            options.setdefault(flag[1], []).extend([] if flag[2] is None else [flag[2]])
        others = {name: value for name, value in variables.items() if name not in SECRETS.values()}
        return cls(model, options, others)

    def arguments(self) -> list[str]:
        words = [self.model] if self.model else []
        for name, values in self.options.items():
            if name not in SECRETS:
                words += [f"--{name}={value}" for value in values] or [f"--{name}"]
        return words

    def environment(self) -> dict[str, str]:
        secrets = SECRETS.keys() & self.options.keys()
        return self.variables | {SECRETS[name]: self.options[name][0] for name in sorted(secrets)}

    def describe(self) -> str:
        """The options as one would type them, with no key's value."""
        hidden = [f"--{name}=(hidden)" for name in SECRETS if name in self.options]
        return " ".join([*map(shlex.quote, self.arguments()), *hidden]) or "none"

    def apply(self, changes: "Definition", unset: list[str]) -> "Definition":
        """Return this definition with `changes` applied and the `unset` options removed."""
        # An option may be spelled as its flag or as its key in config.toml.
        dropped = {name if name.isupper() else name.lstrip("-").replace("_", "-") for name in unset}
        names = [*(["model"] if self.model else []), *self.options, *self.variables]
        if unknown := sorted(dropped - set(names)):
            raise InvalidRequest(
                f"the service has no `{unknown[0]}` to unset",
                f"it has: {', '.join(names) or 'none'}",
            )
        if both := sorted(dropped & {*changes.options, *(["model"] if changes.model else [])}):
            source = f", or unset {SECRETS[both[0]]} in this shell" if both[0] in SECRETS else ""
            raise InvalidRequest(f"`{both[0]}` is both given and unset", f"leave one out{source}")
        if KEY_OPTIONS & changes.options.keys():
            dropped |= KEY_OPTIONS
        kept = {name: values for name, values in self.options.items() if name not in dropped}
        if "no-disk-cache" in kept and "disk-cache" in changes.options:
            raise InvalidRequest(
                "--disk-cache would do nothing, since the service has --no-disk-cache",
                "add --unset no-disk-cache, to keep prompts on disk",
            )
        model = changes.model or (None if "model" in dropped else self.model)
        stale = [
            name for name in MODEL_FILE_OPTIONS if name in kept and name not in changes.options
        ]
        if stale and model != self.model:
            raise InvalidRequest(
                f"the service's --{stale[0]} was given for {self.model or 'the default model'}",
                f"give it again, or pass --unset {stale[0]}",
            )
        variables = self.variables | changes.variables
        variables = {name: value for name, value in variables.items() if name not in dropped}
        return Definition(model, kept | changes.options, variables)
