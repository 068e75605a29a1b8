"""Running the scripts of recipes/ and eval/ in this process."""

import io
import json
import runpy
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from unittest import mock

ROOT = Path(__file__).parents[2]


def run(name, *arguments):
    """Gives its status, stdout and stderr."""
    with (
        mock.patch.object(sys, "argv", [name, *map(str, arguments)]),
        redirect_stdout(io.StringIO()) as out,
        redirect_stderr(io.StringIO()) as err,
    ):
        try:
            runpy.run_path(str(ROOT / name), run_name="__main__")
        except SystemExit as stop:
            return stop.code, out.getvalue(), err.getvalue()


def done(name, *arguments):
    """Runs one that must succeed, and gives its JSON."""
    status, out, err = run(name, *arguments, "--json")
    assert status == 0, err
    return json.loads(out)


if __name__ == "__main__":  # several in one new interpreter, which imports torch only once
    with mock.patch("time.sleep"):  # the Hub's client waits between its tries
        print(json.dumps([run(*words) for words in json.loads(sys.argv[1])]))
