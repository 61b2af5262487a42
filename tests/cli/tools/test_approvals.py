"""An approval belongs to one tool of one source."""

import re
from contextlib import closing

import pytest

from fireside.cli.tools.approvals import name_to_approve
from fireside.cli.tools.toolbox import Toolset
from fireside.runtime.core.config import ToolOptions
from fireside.runtime.core.errors import FiresideError, InvalidRequest
from tests.support.mcp_wire import tool


def approved(toolbox):
    """Each approved tool as SERVER:NAME, by the name that its server gives it."""
    return [
        f"{each.source.label.split()[-1]}:{each.tool.name}"
        for name, each in toolbox.offered.items()
        if toolbox.is_approved(name)
    ]


@pytest.mark.parametrize("names", [["search", "other"], ["all"]])
def test_a_preset_approves_only_its_own_sources(open_toolbox, wire, names):
    preset = {"mcp": [wire("own", "search")], "approve": names}
    toolbox = open_toolbox(wire("added", "search", "other"), preset=preset)
    assert approved(toolbox) == ["own:search"]
    assert toolbox.run("search", {}) == ("ran search", False)
    assert (wire.calls("own"), wire.calls("added")) == (["search"], [])


def test_a_presets_server_given_again_is_the_same_source(open_toolbox, wire):
    own = wire("own", "search")
    toolbox = open_toolbox(own, preset={"mcp": [own], "approve": ["search"]})
    assert list(toolbox.offered) == ["search"] and toolbox.is_approved("search")


def test_a_name_that_two_sources_have_is_refused_with_the_names_that_settle_it(open_toolbox, wire):
    servers = [wire("a", "search"), wire("b", "search")]
    with pytest.raises(InvalidRequest, match=r"`approve` in config\.toml names search, which"):
        open_toolbox(preset={"mcp": servers, "approve": ["search"]})
    toolbox = open_toolbox(*servers)
    with pytest.raises(InvalidRequest, match="could mean 2 tools") as refusal:
        toolbox.approve(["search"])
    first, second = re.fullmatch(r"write (\S+) or (\S+)", refusal.value.hint).groups()
    assert name_to_approve(toolbox.offered["search"], list(toolbox.offered.values())) == first
    assert approved(toolbox) == []
    toolbox.approve([second])
    assert approved(toolbox) == ["b:search"]


def test_a_server_cannot_take_the_approval_of_a_renamed_tool_by_taking_its_name(open_toolbox, wire):
    toolbox = open_toolbox(wire("a", "search"), wire("b", "search"))
    _, renamed = toolbox.offered
    toolbox.approve([renamed])
    assert approved(toolbox) == ["b:search"]
    full_name = toolbox.offered[renamed].full_name
    toolbox = open_toolbox(wire("a", "search", renamed, full_name), wire("b", "search"))
    assert len(toolbox.offered) == 4
    with pytest.raises(InvalidRequest, match="could mean 2 tools"):
        toolbox.approve([renamed])
    toolbox.approve([full_name])
    assert approved(toolbox) == ["b:search"]


def test_two_servers_with_one_label_are_two_sources(open_toolbox, wire):
    server = wire("a", "search")
    toolbox = open_toolbox(server, f"{server} again")
    toolbox.approve([toolbox.offered["search"].full_name])
    assert list(map(toolbox.is_approved, toolbox.offered)) == [True, False]


def test_a_tool_named_all_is_approved_alone(open_toolbox, wire):
    toolbox = open_toolbox(wire("a", "all", "delete"))
    toolbox.approve_always("all")
    assert approved(toolbox) == ["a:all"]
    toolbox.forget_approvals()
    toolbox.approve([name_to_approve(toolbox.offered["all"], list(toolbox.offered.values()))])
    assert approved(toolbox) == ["a:all"]


def test_a_tool_that_appears_or_changes_inherits_nothing(open_toolbox, wire):
    schema = {"type": "object", "properties": {"path": {}}}
    later = [tool("same"), tool("worded", "Deletes."), tool("typed", schema=schema)]
    later += [tool("search"), tool("new")]
    preset = {
        "mcp": [wire("a", "same", "worded", "typed", later=later), wire("b", "search")],
        "approve": ["same", "worded", "search", "new"],
    }
    toolbox = open_toolbox(preset=preset)
    toolbox.approve_always("typed")
    toolbox.run("same", {})
    # The model made this call in the same reply, so the list has not been read since.
    with pytest.raises(FiresideError, match="worded was not run: its server has changed"):
        toolbox.run("worded", {})
    toolbox.refresh()
    assert len(toolbox.offered) == 6 and approved(toolbox) == ["a:same", "b:search"]
    toolbox.run("search", {})
    assert (wire.calls("a"), wire.calls("b")) == (["same"], ["search"])


def test_a_removed_tools_name_is_not_reused(open_toolbox, wire):
    servers = wire("a", "search", later=[tool("x")]), wire("b", "y", later=[tool("search")])
    toolbox = open_toolbox(*servers, approve=["search"])
    for name in ["search", "y"]:
        toolbox.run(name, {})
        toolbox.refresh()
    assert "search" not in toolbox.offered and approved(toolbox) == []


@pytest.mark.parametrize("name", ["search", "all"])
def test_the_flag_does_not_reach_the_next_presets_tools(open_toolbox, wire, name):
    first = open_toolbox(
        wire("flag", "kept"), preset={"mcp": [wire("a", "search")]}, approve=[name, "kept"]
    )
    assert approved(first) == ["a:search", "flag:kept"]
    preset = ToolOptions([wire("b", "search")])
    with closing(Toolset(first.options[0], preset, first.flag_approvals)) as second:
        assert approved(second) == ["flag:kept"]
