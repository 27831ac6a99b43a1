"""Deciding whether the label files that `predict --format` wrote are read as labels."""

from collections import defaultdict
from collections.abc import Collection, Mapping

from frcnn.data.discovery.folder import Folder, is_within, name, parent
from frcnn.data.formats.class_lists import is_class_list
from frcnn.data.formats.table import LABEL_SUFFIXES, kind_of
from frcnn.data.problems import Problem, counted
from frcnn.utils.outputs import RANKING

NOT_LABELS = (RANKING, "classes.txt", "data.yaml", "label_config.xml")


def settle_predictions(folder: Folder, predicted: Mapping[str, bool], named: Collection[str]) -> Folder:
    """Return the folder with the uncorrected predictions hidden.

    `predicted` says of each pre-label file whether it is unchanged. A corrected file is always read.
    Unchanged files are read only if their folder is among the `named` datasets, and holds no labels of the
    user's own.
    """
    homes = sorted((parent(path) for path in predicted if name(path) == RANKING), key=len, reverse=True)
    by_home = defaultdict(list)
    for path in filter(predicted.__contains__, folder.paths):
        by_home[next((home for home in homes if is_within(path, home)), parent(path))].append(path)

    hidden = set()
    for home, files in by_home.items():
        unchanged = [path for path in files if predicted[path]]
        others = (
            path for path in folder.files(*LABEL_SUFFIXES) if is_within(path, home) and path not in predicted
        )
        if home in named and not any(map(kind_of, others)):
            action = "They are used as labels, because their folder was given as the dataset."
        else:
            action = (
                "Only corrected files are used. To use all of them, keep the pre-labels in a folder of "
                "their own, and add that folder to data.root."
            )
            hidden |= {path for path in unchanged if unchanged == files or not is_class_list(path)}
            folder.prelabelled |= {image for image in folder.images if is_within(image, home)}
        if count := sum(name(path) not in NOT_LABELS for path in unchanged):
            cause = f"has {counted(count, 'file')} of uncorrected predictions"
            folder.notes.append(Problem(home, cause, action))
    return folder.without(hidden)
