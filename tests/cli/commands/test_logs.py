"""The log is bounded and dated, gives each error's cause, and holds none of a request's words."""

import re

from fireside.runtime.core import logfile, system
from tests.conftest import fireside
from tests.runtime.server.conftest import HI, PLAIN, TOOLS, store
from tests.support.processes import interrupt
from tests.support.servers import serving
from tests.support.shell import start

SECRET = "a secret"


def test_each_error_has_a_date_and_its_cause_and_no_text(home, tmp_path):
    store(tmp_path, PLAIN, ["One"])
    schema = {"type": "json_schema", "json_schema": {"name": "s", "schema": {"type": SECRET}}}
    choice = {"type": "function", "function": {"name": SECRET}}
    image_part = [{"type": "image_url", "image_url": {"url": f"data:image/png;base64,{SECRET}!"}}]
    mistakes = {
        r"404 \(there is no stored model": {"model": "absent"},
        r"400 \(.*room for 4,096": {"messages": [{"role": "user", "content": SECRET * 999}]},
        r"400 \(.*temperature": {"temperature": SECRET},
        r"400 \(.*role": {"messages": [{"role": SECRET}]},
        r"400 \(.*schema": {"response_format": schema},
        r"400 \(.*grammar": {"grammar": f"root ::= {SECRET} ("},
        r"400 \(.*tool": {"tools": TOOLS, "tool_choice": choice},
        r"400 \(.*base64": {"messages": [{"role": "user", "content": image_part}]},
    }
    with serving(PLAIN) as server:
        for body in mistakes.values():
            server.post("/v1/chat/completions", **{"messages": HI} | body)
        server.http.post("/v1/chat/completions", content=f'{{"messages": {SECRET}')
        assert server.say(SECRET) == "One"
    log = fireside("logs").stdout
    requests = [line for line in log.splitlines() if "/v1/chat/completions" in line]
    for line, cause in zip(requests, [*mistakes, r"400 \(.*JSON", "200"], strict=True):
        assert re.match(rf"\d{{4}}-\d\d-\d\d \d\d:\d\d:\d\d \[\d+\] POST \S+ {cause}", line)
    assert "secret" not in log
    assert system.is_private(logfile.path())


def test_the_log_keeps_its_newest_lines_within_the_bound(home, monkeypatch):
    assert "nothing is logged yet" in fireside("logs").stderr
    monkeypatch.setattr(logfile, "MAX_BYTES", 1000)
    for number in range(500):
        logfile.append(f"line {number}")
    assert 1000 <= sum(file.stat().st_size for file in logfile.path().parent.iterdir()) < 2100
    numbers = [int(line.split()[-1]) for line in fireside("logs").stdout.splitlines()]
    assert numbers == list(range(numbers[0], 500))
    assert fireside("logs", "-n", 2).stdout.count("\n") == 2


def test_following_goes_on_through_a_rotation(home, monkeypatch):
    monkeypatch.setattr(logfile, "MAX_BYTES", 100)
    logfile.append("before")
    with start("logs", "-f") as follower:
        try:
            assert follower.stdout.readline().endswith("before\n")
            for number in range(8):
                logfile.append(f"\x1b[2Jline {number}")
                line = follower.stdout.readline()
                assert line.endswith(f"line {number}\n") and line[:-1].isprintable()
        finally:
            interrupt(follower)
    assert (follower.returncode, logfile.backup_path().exists()) == (130, True)
