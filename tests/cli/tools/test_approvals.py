"""An approval belongs to one tool of one source."""

import re
from contextlib import closing

import pytest

from fireside.cli.tools.approvals import name_to_approve
from fireside.cli.tools.toolset import Toolset
from fireside.runtime.core.errors import FiresideError, InvalidRequest
from fireside.runtime.core.presets import ToolOptions
from tests.support.mcp_wire import tool


def approved(toolset):
    """Each approved tool as SERVER:NAME, by the name that its server gives it."""
    return [
        f"{each.source.label.split()[-1]}:{each.tool.name}"
        for name, each in toolset.offered.items()
        if toolset.is_approved(name)
    ]


@pytest.mark.parametrize("names", [["search", "other"], ["all"]])
def test_a_preset_approves_only_its_own_sources(open_toolset, wire, names):
    preset = {"mcp": [wire("own", "search")], "approve": names}
    toolset = open_toolset(wire("added", "search", "other"), preset=preset)
    assert approved(toolset) == ["own:search"]
    assert toolset.run("search", {}) == ("ran search", False)
    assert (wire.calls("own"), wire.calls("added")) == (["search"], [])


def test_a_presets_server_given_again_is_the_same_source(open_toolset, wire):
    own = wire("own", "search")
    toolset = open_toolset(own, preset={"mcp": [own], "approve": ["search"]})
    assert list(toolset.offered) == ["search"] and toolset.is_approved("search")


def test_a_name_that_two_sources_have_is_refused_with_the_names_that_settle_it(open_toolset, wire):
    servers = [wire("a", "search"), wire("b", "search")]
    with pytest.raises(InvalidRequest, match=r"`approve` in config\.toml names search, which"):
        open_toolset(preset={"mcp": servers, "approve": ["search"]})
    toolset = open_toolset(*servers)
    with pytest.raises(InvalidRequest, match="could mean 2 tools") as refusal:
        toolset.approve(["search"])
    first, second = re.fullmatch(r"write (\S+) or (\S+)", refusal.value.hint).groups()
    assert name_to_approve(toolset.offered["search"], list(toolset.offered.values())) == first
    assert approved(toolset) == []
    toolset.approve([second])
    assert approved(toolset) == ["b:search"]


def test_a_server_cannot_take_the_approval_of_a_renamed_tool_by_taking_its_name(open_toolset, wire):
    toolset = open_toolset(wire("a", "search"), wire("b", "search"))
    _, renamed = toolset.offered
    toolset.approve([renamed])
    assert approved(toolset) == ["b:search"]
    full_name = toolset.offered[renamed].full_name
    toolset = open_toolset(wire("a", "search", renamed, full_name), wire("b", "search"))
    assert len(toolset.offered) == 4
    with pytest.raises(InvalidRequest, match="could mean 2 tools"):
        toolset.approve([renamed])
    toolset.approve([full_name])
    assert approved(toolset) == ["b:search"]


def test_two_servers_with_one_label_are_two_sources(open_toolset, wire):
    server = wire("a", "search")
    toolset = open_toolset(server, f"{server} again")
    toolset.approve([toolset.offered["search"].full_name])
    assert list(map(toolset.is_approved, toolset.offered)) == [True, False]


def test_a_tool_named_all_is_approved_alone(open_toolset, wire):
    toolset = open_toolset(wire("a", "all", "delete"))
    toolset.approve_always("all")
    assert approved(toolset) == ["a:all"]
    toolset.forget_approvals()
    toolset.approve([name_to_approve(toolset.offered["all"], list(toolset.offered.values()))])
    assert approved(toolset) == ["a:all"]


def test_a_tool_that_appears_or_changes_inherits_nothing(open_toolset, wire):
    schema = {"type": "object", "properties": {"path": {}}}
    later = [tool("same"), tool("worded", "Deletes."), tool("typed", schema=schema)]
    later += [tool("search"), tool("new")]
    preset = {
        "mcp": [wire("a", "same", "worded", "typed", later=later), wire("b", "search")],
        "approve": ["same", "worded", "search", "new"],
    }
    toolset = open_toolset(preset=preset)
    toolset.approve_always("typed")
    toolset.run("same", {})
    # The model made this call in the same reply, so the list has not been read since.
    with pytest.raises(FiresideError, match="worded was not run: its server has changed"):
        toolset.run("worded", {})
    toolset.refresh()
    assert len(toolset.offered) == 6 and approved(toolset) == ["a:same", "b:search"]
    toolset.run("search", {})
    assert (wire.calls("a"), wire.calls("b")) == (["same"], ["search"])


def test_a_removed_tools_name_is_not_reused(open_toolset, wire):
    servers = wire("a", "search", later=[tool("x")]), wire("b", "y", later=[tool("search")])
    toolset = open_toolset(*servers, approve=["search"])
    for name in ["search", "y"]:
        toolset.run(name, {})
        toolset.refresh()
    assert "search" not in toolset.offered and approved(toolset) == []


@pytest.mark.parametrize("name", ["search", "all"])
def test_the_flag_does_not_reach_the_next_presets_tools(open_toolset, wire, name):
    first = open_toolset(
        wire("flag", "kept"), preset={"mcp": [wire("a", "search")]}, approve=[name, "kept"]
    )
    assert approved(first) == ["a:search", "flag:kept"]
    preset = ToolOptions([wire("b", "search")])
    with closing(Toolset(first.options[0], preset, first.flag_approvals)) as second:
        assert approved(second) == ["flag:kept"]
