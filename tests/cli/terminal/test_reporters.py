"""What a pull and a set-up print when stderr is not a terminal."""

from fireside.cli.terminal.reporters import PullReporter, SetupReporter


def test_a_pull_prints_one_line_for_each_step(capsys):
    reporter = PullReporter()
    for done in (2000, 3000, 4000):
        reporter.progress("downloading m.gguf", done, 4000)
    reporter.progress("checking m.gguf", 0, 4000)
    assert capsys.readouterr().err.splitlines() == [
        "downloading m.gguf (4 kB, resuming at 2 kB)",
        "checking m.gguf (4 kB)",
    ]


def test_a_setup_prints_a_line_for_every_tenth_of_a_step(capsys):
    with SetupReporter() as reporter:
        reporter.progress("Trying")
        for done in (5, 12, 19, 100):
            reporter.progress("Compiling", done, 100)
        reporter.progress("Fetching", 1, 2)
        reporter.notify("no GPU", warning=True)
    assert capsys.readouterr().err.splitlines() == [
        "compiling: 12%",
        "compiling: 100%",
        "fetching: 50%",
        "warning: no GPU",
    ]
