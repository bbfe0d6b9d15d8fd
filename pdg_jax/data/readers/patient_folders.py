"""Trees whose two top levels are not `domain/class`, because one of them has a folder for each patient."""

import collections
import re
import shlex
import statistics
from collections.abc import Collection

from pdg_jax.data.manifest import ReaderLog, normalise_name, plain_domain
from pdg_jax.data.readers.id_names import LIKELY_IN_PATH, PART_IN_PATH, PATIENT_IN_PATH
from pdg_jax.data.readers.levels import SITE, WRAPPER, Folder, Roles, classes_are_disjoint, is_usual_wrapper
from pdg_jax.data.readers.split_names import split_name
from pdg_jax.labels import all_numbers

# Usual names of classes, which no site has.
DIAGNOSIS = re.compile(
    r"((no|non|not)[ _-]?)?(benign|malignant|(ab)?normal|healthy|diseased?|sick|ill|cancer|tumou?r|positive|negative"
    r"|controls?|melanoma|pneumonia|covid(-?19)?)"
)
# Classes may be numbered too, but there are then few of them, or each has many images.
MAX_NUMBERED_CLASSES, MAX_IMAGES_OF_PATIENT = 10, 30


def with_patient_folders(
    roles: dict[Folder, Roles], images: dict[Folder, int], held_out: set[str], log: ReaderLog
) -> dict[Folder, Roles]:
    """Fixes or questions roles that make patients the classes or domains. `held_out` are the domains a config names."""
    if not all("domain" in each for each in roles.values()):
        if _are_ids(classes := {each["class"][1] for each in roles.values()}):
            log.ask(
                "patients_as_classes",
                f"The class folders are named like patients, as in {min(classes)}.",
                f"Give a table of labels or, if these are the classes, set {levels_key(roles)}.",
            )
        return roles
    pairs = collections.Counter[tuple[str, str]]()
    for folder, each in roles.items():
        pairs[each["domain"][1], each["class"][1]] += images[folder]
    upper, lower = ({pair[at] for pair in pairs} for at in (0, 1))
    are_domains = bool(set(map(plain_domain, upper)) & held_out)
    small = statistics.median(pairs.values()) <= MAX_IMAGES_OF_PATIENT
    if _are_ids(upper) and not are_domains:
        return _renamed(roles, {"domain": ""})
    # In site/patient/class, the classes lie deeper still.
    classes_below = any(not re.search(r"\d", name) for name in map(folder_below, roles, roles.values()) if name)
    disjoint = classes_are_disjoint(pairs)
    numbered = all(re.search(r"\d", name) for name in lower)
    many = numbered and small and len(lower) > MAX_NUMBERED_CLASSES
    if (_are_ids(lower) or (disjoint and many)) and len(upper) > 1 and not (classes_below or are_domains):
        return _renamed(roles, {"domain": "class", "class": ""})

    diagnoses = any(DIAGNOSIS.fullmatch(normalise_name(name)) for name in upper)
    unshared = many and len(pairs) < 1.5 * len(lower)
    if classes_below and (_are_ids(lower) or (disjoint and many)):
        other = levels_key(roles, {"class": "group", "below": "class"}, below="below")
    elif disjoint or _are_ids(lower) or (not are_domains and (diagnoses or unshared or _may_be_ids(lower, small))):
        other = levels_key(roles, {"domain": "class", "class": "group"})
        other += f" (or {levels_key(roles, {'domain': 'class', 'class': '*'})}, if the second level is no patient)"
    elif not are_domains and _may_be_ids(upper, True):
        other = levels_key(roles, {"domain": "group"})
    else:
        if not are_domains and not any(re.search(SITE, name.lower()) for name in upper):
            _ask_about_top_folder(roles, log)
        return roles
    log.ask(
        "no_class_in_common" if disjoint else "levels_in_doubt",
        f"Folders such as {'/'.join(min(pairs))} would be read as a domain and its class, but "
        + ("no two domains then have a class in common." if disjoint else "their names suggest a class and a patient."),
        f"If there is a folder for each patient, set {other}; if they are domain and class, {levels_key(roles)}.",
    )
    return roles


def _ask_about_top_folder(roles: dict[Folder, Roles], log: ReaderLog) -> None:
    """`north/mole/left` may have one domain, or be wrapped in a meaningless folder."""
    folder, own = next(iter(roles.items()))
    tops = {folder[: each["domain"][0]] for folder, each in roles.items()}
    top = folder[: own["domain"][0]]
    if len(tops) == 1 and top and not (is_usual_wrapper(top) or split_name(top[-1])):
        other = "/".join(["*"] * (len(top) - 1) + ["domain", "class"])
        log.ask(
            "levels_in_doubt",
            f"In {'/'.join(folder)}, the class may be {own['class'][1]} or {own['domain'][1]}.",
            f"For the first, set {levels_key(roles)}; for the second, data.levels={shlex.quote(other)}.",
        )


def folder_below(folder: Folder, roles: Roles) -> str:
    """The first name below the class that is no wrapper or split. Blank if there is none."""
    at = _level_below(folder, roles)
    return folder[at] if at else ""


def levels_of(folder: Folder, roles: Roles, below: str = "") -> str:
    """As `data.levels` would name these roles. `below` is a role for `folder_below`."""
    named = {at: role for role, (at, _) in roles.items()}
    if below and (at := _level_below(folder, roles)):
        named[at] = below
    return "/".join(named.get(at, "*") for at in range(max(named) + 1))


def levels_key(roles: dict[Folder, Roles], changes: dict[str, str] | None = None, below: str = "") -> str:
    """The key that gives most folders their roles, with some `changes`."""
    changes = changes or {}
    layouts = collections.Counter(
        "/".join(changes.get(role, role) for role in levels_of(folder, each, below).split("/"))
        for folder, each in roles.items()
    )
    return f"data.levels={shlex.quote(layouts.most_common(1)[0][0])}"


def _level_below(folder: Folder, roles: Roles) -> int:
    taken = {at for at, _ in roles.values()}
    start, label = roles["class"]
    for at, name in enumerate(folder):
        if at > start and at not in taken and name != label and not WRAPPER.fullmatch(name.lower()):
            named = split_name(name)
            if not named or named.rest:
                return at
    return 0


def _renamed(roles: dict[Folder, Roles], changes: dict[str, str]) -> dict[Folder, Roles]:
    """A role that changes to a blank is dropped."""
    return {
        folder: {changes.get(role, role): level for role, level in each.items() if changes.get(role, role)}
        for folder, each in roles.items()
    }


def _are_ids(names: Collection[str]) -> bool:
    return statistics.fmean(bool(PATIENT_IN_PATH.match(name) or PART_IN_PATH.match(name)) for name in names) > 0.5


def _may_be_ids(names: Collection[str], small: bool) -> bool:
    if all_numbers(names):
        return small and len(names) > MAX_NUMBERED_CLASSES
    return len(names) > 3 and statistics.fmean(bool(LIKELY_IN_PATH.fullmatch(name)) for name in names) > 0.5
