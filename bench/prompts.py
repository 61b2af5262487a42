"""Seeded prompts, made of real prose and code that come with every Python."""

import ast
import re
import sysconfig
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics
from random import Random
from typing import Any

from llama_cpp import Llama
from llama_cpp.llama_chat_format import Jinja2ChatFormatter

DEFAULT_SYSTEM = "You are a helpful assistant."
# With thinking on, servers would differ: under a small `max_tokens` fireside ends a thought early,
# with tokens that it does not sample, or skips it by changing the prompt.
TEMPLATE_VARIABLES: dict[str, Any] = {"enable_thinking": False}
FORMS = ["story", "magazine article", "letter", "diary entry", "speech", "radio report"]
PEOPLE = [
    "a lighthouse keeper",
    "two sisters",
    "a retired judge",
    "a young baker",
    "a cartographer",
]
PEOPLE += ["a night nurse", "a ferry captain", "a beekeeper", "a violin maker", "a geologist"]
EVENTS = ["a long winter", "a lost key", "a flood", "an unexpected guest", "an old debt"]
EVENTS += ["a journey by train", "a village festival", "a broken promise", "a new neighbour"]
PLACES = ["Lisbon", "Nairobi", "Osaka", "Bergen", "Lima", "Glasgow", "Hanoi", "Tunis", "Perth"]
NAMES = ["Ana Silva", "Tom Okafor", "Mei Tanaka", "Ravi Patel", "Eva Novak", "Omar Haddad"]
ITEMS = ["kettle", "backpack", "desk lamp", "keyboard", "raincoat", "blender", "tent", "printer"]
OPINIONS = ["works better than I hoped", "broke within a week", "is fine for the price"]
OPINIONS += ["arrived late and scratched", "is the best I have owned", "is hard to clean"]
MODULES = ["calendar", "configparser", "ftplib", "gzip", "mailbox", "shutil", "smtplib", "tarfile"]


@cache
def vocabulary(model: Path) -> Llama:
    return Llama(str(model), vocab_only=True, verbose=False)


def conversation(system: str, prompt: str) -> list[Any]:
    return [{"role": "system", "content": system}, {"role": "user", "content": prompt}]


def render(model: Path, system: str, prompt: str) -> str:
    """Render one turn with the model's chat template, independently of any server."""
    tokenizer = vocabulary(model)
    eos = tokenizer.detokenize([tokenizer.token_eos()], special=True).decode()
    formatter = Jinja2ChatFormatter(tokenizer.metadata["tokenizer.chat_template"], eos, "")
    return formatter(messages=conversation(system, prompt), **TEMPLATE_VARIABLES).prompt


def tokenize(model: Path, rendered: str) -> list[int]:
    return vocabulary(model).tokenize(rendered.encode(), special=True)


@cache
def num_header_tokens(model: Path) -> int:
    """Count the tokens that the template writes before the system prompt, such as the date."""
    header, _, _ = render(model, DEFAULT_SYSTEM, "Hi").partition(DEFAULT_SYSTEM)
    return len(tokenize(model, header))


class Prompts:
    """The same seed gives the same prompts, in the same order."""

    def __init__(self, model: Path, seed: str) -> None:
        self.vocabulary = vocabulary(model)
        self.random = Random(seed)

    def task(self) -> str:
        """A short request for a long piece of new prose."""
        form, who, what, where = map(self.random.choice, [FORMS, PEOPLE, EVENTS, PLACES])
        return f"Write a long {form} about {who} and {what} in {where}."

    def document(self, num_tokens: int) -> str:
        """Distinct paragraphs, headed by a random number so that documents share no prefix."""
        paragraphs = self.random.sample(_paragraphs(), num_tokens // 40 + 1)
        text = "\n\n".join([f"{self.random.randrange(10**6)}. Reference notes", *paragraphs])
        ids = self.vocabulary.tokenize(text.encode(), add_bos=False)
        return self.vocabulary.detokenize(ids[:num_tokens]).decode(errors="ignore")

    def function(self) -> tuple[str, str]:
        """A function of about twenty lines: its name and its source."""
        return self.random.choice(_functions())

    def review(self) -> str:
        item, opinion = self.random.choice(ITEMS), self.random.choice(OPINIONS)
        return f"The {item} I bought {self.random.randint(2, 60)} days ago {opinion}."

    def order(self) -> str:
        name, item, place = map(self.random.choice, [NAMES, ITEMS, PLACES])
        paid = self.random.choice(["has paid", "has not paid yet"])
        count = self.random.randint(2, 40)
        return f"{name} from {place} ordered {count} {item}s by express delivery, and {paid}."


@cache
def _paragraphs() -> list[str]:
    """The language reference's longer paragraphs, without its code and grammar."""
    blocks = [block for topic in topics.values() for block in topic.split("\n\n")]
    prose = [block for block in blocks if len(block) > 200 and re.match(r"[A-Z][a-z]* ", block)]
    return sorted({" ".join(block.split()) for block in prose if block.endswith(".")})


@cache
def _functions() -> list[tuple[str, str]]:
    found = []
    for module in MODULES:
        tree = ast.parse(Path(sysconfig.get_path("stdlib"), f"{module}.py").read_bytes())
        functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
        found += [(node.name, ast.unparse(node)) for node in functions]
    return [(name, code) for name, code in found if 600 < len(code) < 750 and name[0] != "_"]
