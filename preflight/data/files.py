"""Finds the files behind each source of data, and shares a fixed budget of reading among them."""

import glob
import itertools
import os
import re
from pathlib import Path

from preflight.core.text import MiB, closest, listing, quote
from preflight.data.sample import builder_of, read_sample
from preflight.facts.inputs import Data, DataSource, Sample
from preflight.facts.model import Damage
from preflight.facts.request import Environ
from preflight.model.headers import absence

MOST_FILES = 16
MOST_BYTES = MiB  # of all files together, as are the rows
MOST_ROWS = 8000
MOST_ENTRIES = 2000  # that are listed of a folder or a pattern
# How `datasets` tells a repository's splits by the names of files and folders [data_files.py SPLIT_KEYWORDS].
SPLIT_WORDS = {
    "train": "train|training",
    "validation": "validation|valid|dev|val",
    "test": "test|testing|eval|evaluation",
}
NO_DATA = ("dataset_info.json", "dataset_infos.json", "config.json", "dataset_dict.json", "dummy_data.zip")
RELATIVE_PATHS = "A relative path counts from the folder that you launch in."


class NoData(Exception):
    """A source names nothing that its loader would take."""

    def __init__(self, damage: Damage, advice: str, certain: bool = True) -> None:
        super().__init__(damage.detail)
        self.sample = Sample(damage.path, fault=damage, advice=advice)
        self.certain = certain


def read_data(sources: tuple[DataSource, ...], environ: Environ, *, one_type: bool, finite: bool) -> Data:
    """Sample the sources' files. `one_type` and `finite` are as in `read_sample`."""
    samples = []
    by_source = []
    for source in sources:
        try:
            paths = _files_of(source, environ)
        except NoData as lack:
            if not source.may_be_absent:
                samples.append((source._replace(certain=source.certain and lack.certain), lack.sample))
            continue
        by_source.append([(source, path) for path in paths])
    # Each source's first file comes before any source's second.
    files = [file for turn in itertools.zip_longest(*by_source) for file in turn if file]
    chosen = files[:MOST_FILES]
    for source, path in chosen:
        most_bytes, most_rows = MOST_BYTES // len(chosen), MOST_ROWS // len(chosen)
        sample = read_sample(path, source, most_bytes, most_rows, one_type=one_type, finite=finite)
        is_empty = sample.fault is not None and sample.fault.detail in ("is empty", "has no rows")
        if is_empty and (len(files) > 1 or source.loader.startswith("json.")):  # the job may do with the others
            source = source._replace(certain=False)
        samples.append((source, sample))
    return _with_later_columns(Data(tuple(samples), len(files) - len(chosen)))


def _with_later_columns(data: Data) -> Data:
    """Read on in a JSON file whose start lacks a column that the job needs, or that another file of its load has."""
    sought: dict[Path, set[str]] = {}
    for source, sample in data.samples:
        leader = data.leader_of(source)
        if leader is None or not leader.may_have_more or source.loader.startswith("json."):
            continue
        present = set(leader.columns or ())
        wanted = set(sample.columns or ())
        for need in source.columns:
            if not need.in_every_row and not need.is_met_by(present):
                wanted.update(*need.choices)
        if wanted - present:
            sought.setdefault(leader.path, set()).update(wanted - present)
    if not sought:
        return data
    from preflight.data.later_columns import read_on

    samples = []
    for source, sample in data.samples:
        if sample.may_have_more and sample.path in sought:
            sample = read_on(sample, sought[sample.path])
        samples.append((source, sample))
    return data._replace(samples=tuple(samples))


def _files_of(source: DataSource, environ: Environ) -> list[Path]:
    """List a source's regular files; none for what is remote or laid out in a way that we don't follow."""
    if "://" in source.name or "::" in source.name or "\0" in source.name:
        return []
    path = environ.path(environ.expand_user(source.name))
    if source.loader == "repository":
        return _repository(source, path)
    if os.path.exists(path):
        return [path] if os.path.isfile(path) else []
    if set(source.name).isdisjoint("*?["):
        raise _absent(path)
    matches = itertools.islice(
        glob.iglob(environ.expand_user(source.name), root_dir=environ.cwd, recursive=True), MOST_ENTRIES
    )
    paths = sorted(environ.path(name) for name in matches)
    if not paths and "**" not in source.name:
        raise NoData(Damage("absent", path, "matches no file"), f"Correct the pattern. {RELATIVE_PATHS}")
    return [each for each in paths if os.path.isfile(each) and each.name not in (*NO_DATA, "README.md")]


def _absent(path: Path, certain: bool = True) -> NoData:
    advice = f"Correct the path. {RELATIVE_PATHS}"
    try:
        with os.scandir(path.parent) as entries:
            near = closest(path.name, [entry.name for entry in itertools.islice(entries, MOST_ENTRIES)], 0.8)
    except OSError:
        near = None
    if near and near != path.name:
        advice = f"Did you mean this?\n  {quote(path.parent / near)}"
    return NoData(absence(path), advice, certain)


def _repository(source: DataSource, path: Path) -> list[Path]:
    """List the files of one split of load_dataset(NAME)."""
    name = source.name
    if os.path.isfile(path) and builder_of(path) != "other":
        advice = (
            "load_dataset takes a folder or a name on the Hub here. Put the file in a folder of its own, and name that."
        )
        raise NoData(Damage("corrupt", path, "is a file, not a folder"), advice)
    if not os.path.exists(path):
        if name.startswith(("/", "./", "../", "~")) or name.count("/") > 1:
            raise _absent(path)
        if name.startswith(("data/", "datasets/")) and os.path.isdir(path.parent):  # or else an owner on the Hub
            raise _absent(path, certain=False)
    if not os.path.isdir(path):
        return []

    names = _listing(path)
    if names is None or "README.md" in names or any(each.endswith(".py") for each in names):  # these may say more
        return []
    if "state.json" in names:
        advice = "load_dataset refuses such a folder. Use load_from_disk, or export the rows with to_json."
        raise NoData(Damage("corrupt", path, "was written by save_to_disk"), advice)
    if not names:
        raise NoData(Damage("absent", path, "holds no files"), "Put the data there, or name another folder.")
    names = [each for each in names if os.path.basename(each) not in NO_DATA]
    builders = {builder_of(Path(each)) for each in names}
    if len(builders) != 1 or "other" in builders or source.split not in SPLIT_WORDS:
        return []
    return [path / each for each in _of_split(names, source.split, path)]


def _of_split(names: list[str], split: str, folder: Path) -> list[str]:
    """Pick a split's files. Folders that are named for splits overrule files that are."""
    for parts in ([os.path.dirname(name) + "/" for name in names], [os.path.basename(name) for name in names]):
        splits = {}
        for each, words in SPLIT_WORDS.items():
            pattern = re.compile(rf"(^|[-._ 0-9/])({words})[-._ 0-9/]")
            if matching := [name for name, part in zip(names, parts, strict=True) if pattern.search(part)]:
                splits[each] = matching
        if splits:
            break
    else:
        splits = {"train": names}
    if split in splits:
        return splits[split]
    advice = f"It has only {listing(splits)}. A file belongs to the split that its name holds, as {split}.jsonl does."
    raise NoData(Damage("missing", folder, f"has no {split} split"), advice)


def _listing(folder: Path) -> list[str] | None:
    """List the files below a folder that are not hidden; None where there are too many, or some can't be listed."""
    names = []
    pending = [folder]
    seen = 0
    while pending:
        try:
            with os.scandir(pending.pop()) as entries:
                for entry in entries:
                    seen += 1
                    if seen > MOST_ENTRIES:
                        return None
                    if entry.name.startswith(".") or (entry.name.startswith("__") and entry.is_dir()):
                        continue
                    if entry.is_dir():
                        pending.append(Path(entry.path))
                    elif entry.is_file():
                        names.append(os.path.relpath(entry.path, folder))
        except OSError:
            return None
    return sorted(names)
