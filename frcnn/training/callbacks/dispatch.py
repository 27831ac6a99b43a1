"""Checking a user's callbacks, and calling all callbacks."""

import inspect
import re
from collections.abc import Iterable, Sequence
from typing import Literal, get_args

from frcnn.training.callbacks.events import Event
from frcnn.utils.errors import UserError, did_you_mean

Hook = Literal["on_step", "on_validation", "on_end"]
HOOKS: tuple[str, ...] = get_args(Hook)


class CallbackFailed(Exception):
    """Wraps an error from a user's callback, so that it is not mistaken for an error of the training."""

    def __init__(self, error: Exception) -> None:
        super().__init__(error)
        self.error = error


def check_callbacks(callbacks: Iterable[object]) -> list[object]:
    """Return the callbacks as a list. Raise a `UserError` if one would never be called, or cannot be."""
    if isinstance(callbacks, str | dict) or not isinstance(callbacks, Iterable):
        raise UserError("callbacks must be a list of objects, as in callbacks=[MyCallback()].")
    checked = list(callbacks)
    for callback in checked:
        _check(callback)
    return checked


def dispatch(hook: Hook, event: Event, users: Sequence[object], built_in: Sequence[object]) -> bool:
    """Call one method of every callback that has it, and return whether a callback asked to stop.

    The user's callbacks are called first, so that the built-in ones log and save a step that stops the run.
    """
    try:
        _call(hook, event, users)
    except Exception as error:
        raise CallbackFailed(error) from error
    _call(hook, event, built_in)
    return event.should_stop


def _call(hook: Hook, event: Event, callbacks: Sequence[object]) -> None:
    for callback in callbacks:
        if hasattr(callback, hook):
            getattr(callback, hook)(event)


def _check(callback: object) -> None:
    name = getattr(callback, "__name__", type(callback).__name__)
    known = f"A callback is an object with any of the methods {', '.join(HOOKS)}."
    for method in dir(callback):
        if (
            re.match("on[_A-Z]|on(step|val|end)", method)
            and method not in HOOKS
            and callable(getattr(callback, method))
        ):
            raise UserError(
                f"The callback {name} has {method}, which frcnn never calls."
                f"{did_you_mean(method, HOOKS)} {known}"
            )
    hooks = [hook for hook in HOOKS if hasattr(callback, hook)]
    if not hooks:
        raise UserError(f"The callback {name} would never be called. {known}")
    for hook in hooks:
        if not _takes_one_argument(getattr(callback, hook)):
            fix = (
                f"Pass {name}(), not the class"
                if isinstance(callback, type)
                else f"Write {hook}(self, event)"
            )
            raise UserError(f"{name}.{hook} cannot be called with an event as its only argument. {fix}.")


def _takes_one_argument(method: object) -> bool:
    if not callable(method) or inspect.iscoroutinefunction(method):
        return False
    try:
        inspect.signature(method).bind(None)
    except TypeError:
        return False
    except ValueError:  # some built-in functions have no signature to inspect
        pass
    return True
