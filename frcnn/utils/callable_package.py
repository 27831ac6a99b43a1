"""Letting one name serve as both a function and a package.

`frcnn.export(run)` calls a function, and `import frcnn.export.graph` imports from a package. Python keeps
only one object under the name `frcnn.export`, so that object has to do both.
"""

from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import Any


class _CallablePackage(ModuleType):
    __wrapped__: Callable[..., Any]  # `inspect.signature` follows this attribute

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self.__wrapped__(*arguments, **options)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the package by its name, so that it can be sent to another process as a function can."""
        return import_module, (self.__name__,)


def callable_package(name: str, function: Callable[..., Any]) -> ModuleType:
    """Import the package `name`, and make calling the package call `function`."""
    package = import_module(name)
    package.__class__ = _CallablePackage
    vars(package).update(__wrapped__=function, __doc__=function.__doc__)
    return package
