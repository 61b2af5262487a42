"""Stand-ins for `systemctl` and `launchctl`, which read the service's file and really run it.

As a script, this is the one that its first argument names. Its state lies in $HOME.
"""

import codecs
import json
import os
import plistlib
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil


def put_on_path(name, folder, monkeypatch):
    """Make the stand-in the only program there is, so that no test can reach a real manager."""
    (folder / "bin").mkdir()
    program = folder / "bin" / name
    program.write_text(f'#!/bin/sh\nexec "{sys.executable}" -P "{__file__}" {name} "$@"\n')
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(program.parent))
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)


def state():
    file = Path.home() / "manager.json"
    return json.loads(file.read_text()) if file.exists() else {}


def running(now):
    with suppress(psutil.NoSuchProcess):
        if now.get("pid") and (process := psutil.Process(now["pid"])).status() != "zombie":
            return process
    return None


def stop(now):
    if process := running(now):
        process.terminate()
        while running(now):
            psutil.wait_procs([process], timeout=0.05)


def unit_words(line):
    """A line of quoted words, as systemd.syntax(7) and systemd.unit(5) describe."""
    assert re.fullmatch(r'(?:"(?:[^"\\%]|\\.|%%)*" ?)+', line), line
    words = re.findall(r'"((?:[^"\\]|\\.)*)"', line)
    return [os.fsdecode(codecs.escape_decode(w.replace("%%", "%").encode())[0]) for w in words]


def read_unit(text):
    [line] = re.findall(r"^ExecStart=(.*)", text, re.MULTILINE)
    program, *arguments = unit_words(line)
    arguments = [re.sub(r"\$(\$)|\$\{\w+\}|^\$\w+$", r"\1", word) for word in arguments]
    lines = re.findall(r"^Environment=(.*)", text, re.MULTILINE)
    return [program, *arguments], dict(unit_words(line)[0].split("=", 1) for line in lines)


def _start(now):
    command, variables = now["loaded"]
    quiet = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.DEVNULL)
    environment = {"HOME": os.environ["HOME"]} | variables
    now["pid"] = subprocess.Popen(command, env=environment, cwd="/", **quiet).pid


def _systemctl(now, words):
    unit = Path.home() / ".config/systemd/user/fireside.service"
    match words:
        case ["--user", "daemon-reload"]:
            now["loaded"] = read_unit(unit.read_text()) if unit.exists() else None
        case ["--user", "enable", unit.name]:
            now["enabled"] = "\n[Install]\nWantedBy=default.target\n" in unit.read_text()
        case ["--user", "restart", unit.name]:
            stop(now)
            _start(now)
        case ["--user", "disable", "--now", unit.name] if unit.exists():
            stop(now)
            now["enabled"] = False
        case ["--user", "show", "--property=MainPID", "--value", unit.name]:
            print(now["pid"] if running(now) else 0)
        case _:
            sys.exit(f"unexpected: {words}")


def _launchctl(now, words):
    domain = f"gui/{os.getuid()}"
    verb, target = words[:2]
    assert target == (domain if verb == "bootstrap" else f"{domain}/fireside.serve")
    if now.get("leaving") and not running(now):
        now.update(leaving=False, loaded=None, enabled=False)
    if verb == "bootstrap":
        if now.get("loaded"):
            sys.exit("Bootstrap failed: 5: Input/output error")
        agent = plistlib.loads(Path(words[2]).read_bytes())
        assert Path(words[2]) == Path.home() / f"Library/LaunchAgents/{agent['Label']}.plist"
        now["loaded"] = agent["ProgramArguments"], agent["EnvironmentVariables"]
        now["enabled"] = agent["RunAtLoad"]
    elif verb != "enable" and not now.get("loaded"):
        return "Could not find service"
    elif verb == "kickstart":
        _start(now)
    elif verb == "print" and running(now):
        print(f"{target} = {{\n\tstate = running\n\tpid = {now['pid']}\n}}")
    elif verb == "bootout":
        # Like the real one, it does not wait for the process.
        now["leaving"] = True
        if process := running(now):
            process.terminate()
    return None


if __name__ == "__main__":
    current = state()
    if current.get("unreachable"):
        sys.exit("Failed to connect to bus: No medium found")
    failure = {"systemctl": _systemctl, "launchctl": _launchctl}[sys.argv[1]](current, sys.argv[2:])
    (Path.home() / "manager.json").write_text(json.dumps(current))
    sys.exit(failure)
