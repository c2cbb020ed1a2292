"""The `o2bjax` command. Each subcommand is a function that imports what it needs only when it is called."""

import io
import sys
from collections.abc import Callable, Sequence

import tyro

from o2bjax.cli._fit import fit
from o2bjax.cli._predict import predict
from o2bjax.cli._process import collect_garbage_seldom
from o2bjax.cli._run import run
from o2bjax.cli._show import show

__all__ = ["main"]

_COMMANDS: dict[str, Callable[..., None]] = {
    "run": run,
    "fit": fit,
    "predict": predict,
    "show": show,
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a subcommand and returns the exit status. What a user can mend is reported without a traceback."""
    if arguments is None:
        collect_garbage_seldom()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # Not every terminal has Σ, or the letters of a user's labels.
    try:
        tyro.extras.subcommand_cli_from_dict(
            _COMMANDS, prog="o2bjax", description="Online-to-batch conversion in JAX.", args=arguments
        )
    except KeyboardInterrupt:
        print("o2bjax: interrupted", file=sys.stderr)
        return 130
    except OSError as error:
        return _fail(": ".join(str(part) for part in (error.filename, error.strerror or error) if part))
    except MemoryError as error:
        return _fail(f"out of memory. {error}")
    except (ValueError, FloatingPointError, ImportError) as error:
        return _fail(str(error))
    return 0


def _fail(message: str) -> int:
    print(f"o2bjax: error: {message}", file=sys.stderr)
    return 1
