"""Checks for data that was labelled in several jobs, where each job may have covered other classes.

A job is one label file that labels many images, or else one folder of label files.
"""

import hashlib
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from frcnn.data.discovery.files import checksum
from frcnn.data.discovery.folder import Folder, ancestors, common_folder
from frcnn.data.discovery.roles import role
from frcnn.data.problems import Problem, counted
from frcnn.data.records import Record
from frcnn.structures.instances import Instances

MAX_SHOWN = 4  # datasets, and classes of each, that one message lists


class JobRecord(NamedTuple):
    job: str  # the path of the label file, or that of the label folder with a slash at its end
    record: Record


def merge_copies(labelled: Sequence[JobRecord], folder: Folder, problems: list[Problem]) -> list[JobRecord]:
    """Return a split's records, with the copies of an image merged if jobs labelled them for other classes.

    Otherwise each copy would teach the objects of the other job as background.
    """
    job_classes = _classes_by(labelled, lambda job: job)
    records = {index: each.record for index, each in enumerate(labelled)}
    if len(set(job_classes.values())) < 2 and len(folder.roots) < 2:
        return list(labelled)
    for group in _identical_files(records):
        first, *others = copies = [records[index] for index in group]
        jobs = {labelled[index].job for index in group}
        cause = f"is the same file as {folder.relative(str(first.path))}"
        if disagree := _counts_differ(copies):
            cause += ", but has another number of objects of the same class"
        merges = len({job_classes[job] for job in jobs}) > 1 and len(set(map(_classes_of, copies))) > 1
        if merges and disagree:
            action = "Only one of the labellings can be right. Remove the copy whose labels are out of date."
        elif merges:
            records[group[0]] = replace(first, objects=_union(copies))
            for index in group[1:]:
                del records[index]
            action = "The copies were merged into one image, which has the classes of all of them."
        elif len(jobs) > 1 and len(folder.roots) > 1:
            action = "Each copy is used with its own labels. Remove any copy whose labels are out of date."
        else:
            continue
        problems += [Problem(str(other.path), cause, action, fatal=merges and disagree) for other in others]
    return [JobRecord(labelled[index].job, record) for index, record in records.items()]


def unshared_classes(
    labelled: Sequence[JobRecord], classes: Sequence[str], folder: Folder
) -> Iterator[Problem]:
    """Yield a problem if one dataset labels a class that another dataset does not.

    The datasets are those in `folder.roots`. The subfolders of a single dataset are compared too. They are
    often single videos or sites, so they are reported only if their classes do not overlap.
    """
    names = {root: name for name, root in folder.roots.items()}
    top = common_folder({each.job for each in labelled})

    def dataset_of(job: str) -> str:
        if len(names) > 1:
            return next(filter(None, map(names.get, ancestors(job))), "")
        part = job.removeprefix(f"{top}/").partition("/")[0]
        return "" if role(part.rpartition(".")[0] or part) or folder.role_of(f"{top}/{part}/") else part

    found = {name: own for name, own in _classes_by(labelled, dataset_of).items() if name and own}
    distinct = set(found.values())
    every = frozenset().union(*distinct)
    if len(distinct) < 2 or (len(names) == 1 and sum(map(len, distinct)) > len(every)):
        return
    missing = {name: [repr(classes[label]) for label in sorted(every - own)] for name, own in found.items()}
    lacks = [f"'{name}' has no {_some(own, ' or ', 'other class')}" for name, own in missing.items() if own]
    action = "Where such objects are visible, they count as background. Label them, or set data.drop."
    yield Problem(" + ".join(folder.roots), _some(lacks, "; ", "other dataset"), action)


def _some(items: list[str], separator: str, noun: str) -> str:
    """Join the first few items, and count the rest."""
    rest = len(items[MAX_SHOWN:])
    return separator.join(items[:MAX_SHOWN]) + (f" (and {counted(rest, noun)})" if rest else "")


def _classes_of(record: Record) -> frozenset[int]:
    return frozenset(record.objects.labels.tolist())


def _counts_differ(copies: Sequence[Record]) -> bool:
    """Return whether two copies of an image label the same class, with different numbers of objects."""
    counts = {count for copy in copies for count in Counter(copy.objects.labels.tolist()).items()}
    return len(counts) > len(dict(counts))


def _classes_by(labelled: Sequence[JobRecord], group_of: Callable[[str], str]) -> dict[str, frozenset[int]]:
    """Return the classes that have objects in each group of jobs."""
    groups = {job: group_of(job) for job in dict.fromkeys(each.job for each in labelled)}
    found: dict[str, set[int]] = defaultdict(set)
    for each in labelled:
        found[groups[each.job]].update(each.record.objects.labels.tolist())
    return {name: frozenset(own) for name, own in found.items()}


def _identical_files(records: dict[int, Record]) -> list[list[int]]:
    """Return the groups of records whose files have the same bytes. The cheaper tests run first."""
    tests: list[Callable[[str], Hashable]] = [
        lambda path: Path(path).stat().st_size,
        checksum,
        lambda path: hashlib.sha256(Path(path).read_bytes()).digest(),
    ]
    groups = [[index for index, record in records.items() if record.path and os.access(record.path, os.R_OK)]]
    for test in tests:
        alike = defaultdict(list)
        for index in (index for group in groups for index in group):
            alike[test(str(records[index].path))].append(index)
        groups = [group for group in alike.values() if len(group) > 1]
    return groups


def _union(copies: Sequence[Record]) -> Instances:
    """Return the objects of all copies. A class that several copies have is taken from the first of them."""
    parts: list[Instances] = []
    taken: set[int] = set()
    for copy in copies:
        parts.append(copy.objects[~np.isin(copy.objects.labels, list(taken))])
        taken |= _classes_of(copy)
    return Instances.concatenate(parts)
