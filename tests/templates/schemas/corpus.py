"""Tool schemas as real programs write them.

`tools.jsonl` holds what public MCP servers answer to `tools/list`, and what zod 4 and
zod-to-json-schema (for zod 3) make of six objects. Each line names its package and version. The
servers' texts are their authors': the Model Context Protocol project and Notion (MIT licence), and
Microsoft (Apache 2.0).
"""

import json
from datetime import datetime
from decimal import Decimal
from enum import Enum
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import UUID4, BaseModel, Field, HttpUrl

from fireside.templates.conversation import Tool


class Address(BaseModel):
    street: str
    zip: str = Field(pattern=r"^\d{5}$", description="Five digits")


class Speed(Enum):
    SLOW = "slow"
    FAST = "fast"


class Ship(BaseModel):
    to: Address
    stops: list[Address] = Field([], max_length=3, description="On the way")
    sender: Address | None = None
    days: int | None = Field(None, ge=1)
    speed: Speed = Speed.SLOW


class Node(BaseModel):
    label: str
    children: list["Node"] = []


class Circle(BaseModel):
    kind: Literal["circle"]
    radius: float = Field(gt=0)


class Box(BaseModel):
    kind: Literal["box"]
    size: tuple[int, int]


class Draw(BaseModel):
    adapt: Annotated[Circle | Box, Field(discriminator="kind")]


class Upload(BaseModel):
    id: UUID4
    file: Path
    url: HttpUrl
    at: datetime
    price: Decimal


class Tag(BaseModel):
    tags: set[str]
    limits: dict[Speed, int]
    key: int | str
    level: Literal[1, 2, 3]
    extra: Any = None


class Issue(BaseModel):
    """Its fields are named like a schema's keywords."""

    title: str
    description: str = Field(description="What happened")
    type: Literal["bug", "chore"]
    properties: dict[str, str]
    required: bool


def _read():
    models = [Ship, Node, Draw, Upload, Tag, Issue]
    tools = {"pydantic": [Tool(m.__name__.lower(), "", m.model_json_schema()) for m in models]}
    for line in Path(__file__).with_name("tools.jsonl").read_text(encoding="utf-8").splitlines():
        row = json.loads(line)
        tool = Tool(row["name"], row["description"], row["inputSchema"])
        tools.setdefault(row["from"].split()[0], []).append(tool)
    return tools


# By the package that wrote them.
TOOLS = _read()
EVERY_TOOL = [tool for tools in TOOLS.values() for tool in tools]
