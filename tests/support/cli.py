"""Runs a `splitfire` command in this process."""

import os
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from io import StringIO
from unittest import mock

import pytest

from splitfire.cli.main import main


@dataclass(frozen=True)
class Outcome:
    status: int
    stdout: str
    stderr: str

    def error(self, status=1):
        """The one line that a refusal prints."""
        assert self.status == status, self
        [line] = self.stderr.splitlines()
        assert line.startswith("error: ")
        return line


def invoke(*arguments, env=None):
    with (
        mock.patch("sys.argv", ["splitfire", *map(str, arguments)]),
        mock.patch.dict(os.environ, env or {}),
        redirect_stdout(StringIO()) as stdout,
        redirect_stderr(StringIO()) as stderr,
        pytest.raises(SystemExit) as exited,
    ):
        main()
    return Outcome(exited.value.code or 0, stdout.getvalue(), stderr.getvalue())
