"""Which level of a folder tree is the domain, the split, the class and the group."""

import collections
import re
import shlex
import statistics
from collections.abc import Collection, Iterable

from pdg_jax.config import DataConfig
from pdg_jax.data.findings import Outcome
from pdg_jax.data.manifest import ReaderLog, held_out_names, infers_roles, normalise_name, plain_domain
from pdg_jax.data.readers.naming import (
    LIKELY_IN_PATH,
    PART_IN_PATH,
    PATIENT_IN_PATH,
    SplitName,
    has_pair,
    split_name,
    split_names,
)
from pdg_jax.errors import UserError, listing, unknown
from pdg_jax.labels import all_numbers

# The names of the folders from the root down to one that holds images.
Folder = tuple[str, ...]
# For each role that a folder's path fills: the level, counted from 0, and the name.
Roles = dict[str, tuple[int, str]]

ROLES = ("domain", "split", "class", "group", "*")
# Generic folder names, which are neither a domain nor a class.
WRAPPER = re.compile(
    r"((all|raw|jpeg|original)[ _-]?)?(images?|imgs?|pictures|photos|files|data(set)?|jpe?g|png|dicom|raw)"
)
# What Kaggle's downloads and PACS unpack into.
PACKAGING = re.compile(r"archive( \(\d+\))?|kfold")
SITE = "site|hospital|centre|center|clinic|institution"
# Usual names of classes, which no site has.
DIAGNOSIS = re.compile(
    r"((no|non|not)[ _-]?)?(benign|malignant|(ab)?normal|healthy|diseased?|sick|ill|cancer|tumou?r|positive|negative"
    r"|controls?|melanoma|pneumonia|covid(-?19)?)"
)
# Classes may be numbered too, but there are then few of them, or each has many images.
MAX_NUMBERED_CLASSES, MAX_IMAGES_OF_PATIENT = 10, 30
# Top folders may be patients, whatever their names, if there are this many with few images, or very many.
MANY_FOLDERS, FEW_IMAGES, VERY_MANY_FOLDERS = 8, 100, 30


def folder_roles(images: dict[Folder, int], config: DataConfig, log: ReaderLog) -> dict[Folder, Roles]:
    """`images` counts each folder's images. A folder that does not fit the tree's layout gets no roles."""
    if config.levels:
        return _given_roles(images, config.levels)
    held_out = set[str]() if config.benchmark else held_out_names(config)
    if roles := _split_folders_as_domains(images, held_out):
        log.say("The top folders are domains, since data.target or data.validation_domains names one.")
        return roles
    roles = _inferred_roles(images, log)
    return _with_patient_folders(roles, images, held_out, log) if roles and infers_roles(config) else roles


def _given_roles(folders: Iterable[Folder], levels: str) -> dict[Folder, Roles]:
    roles = [role.strip().lower().replace("label", "class") for role in levels.strip("/").split("/")]
    for role in roles:
        if role not in ROLES:
            raise unknown("level in data.levels", role, ROLES)
    named = [role for role in roles if role != "*"]
    if "class" not in named or len(set(named)) < len(named):
        raise UserError(f"data.levels names the class, and each level once, as in domain/class. It is {levels!r}.")
    deep = [folder for folder in folders if len(folder) >= len(roles)]
    found = {folder: {role: (at, folder[at]) for at, role in enumerate(roles) if role != "*"} for folder in deep}
    if "split" in roles:
        at = roles.index("split")
        names = {folder[at] for folder in deep}
        splits = split_names(names)
        if others := sorted(names - set(splits)):
            raise UserError(f"By data.levels, {listing(others)} should be train, validation or test. Rename them.")
        for folder in deep:
            found[folder]["split"] = (at, splits[folder[at]].split)
    return found


def _split_folders_as_domains(images: dict[Folder, int], held_out: set[str]) -> dict[Folder, Roles]:
    """The roles in a `split/class` tree whose top folders are among the `held_out` domains. Empty for any other tree.

    Every top folder is then a domain. A validation or test folder that the config does not name keeps its split.
    """
    tops = {folder[0] for folder in images if folder}
    splits = split_names(tops)
    named = {name for name in splits if plain_domain(name) in held_out}
    if not named or len({each.split for each in splits.values()}) < 2:
        return {}
    if len(splits) < len(tops) and not has_pair(splits):
        return {}
    if any(len(folder) != 2 for folder in images):
        inferred = _inferred_roles(images, ReaderLog())
        if len(inferred) < len(images) or any(roles["class"][0] != 1 for roles in inferred.values()):
            return {}
    found = _given_roles(images, "domain/class")
    left = {name: each.split for name, each in splits.items() if name not in named}
    if set(left.values()) - {"train"}:
        for folder, roles in found.items():
            if folder[0] in left:
                roles["split"] = (0, left[folder[0]])
    return found


def _inferred_roles(images: dict[Folder, int], log: ReaderLog) -> dict[Folder, Roles]:
    """Takes out the folders that name splits or only wrap others. Most images decide: `domain/class` or `class`."""
    tree = _Tree(images)
    levels, splits = {}, {}
    for folder in images:
        levels[folder], splits[folder] = tree.levels(folder)
    depths: collections.Counter[int] = collections.Counter()
    for folder, count in images.items():
        depths[min(len(levels[folder]), 2)] += count
    depth = max(depths, key=lambda each: (depths[each], each))

    shifted = any(names and names[0][0] > 0 for names in levels.values())
    pairs = ((each[0][1], each[1][1]) for each in levels.values() if each[1:])
    if depth == 2 and shifted and _classes_are_disjoint(pairs):
        # Domains would share classes. These are classes with folders of their own, such as one for each patient.
        depth, fitting = 1, [folder for folder in images if levels[folder]]
    else:
        fitting = [folder for folder in images if depth and min(len(levels[folder]), 2) == depth]
    wrappers = set(tree.wrappers)
    if depth == 1 and not any(splits.values()) and wrappers and all(len(each) == 1 for each in wrappers):
        # The only folder above the classes is a domain.
        depth, wrappers = 2, set()
        levels = {folder: [(0, folder[0]), *names] for folder, names in levels.items()}

    found = {folder: dict(zip(("domain", "class")[-depth:], levels[folder], strict=False)) for folder in fitting}
    for folder, roles in found.items():
        if split := splits[folder]:
            roles["split"] = split
    if wrappers:
        log.say(f"Folders that only wrap others are passed through: {listing(sorted({at[-1] for at in wrappers}))}.")
    if depth == 2 and (unusual := sorted({each[-1] for each in wrappers if not _is_usual_wrapper(each)})):
        classes = listing(sorted({roles["class"][1] for roles in found.values()}))
        message = f"folder name(s) are taken to only wrap others ({listing(unusual)}), so the classes are {classes}."
        advice = "data.levels=*/domain/class skips the top folder, and data.levels=domain/class makes it the domain."
        log.count("folders_passed_through", unusual, message, advice, Outcome.FIXED)
    _report_splits(tree, found, log)
    return found


def _is_usual_wrapper(folder: Folder) -> bool:
    name = normalise_name(folder[-1])
    return bool(WRAPPER.fullmatch(name) or PACKAGING.fullmatch(name)) or name in map(normalise_name, folder[-2:-1])


def _classes_are_disjoint(pairs: Iterable[tuple[str, str]]) -> bool:
    """Whether there are several domains among these (domain, class) pairs, and no two have a class in common."""
    distinct = {(normalise_name(domain), normalise_name(label)) for domain, label in pairs}
    return len({domain for domain, _ in distinct}) > 1 and len({label for _, label in distinct}) == len(distinct)


class _Tree:
    def __init__(self, folders: Iterable[Folder]) -> None:
        self.children: dict[Folder, set[str]] = {}
        for folder in folders:
            for at, name in enumerate(folder):
                self.children.setdefault(folder[:at], set()).add(name)
        self.splits = {parent: self._split_children(parent) for parent in self.children}
        # By level, the names that have siblings, and so distinguish images. `train` may be a class.
        self.distinctive: dict[int, set[str]] = collections.defaultdict(set)
        self.lone: dict[int, set[str]] = collections.defaultdict(set)
        for parent, names in self.children.items():
            if not self.splits.get(parent):
                (self.distinctive if len(names) > 1 else self.lone)[len(parent)].update(map(normalise_name, names))
        self.all_distinctive = set[str]().union(*self.distinctive.values())
        self.wrappers: set[Folder] = set()

    def levels(self, folder: Folder) -> tuple[list[tuple[int, str]], tuple[int, str] | None]:
        """The levels that are left for a domain and a class, and the split if there is one."""
        kept: list[tuple[int, str]] = []
        split = None
        for at, name in enumerate(folder):
            if named := self.splits.get(folder[:at], {}).get(name) or self._lone_split(folder[: at + 1]):
                # A training folder may be split again.
                split = split if split and split[1] != "train" else (at, named.split)
                if named.rest:
                    kept.append((at, named.rest))
            elif len(kept) < 2 and self._is_wrapper(folder[: at + 1], bool(kept)):
                self.wrappers.add(folder[: at + 1])
            else:
                kept.append((at, name))
        return kept, split

    def _split_children(self, parent: Folder) -> dict[str, SplitName]:
        names = self.children[parent]
        named = split_names(names)
        if len(named) < len(names):
            if has_pair(named):
                splits = listing("/".join((*parent, name)) for name in sorted(named))
                raise UserError(
                    f"The folders {splits} are named for splits, but not {listing(sorted(names - set(named)))} beside "
                    "them. Move or rename those. If none is a split, set data.levels, as in domain/class."
                )
            return {}
        if len({found.split for found in named.values()}) == 1:
            return {}
        # `north_train` beside `south_train` is a level and a split at once.
        rests = {normalise_name(found.rest) for found in named.values()}
        if len(rests) > 1 and all(rests):
            return named
        return {name: found._replace(rest="") for name, found in named.items()}

    def _lone_split(self, folder: Folder) -> SplitName | None:
        named = len(self.children[folder[:-1]]) == 1 and split_name(folder[-1])
        if not named or normalise_name(folder[-1]) in self.distinctive[len(folder) - 1]:
            return None
        if named.rest and (len(folder) == 1 or folder not in self.children):
            return None
        return named._replace(rest="")

    def _is_wrapper(self, folder: Folder, below_a_level: bool) -> bool:
        at, name = len(folder) - 1, normalise_name(folder[-1])
        if len(self.children[folder[:-1]]) > 1:
            return False
        # An archive often unpacks into a folder of its own name.
        if at and name == normalise_name(folder[-2]) and not self.distinctive[at]:
            return True
        if name in self.all_distinctive:
            return False
        if WRAPPER.fullmatch(name):
            return True
        inside = set(map(normalise_name, self.children.get(folder, ())))
        if self.distinctive[at]:
            return bool(inside & self.distinctive[at])
        return bool(inside) and (below_a_level or len(self.lone[at]) == 1)


def _report_splits(tree: _Tree, found: dict[Folder, Roles], log: ReaderLog) -> None:
    for parent, named in tree.splits.items():
        merged = collections.Counter(named.values())
        message = "folders name the same split as another beside them, and are read as one with it."
        advice = "To keep them apart, list them in data.sources."
        affected = sorted("/".join((*parent, name)) for name, each in named.items() if merged[each] > 1)
        log.count("split_folders_merged", affected, message, advice, Outcome.FIXED)
    split_only = [roles for roles in found.values() if "split" in roles and "domain" not in roles]
    above = {roles["class"][1] for roles in split_only if roles["class"][0] <= roles["split"][0]}
    if above and all(re.search(f"(?<![a-z])({SITE})", name.lower()) for name in above):
        fix = "Add some, or give a table of labels. If these are the classes, set data.levels=class/split."
        raise UserError(f"The split folders of {listing(sorted(above))} have no class folders under them. {fix}")
    message = f"folder(s) are taken to be classes, since their split folders have none: {listing(sorted(above))}."
    advice = "If they are sites, list the images and their labels in a table."
    log.count("classes_above_splits", sorted(above), message, advice, Outcome.FIXED)


def _with_patient_folders(
    roles: dict[Folder, Roles], images: dict[Folder, int], held_out: set[str], log: ReaderLog
) -> dict[Folder, Roles]:
    """Fixes or questions roles that make patients the classes or domains. `held_out` are the domains a config names."""
    if not all("domain" in each for each in roles.values()):
        if _are_ids(classes := {each["class"][1] for each in roles.values()}):
            message = f"The class folders are named like patients, as in {min(classes)}."
            advice = f"Give a table of labels or, if these are the classes, set {levels_key(roles)}."
            log.ask("patients_as_classes", message, advice)
        return roles
    pairs = collections.Counter[tuple[str, str]]()
    for folder, each in roles.items():
        pairs[each["domain"][1], each["class"][1]] += images[folder]
    upper, lower = ({pair[at] for pair in pairs} for at in (0, 1))
    are_domains = bool(set(map(plain_domain, upper)) & held_out)
    small = statistics.median(pairs.values()) <= MAX_IMAGES_OF_PATIENT
    if _are_ids(upper) and not are_domains:
        return {folder: _without_domain(each) for folder, each in roles.items()}
    # In site/patient/class, the classes lie deeper still.
    classes_below = any(not re.search(r"\d", name) for name in map(folder_below, roles, roles.values()) if name)
    disjoint = _classes_are_disjoint(pairs)
    numbered = all(re.search(r"\d", name) for name in lower)
    many = numbered and small and len(lower) > MAX_NUMBERED_CLASSES
    if (_are_ids(lower) or (disjoint and many)) and len(upper) > 1 and not (classes_below or are_domains):
        return {folder: _without_domain(each) | {"class": each["domain"]} for folder, each in roles.items()}

    doubt = "no two domains then have a class in common" if disjoint else "their names suggest a class and a patient"
    diagnoses = any(DIAGNOSIS.fullmatch(normalise_name(name)) for name in upper)
    unshared = many and len(pairs) < 1.5 * len(lower)
    if classes_below and (_are_ids(lower) or (disjoint and many)):
        other = levels_key(roles, {"class": "group", "below": "class"}, below="below")
    elif disjoint or _are_ids(lower) or (not are_domains and (diagnoses or unshared or _may_be_ids(lower, small))):
        other = levels_key(roles, {"domain": "class", "class": "group"})
        other += f" (or {levels_key(roles, {'domain': 'class', 'class': '*'})}, if the second level is no patient)"
    elif not are_domains and (_may_be_ids(upper, True) or _are_many_for_domains(pairs)):
        other, doubt = levels_key(roles, {"domain": "group"}), f"the {len(upper):,} domains may be patients"
    else:
        if not are_domains and not any(re.search(SITE, name.lower()) for name in upper):
            _ask_about_top_folder(roles, log)
        return roles
    message = f"Folders such as {'/'.join(min(pairs))} would be read as a domain and its class, but {doubt}."
    advice = f"If there is a folder for each patient, set {other}; if they are domain and class, {levels_key(roles)}."
    log.ask("no_class_in_common" if disjoint else "levels_in_doubt", message, advice)
    return roles


def _ask_about_top_folder(roles: dict[Folder, Roles], log: ReaderLog) -> None:
    """`north/mole/left` may have one domain, or be wrapped in a meaningless folder."""
    folder, own = next(iter(roles.items()))
    tops = {folder[: each["domain"][0]] for folder, each in roles.items()}
    top = folder[: own["domain"][0]]
    if len(tops) == 1 and top and not (_is_usual_wrapper(top) or split_name(top[-1])):
        other = "/".join(["*"] * (len(top) - 1) + ["domain", "class"])
        message = f"In {'/'.join(folder)}, the class may be {own['class'][1]} or {own['domain'][1]}."
        advice = f"For the first, set {levels_key(roles)}; for the second, data.levels={shlex.quote(other)}."
        log.ask("levels_in_doubt", message, advice)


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


def _without_domain(roles: Roles) -> Roles:
    return {role: level for role, level in roles.items() if role != "domain"}


def _are_ids(names: Collection[str]) -> bool:
    return statistics.fmean(bool(PATIENT_IN_PATH.match(name) or PART_IN_PATH.match(name)) for name in names) > 0.5


def _are_many_for_domains(pairs: dict[tuple[str, str], int]) -> bool:
    sizes = collections.Counter[str]()
    for (domain, _), count in pairs.items():
        sizes[domain] += count
    return len(sizes) >= (MANY_FOLDERS if statistics.median(sizes.values()) <= FEW_IMAGES else VERY_MANY_FOLDERS)


def _may_be_ids(names: Collection[str], small: bool) -> bool:
    if all_numbers(names):
        return small and len(names) > MAX_NUMBERED_CLASSES
    return len(names) > 3 and statistics.fmean(bool(LIKELY_IN_PATH.fullmatch(name)) for name in names) > 0.5
