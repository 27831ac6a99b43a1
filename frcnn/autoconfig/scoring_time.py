"""How much of a time budget scoring may take."""

import math

from frcnn.config import Config

MIN_SCORED = 100  # this many images or tiles are always scored, since fewer give a very noisy score


def scoring_allowance(config: Config) -> float:
    """Return the seconds that all scorings of a run may take together. Without a budget, it is infinite."""
    if not config.train.minutes or config.eval.time_share is None:
        return math.inf
    return 60 * config.train.minutes * config.eval.time_share


def fixed_scorings(config: Config) -> int:
    """Return how many scorings always happen: the final one, and the earlier model's when fine-tuning."""
    return 2 if config.train.init_from else 1


def scoring_limit(config: Config) -> float:
    """Return the seconds that one scoring may take."""
    return scoring_allowance(config) / fixed_scorings(config)


def scored_share(config: Config, seconds: float, images: int) -> float:
    """Return the share of a split that will be scored, if all of its `images` or tiles take `seconds`."""
    return min(1, max(scoring_limit(config) / seconds, MIN_SCORED / images))
