"""Every fact of real tools' schemas must reach the prompt, on every real template."""

import pytest

from tests.templates.helpers import template
from tests.templates.schemas.corpus import EVERY_TOOL
from tests.templates.schemas.facts import missing_facts
from tests.templates.test_real_templates import NAMES

# This template prints an array of strings from an enum as `[]`.
KNOWN_LOSSES = {"meetkai-functionary-medium-v3.2": ["browser_click"]}


@pytest.mark.parametrize("name", NAMES)
def test_a_tool_reaches_the_prompt_whole(name):
    chat = template(name)
    losing = [tool.name for tool in EVERY_TOOL if any(missing_facts(chat, tool))]
    assert losing == KNOWN_LOSSES.get(name, [])
