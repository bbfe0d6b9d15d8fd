"""Lets a command take a bucket's URL for a path: it works on a local copy, and what it writes is then sent."""

import contextlib
import functools
import inspect
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar, cast

from pdg_jax.errors import require
from pdg_jax.files import buckets, copies
from pdg_jax.files.copies import ARRIVING, Extent
from pdg_jax.files.paths import check_path, local_path
from pdg_jax.urls import bucket_url, url_of

Command = TypeVar("Command", bound=Callable[..., Any])

# In the folder that `adapt` writes, the bundle lies under this name, beside the site's own files.
SITE_BUNDLE = "bundle"
# What marks the folder that `crossval` writes, and the run in it that is its ensemble.
CROSSVAL, ENSEMBLE = "crossval.json", "ensemble"
# Each is uploaded last, and so shows that the other files of its folder are complete.
MARKERS = ("bundle.json", f"{SITE_BUNDLE}/bundle.json", "backbone.json", "explain.html", "report.html")
# The files that mark a run and a sweep.
RECORDS = ("config.json", "sweep.json")
# The files that a command may read to recognise its own earlier output.
IDENTIFYING = re.compile(r"[^/]*(\.json|\.csv|\.html|backbone\.safetensors)|heat_maps/.*", re.DOTALL)


def model_folder(given: str | os.PathLike[str]) -> str:
    """The model inside a folder that `adapt` or `crossval` wrote. Any other path, or name of weights, stays."""
    folder = Path(os.path.expanduser(given))  # noqa: PTH111 - Path's raises for a name such as ~draft
    if os.fspath(given) and os.path.exists(folder / CROSSVAL):  # noqa: PTH110 - never raises
        return str(Path(given, ENSEMBLE))
    marks = (folder / SITE_BUNDLE / "bundle.json", folder / SITE_BUNDLE / "model.safetensors")
    is_model = any(os.path.exists(folder / name) for name in (*RECORDS, "bundle.json"))  # noqa: PTH110 - never raises
    is_site = os.fspath(given) and not is_model and any(map(os.path.exists, marks))
    return str(Path(given, SITE_BUNDLE)) if is_site else os.fspath(given)


def fetched(url: str) -> Path:
    """The copy of a run, a sweep, a bundle or weights. A lone file comes with the configs beside it."""
    path = copies.place_of(url, copies.shared_space("models"))
    names = copies.pull(path)
    require(names, f"{url} does not exist.")
    if names == [""]:
        copies.pull(path.parent, lambda name: Extent.WHOLE if name.endswith(".json") else None, deep=False)
    return path


def readable(given: str | os.PathLike[str], argument: str) -> Path:
    url = check_path(given, argument)
    return fetched(url) if url else local_path(given, argument)


@contextlib.contextmanager
def read(url: str) -> Iterator[Path]:
    """A model to read. `in_buckets` also finds it in a folder that `adapt` wrote, whether local or copied."""
    yield fetched(url)


@contextlib.contextmanager
def updated(url: str) -> Iterator[Path]:
    """A run or a sweep, to which the command adds files."""
    with copies.own_space() as space:
        folder = copies.place_of(url, space)
        # Any other folder may be huge, and the command will only refuse it.
        if buckets.objects(url, deep=False).keys() & RECORDS:
            copies.pull(folder)
        yield folder
        copies.push(folder, last=MARKERS, deleting=True)


@contextlib.contextmanager
def written_file(url: str) -> Iterator[Path]:
    """The command sees what it would replace, with any file that differs only in its extension."""
    with copies.own_space() as space:
        file = copies.place_of(url, space)
        require(url.count("/") > 2, f"{url} is a whole bucket. Give the name of a file in it.")
        copies.pull(file.parent, lambda name: Extent.WHOLE if Path(name).stem == file.stem else Extent.NAME, deep=False)
        yield file
        copies.push(file.parent)


@contextlib.contextmanager
def written_folder(url: str) -> Iterator[Path]:
    """The command sees what is there, except for what an interrupted upload to a new folder left.

    `ARRIVING` lists that upload's files, so that nothing else is taken for its leftovers.
    """
    with copies.own_space() as space:
        folder, there, mark = copies.place_of(url, space), buckets.objects(url), f"{url}/{ARRIVING}"
        leftovers = {ARRIVING, *buckets.read(mark).decode().splitlines()} if ARRIVING in there else set()
        new = there.keys() <= leftovers
        if not new:
            copies.pull(folder, lambda name: Extent.WHOLE if IDENTIFYING.fullmatch(name) else Extent.NAME)
        yield folder
        if new:
            require(buckets.objects(url) == there, f"Another command has written to {url}. Choose another --out.")
            copies.remove(folder / name for name in there if name != ARRIVING)
            buckets.write(mark, "\n".join(copies.names_in(folder)).encode())
        copies.push(folder, last=MARKERS, deleting=True)
        if new:
            buckets.delete(mark)


def in_buckets(**uses: Callable[[str], contextlib.AbstractContextManager[Path]]) -> Callable[[Command], Command]:
    """Says, by a command's arguments, which may be URLs and how it uses them. A path that it returns becomes a URL."""

    def decorate(command: Command) -> Command:
        signature = inspect.signature(command)

        @functools.wraps(command)
        def on_copies(*arguments: Any, **named: Any) -> Any:
            bound = signature.bind(*arguments, **named)
            with contextlib.ExitStack() as stack:
                for name, use in uses.items():
                    given = bound.arguments.get(name)
                    if not isinstance(given, str | os.PathLike):
                        continue
                    if url := bucket_url(os.fspath(given)):
                        given = stack.enter_context(use(url))
                    bound.arguments[name] = model_folder(given) if use is read else given
                outcome = command(*bound.args, **bound.kwargs)
            return (url_of(outcome) or outcome) if isinstance(outcome, Path) else outcome

        return cast(Command, on_copies)

    return decorate
