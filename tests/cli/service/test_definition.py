"""How a new `service install` changes the installed options."""

import pytest

from fireside.cli.service.definition import Definition
from fireside.runtime.core.errors import InvalidRequest

ARGUMENTS = ["m", "--lora=a=/a", "--lora=b=/b", "--no-disk-cache"]
KEYS = {"FIRESIDE_API_KEY": "api secret", "FIRESIDE_WORKER_KEY": "worker secret"}
INSTALLED = Definition.parse(ARGUMENTS, KEYS | {"CUDA_VISIBLE_DEVICES": "1"})


def change(*arguments, unset=()):
    return INSTALLED.apply(Definition.parse(list(arguments), {}), list(unset))


def test_keys_stay_off_the_command_line_and_the_screen():
    assert change().arguments() == ARGUMENTS
    assert change(unset=["CUDA_VISIBLE_DEVICES"]).environment() == KEYS
    assert "secret" not in change().describe()


def test_a_flag_replaces_all_of_its_own_values():
    assert change("other", "--lora=c=/c").arguments() == ["other", "--lora=c=/c", "--no-disk-cache"]


def test_a_key_goes_only_when_that_is_asked_for():
    for keyless in [change("--no-api-key"), change(unset=["--api-key"]), change(unset=["api_key"])]:
        assert "FIRESIDE_API_KEY" not in keyless.environment()
    again = change("--no-api-key").apply(Definition(options={"api-key": ["new"]}), [])
    assert (again.arguments(), again.environment()["FIRESIDE_API_KEY"]) == (ARGUMENTS, "new")


@pytest.mark.parametrize(
    ("arguments", "unset", "cause"),
    [
        (["other"], [], "--lora was given for m"),
        (["--disk-cache=5"], [], "has --no-disk-cache"),
        ([], ["port"], "has no `port`"),
        (["--no-disk-cache"], ["no-disk-cache"], "both given and unset"),
    ],
)
def test_a_change_with_two_readings_is_refused(arguments, unset, cause):
    with pytest.raises(InvalidRequest, match=cause):
        change(*arguments, unset=unset)
