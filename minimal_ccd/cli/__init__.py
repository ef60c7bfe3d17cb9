"""The command line: the only part of the package that prints."""

import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from minimal_ccd.cli import terminal
from minimal_ccd.cli.allocator import no_cycle_collection
from minimal_ccd.cli.arguments import make_parser
from minimal_ccd.load.errors import InputError


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # Not every terminal can show α or users' text.
        sys.stdout.reconfigure(errors="backslashreplace")
    parser = make_parser()
    arguments = parser.parse_args(argv)
    if getattr(arguments, "trace", None) and arguments.engine == "transformers":
        parser.error(
            "--trace looks inside our own blocks, so it cannot go with --engine transformers"
        )
    try:
        with terminal.logging_to_stderr():
            # Each command imports what it needs, so that `--help` does not wait for torch.
            with no_cycle_collection():
                command = import_module(f"minimal_ccd.cli.{arguments.module}")
            status: int = command.main(arguments)
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # The reader has seen enough, as `head` does.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (InputError, OSError) as error:
        terminal.tell(f"error: {error}", "red")
        return 2
    except KeyboardInterrupt:
        terminal.tell(
            "Stopped. The model's outputs so far are kept, and the same command goes on from there."
        )
        return 130
