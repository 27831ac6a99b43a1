"""The former home of these functions. It is deleted once nothing imports it."""

from collections.abc import Sequence

from frcnn.autoconfig.fitting import _with_anchors_for
from frcnn.autoconfig.limits import most_objects, with_bags_and_limits, with_limits_for
from frcnn.config import Config
from frcnn.data.records import Record

__all__ = ["most_objects", "with_anchors_for", "with_bags_for", "with_limits_for"]
with_anchors_for = _with_anchors_for


def with_bags_for(config: Config, records: Sequence[Record]) -> tuple[Config, str]:
    return with_bags_and_limits(config, records), ""
