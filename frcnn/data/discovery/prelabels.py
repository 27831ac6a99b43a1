"""When the label files that `predict --format` wrote count as labels."""

from collections import defaultdict
from collections.abc import Collection, Mapping

from frcnn.data.discovery.folder import Folder, is_within, name, parent
from frcnn.data.formats.class_lists import is_class_list
from frcnn.data.formats.table import LABEL_SUFFIXES, kind_of
from frcnn.data.problems import Problem
from frcnn.utils.outputs import RANKING

NOT_LABELS = (RANKING, "classes.txt", "data.yaml", "label_config.xml")


def settle_predictions(folder: Folder, predicted: Mapping[str, bool], named: Collection[str]) -> Folder:
    """`predicted` says of each such file whether it is unchanged. One that was corrected always counts.

    The others count only if their folder is `named` as a dataset, and has no label files of the user's own.
    """
    homes = sorted((parent(path) for path in predicted if name(path) == RANKING), key=len, reverse=True)
    by_home = defaultdict(list)
    for path in filter(predicted.__contains__, folder.paths):
        by_home[next((home for home in homes if is_within(path, home)), parent(path))].append(path)

    hidden, images, notes = set(), set(), []
    for home, files in by_home.items():
        unchanged = [path for path in files if predicted[path]]
        others = (
            path for path in folder.files(*LABEL_SUFFIXES) if is_within(path, home) and path not in predicted
        )
        if home in named and not any(map(kind_of, others)):
            action = "They are used as labels, as their folder was named as the dataset."
        else:
            action = (
                "Not used. Corrected files are. To use all, name a folder of only pre-labels in data.root."
            )
            hidden |= {path for path in unchanged if unchanged == files or not is_class_list(path)}
            images |= {image for image in folder.images if is_within(image, home)}
        if count := sum(name(path) not in NOT_LABELS for path in unchanged):
            notes.append(
                Problem(home, f"has {count} file{'s' * (count > 1)} of uncorrected predictions", action)
            )
    folder = folder.part(folder.root, without=hidden) if hidden else folder
    folder.prelabelled, folder.notes = images, notes
    return folder
