"""The start and the end of every script: its command line, its errors and its exit code."""

import atexit
import gc
import logging
import os
import re
import signal
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn, get_type_hints

from surefit import remedies
from surefit.base import libraries
from surefit.base.errors import Finished, UsageError, UserError, first_line
from surefit.base.flags import read_flags
from surefit.base.source import Source
from surefit.layouts import Layout
from surefit.options import Options, OptionsT, make_options

try:
    from surefit.base import console, launch, signals
except ModuleNotFoundError:  # in a clone, Python may lack even the libraries that print our messages
    _install = libraries.install_command(*libraries.lacking(*libraries.ESSENTIAL))
    sys.exit(str(UserError("surefit needs libraries that this Python lacks", _install)))


# diagnose.py sets this among a script's globals, to learn the script's options without starting a run.
ASKING = "_surefit_is_only_asking"
# Collections of younger objects between two full garbage collections. Python's default is 10.
FULL_COLLECTION_INTERVAL = 300


# The libraries read these when they are imported, and every script imports this module before them.
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # the checks say what matters
os.environ.setdefault("HF_HUB_VERBOSITY", "error")
logging.getLogger("bitsandbytes").setLevel(logging.ERROR)  # it warns of an optional kernel at each import
if console.IN_NOTEBOOK:  # tqdm's advice to install widgets
    warnings.filterwarnings("ignore", "IProgress not found")
# transformers, and bitsandbytes as it is imported, would download kernels from the Hub and run them.
if os.environ.setdefault("USE_HUB_KERNELS", "0") == "0":
    sys.modules.setdefault("kernels", None)  # type: ignore[arg-type]  # as if it were not installed


def set_up() -> None:
    """Prepare a process that was started from a shell."""
    if sys.getfilesystemencoding() == "ascii":  # under such a locale, no Hangul path or argument would work
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | {"PYTHONUTF8": "1"})
    # The garbage collector would go through all the libraries' objects as they load, and again at the exit.
    gc.set_threshold(*gc.get_threshold()[:2], FULL_COLLECTION_INTERVAL)
    atexit.register(gc.freeze)
    console.accept_any_text()
    _hide_hub_token()
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")


def _hide_hub_token() -> None:
    """Remove the value of --hub_token, since libraries copy the command line into their logs.

    The flag has no effect in surefit, so nothing is lost.
    """
    for at, word in enumerate(sys.argv):
        if re.match(r"--hub[_-]token=", word):
            sys.argv[at] = "--hub_token=hidden"
        elif at and re.fullmatch(r"--hub[_-]token", sys.argv[at - 1]) and not word.startswith("--"):
            sys.argv[at] = "hidden"


class Declaration(BaseException):
    """A script's layout and options class. `start` raises this instead of starting when ASKING is set."""

    def __init__(self, layout: Layout, options: type[Options]) -> None:
        self.layout, self.options = layout, options


def start(layout: Layout, about: str | None, options: type[OptionsT]) -> OptionsT:
    """Read the command line. A multi-process script that has no ranks yet starts them and exits with them.

    `options` is a subclass of Options, whose new fields become flags.
    """
    caller = sys._getframe(1).f_globals
    if caller.get(ASKING):
        # Resolve string annotations now, since that works only while the script's module exists.
        options.__annotations__ = get_type_hints(options)
        raise Declaration(layout, options)
    set_up()
    with messages():
        if "__dataclass_fields__" not in vars(options):
            raise UserError(
                f"the fields of {options.__name__} are no flags", "put @dataclass(frozen=True) above it"
            )
        source = Source.of(caller.get("__file__", ""))
        program = source.name if source else layout.script
        notes: list[str] = []
        given = read_flags(options, sys.argv[1:], program, about or "", notes)
        opts = make_options(options, given, notes, layout=layout, source=source)
        require_features(opts)
        if launch.SWEEP in os.environ:
            launch.end_with_launcher()
        if layout.starts_ranks:
            launch.ensure_ranks(opts.nproc_per_node, opts.tensor_parallel_size, layout.runs_alone)
    return opts


def require_libraries(script: str, *others: str) -> None:
    libraries.require(script, *libraries.ESSENTIAL, *others)


def require_features(opts: Options) -> None:
    """Require the libraries that the layout and flags need. A data file's are checked as it is opened."""
    require_libraries(opts.script, *opts.layout.libraries)
    if opts.lora_rank:
        libraries.require("--lora_rank", "peft")
    if opts.load_in_4bit or opts.optim == "adamw_8bit":
        libraries.require("--load_in_4bit" if opts.load_in_4bit else "--optim adamw_8bit", "bitsandbytes")
    for name in sorted({*opts.report_to.split(",")} - {"none"}):
        libraries.require(f"--report_to {name}", name)


def run(train: Callable[[OptionsT], object], opts: OptionsT) -> None:
    with messages(remedies.advice(opts)):
        train(opts)


@contextmanager
def messages(memory_advice: str = "use a smaller model") -> Iterator[None]:
    """Turn a user's mistake into a message and an exit code. A bug keeps its traceback."""
    try:
        yield
    except UserError as error:
        _fail(str(error), 2 if isinstance(error, UsageError) else 1)
    except Finished:
        return
    except KeyboardInterrupt as stop:
        sys.exit(128 + getattr(stop, "signal", signal.SIGINT))
    except Exception as error:
        if _out_of_memory(error):
            _fail(str(UserError(f"out of memory: {first_line(error)}", memory_advice, "memory")), 1)
        _fail(traceback.format_exc(), 1)


def _fail(message: str, code: int) -> NoReturn:
    launch.report_error(console.visible(message))
    # An orderly exit would wait for ranks that are waiting for this one, or for a thread that hangs.
    if "RANK" in os.environ or signals.StopRequest.has_abandoned:
        sys.stdout.flush()
        os._exit(code)
    sys.exit(code)


def _out_of_memory(error: BaseException | None) -> bool:
    signs = ("out of memory", "can't allocate memory", "resource_exhausted")
    while error is not None:  # the pipeline engine wraps what a stage raises
        if isinstance(error, MemoryError) or any(sign in str(error).lower() for sign in signs):
            return True
        error = error.__cause__
    return False
