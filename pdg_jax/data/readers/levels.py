"""Which level of a folder tree is the domain, the split, the class and the group."""

import collections
import re
from collections.abc import Iterable

from pdg_jax.data.findings import Outcome, counted
from pdg_jax.data.manifest import ReaderLog, normalise_name, plain_domain
from pdg_jax.data.readers.split_names import SplitName, has_pair, split_name, split_names
from pdg_jax.errors import listing, require, unknown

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
SET_LEVELS = "set data.levels, as in domain/class or split/class/group"


def given_roles(folders: Iterable[Folder], levels: str) -> dict[Folder, Roles]:
    """By `data.levels`. A folder that is not deep enough gets no role."""
    roles = [role.strip().lower().replace("label", "class") for role in levels.strip("/").split("/")]
    for role in roles:
        if role not in ROLES:
            raise unknown("level in data.levels", role, ROLES)
    named = [role for role in roles if role != "*"]
    require(
        "class" in named and len(set(named)) == len(named),
        f"data.levels names the class, and each level once, as in domain/class/group. It is {levels!r}.",
    )
    deep = [folder for folder in folders if len(folder) >= len(roles)]
    found = {folder: {role: (at, folder[at]) for at, role in enumerate(roles) if role != "*"} for folder in deep}
    if "split" in roles:
        at = roles.index("split")
        names = {folder[at] for folder in deep}
        splits = split_names(names)
        others = sorted(names - set(splits))
        require(
            not others, f"By data.levels, {listing(others)} should be train, validation or test. Rename or move them."
        )
        for folder in deep:
            found[folder]["split"] = (at, splits[folder[at]].split)
    return found


def split_folders_as_domains(images: dict[Folder, int], held_out: set[str]) -> dict[Folder, Roles]:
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
        inferred = inferred_roles(images, ReaderLog())
        if len(inferred) < len(images) or any(roles["class"][0] != 1 for roles in inferred.values()):
            return {}
    found = given_roles(images, "domain/class")
    left = {name: each.split for name, each in splits.items() if name not in named}
    if set(left.values()) - {"train"}:
        for folder, roles in found.items():
            if folder[0] in left:
                roles["split"] = (0, left[folder[0]])
    return found


def inferred_roles(images: dict[Folder, int], log: ReaderLog) -> dict[Folder, Roles]:
    """Takes out the folders that name splits and those that only wrap others. The rest are `domain/class` or `class`.

    `images` counts each folder's images, since the depth of most decides. A folder of another depth gets no role.
    """
    tree = _Tree(images)
    levels, splits = {}, {}
    for folder in images:
        levels[folder], splits[folder] = tree.levels(folder)
    depths: collections.Counter[int] = collections.Counter()
    for folder, count in images.items():
        depths[min(len(levels[folder]), 2)] += count
    depth = max(depths, key=lambda each: (depths[each], each))

    shifted = any(names and names[0][0] > 0 for names in levels.values())
    if (
        depth == 2
        and shifted
        and classes_are_disjoint((each[0][1], each[1][1]) for each in levels.values() if each[1:])
    ):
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
    unusual = {each[-1] for each in wrappers if not is_usual_wrapper(each)}
    log.findings += counted(
        "folders_passed_through",
        sorted(unusual) if depth == 2 else [],
        f"folder name(s) are taken to only wrap others ({listing(sorted(unusual))}), so the classes are "
        f"{listing(sorted({roles['class'][1] for roles in found.values()}))}.",
        "Say which levels are meant with data.levels, where * skips one: */domain/class passes through the top "
        "folder, and domain/class makes it the domain.",
        Outcome.FIXED,
    )
    _report_splits(tree, found, log)
    return found


def is_usual_wrapper(folder: Folder) -> bool:
    name = normalise_name(folder[-1])
    return bool(WRAPPER.fullmatch(name) or PACKAGING.fullmatch(name)) or name in map(normalise_name, folder[-2:-1])


def classes_are_disjoint(pairs: Iterable[tuple[str, str]]) -> bool:
    """Whether there are several domains among these (domain, class) pairs, and no two have a class in common."""
    distinct = {(normalise_name(domain), normalise_name(label)) for domain, label in pairs}
    return len({domain for domain, _ in distinct}) > 1 and len({label for _, label in distinct}) == len(distinct)


class _Tree:
    def __init__(self, folders: Iterable[Folder]) -> None:
        self.children: dict[Folder, set[str]] = {}
        for folder in folders:
            for at, name in enumerate(folder):
                self.children.setdefault(folder[:at], set()).add(name)
        self.splits = {
            parent: self._split_children(parent) for parent, names in self.children.items() if len(names) > 1
        }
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
            require(
                not has_pair(named),
                f"The folders {listing('/'.join((*parent, name)) for name in sorted(named))} are named for splits, but "
                f"not {listing(sorted(names - set(named)))} beside them. Move or rename those. If none is a split, "
                f"{SET_LEVELS}.",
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
        log.findings += counted(
            "split_folders_merged",
            sorted("/".join((*parent, name)) for name, each in named.items() if merged[each] > 1),
            "folders name the same split as another beside them, and are read as one with it.",
            "To keep them apart, list them in data.sources.",
            Outcome.FIXED,
        )
    above = {
        roles["class"][1]
        for roles in found.values()
        if "split" in roles and "domain" not in roles and roles["class"][0] <= roles["split"][0]
    }
    require(
        not above or not all(re.search(f"(?<![a-z])({SITE})", name.lower()) for name in above),
        f"The split folders of {listing(sorted(above))} have no class folders under them. Sort the images into class "
        "folders, or list them in a table. If these are the classes, set data.levels=class/split.",
    )
    log.findings += counted(
        "classes_above_splits",
        sorted(above),
        f"folder(s) are taken to be classes, since their split folders have none: {listing(sorted(above))}.",
        "If they are sites, list the images and their labels in a table.",
        Outcome.FIXED,
    )
