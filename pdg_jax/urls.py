"""Buckets' URLs, and the URL that a local copy stands for.

A copy is recognised by where it lies: `gs://bucket/name` is `CACHE/buckets/SPACE/gs/bucket/name`; see `files.copies`.
"""

import functools
import os
import posixpath
import re


def bucket_url(path: str) -> str | None:
    """In its plain form, with no last slash, if `path` is in a bucket."""
    found = re.fullmatch(r"\s*(gs|s3)://?(\w[\w.-]*)(?:/+(.*))?", path, re.IGNORECASE | re.DOTALL)
    return found and f"{found[1].lower()}://{found[2]}{posixpath.normpath('/' + (found[3] or ''))}".rstrip("/")


def cache_root() -> str:
    """The cache on this machine, which a `PDG_JAX_CACHE` in a bucket leaves at its default."""
    given = os.environ.get("PDG_JAX_CACHE")
    return given if given and not bucket_url(given) else f"{os.environ.get('XDG_CACHE_HOME') or '~/.cache'}/pdg_jax"


def as_urls(text: str) -> str:
    """With the paths of local copies replaced by the URLs that the user gave."""
    if "/gs/" not in text and "/s3/" not in text:
        return text
    root = os.path.abspath(os.path.expanduser(cache_root()))  # noqa: PTH100, PTH111 - Path's raises if there is no home
    return _copy_prefix(root).sub(r"\1://", text)


def url_of(path: str | os.PathLike[str]) -> str | None:
    """What a local path is the copy of, if anything."""
    text = os.fspath(path)
    url = as_urls(text)
    return url if url != text and bucket_url(url) else None


@functools.cache
def _copy_prefix(root: str) -> re.Pattern[str]:
    """In a cache that several users share, the folder's name may end with the user's number."""
    folders = (re.escape(os.path.realpath(f"{root}/{name}")) for name in ("buckets", f"buckets-{os.geteuid()}"))
    return re.compile(rf"(?:{'|'.join(folders)})/[\w-]+/(gs|s3)/")
