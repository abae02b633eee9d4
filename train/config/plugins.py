"""Classes from outside the project: from a file, an installed package, or the calling program."""

import hashlib
import inspect
import sys
import traceback
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.metadata import entry_points
from importlib.util import decode_source
from pathlib import Path
from types import ModuleType
from typing import Generic, TypeVar

from modekit.core.errors import InputError, listing, unknown
from modekit.train.config.settings import canonical_name

T = TypeVar("T")

_GIVEN = "python"
_FILE_PREFIX = "modekit_file_"


def short_name(name: str) -> str:
    """`FILE.py:Class` without the file's folder, which may change and is nobody else's business."""
    file, colon, member = canonical_name(name).rpartition(":")
    return Path(file).name + colon + member


@dataclass
class Plugins(Generic[T]):
    """The subclasses of `base` that a name may stand for. Each is imported only when asked for."""

    kind: str
    base: type
    entry_points: str
    _given: dict[str, type[T]] = field(default_factory=dict)

    def installed(self) -> list[str]:
        return sorted({name.lower() for name in entry_points(group=self.entry_points).names})

    def name_for(self, given: type[T]) -> str:
        name = f"{_GIVEN}:{getattr(given, '__name__', type(given).__name__)}"
        self._given[name] = self._checked(name, given)
        return name

    def find(self, name: str, others: Iterable[str] = ()) -> type[T]:
        """`others` are further names to offer, where this one is unknown."""
        name = canonical_name(name)
        if name in self._given:
            return self._given[name]
        file, _, member = name.rpartition(":")
        if file.lower().endswith(".py"):
            members = vars(_import(Path(file)))
            if member not in members:
                own = (k for k, v in members.items() if self._fits(v) and not inspect.isabstract(v))
                raise InputError(f"{file} has no class {member}. It has: {listing(own) or 'none'}.")
            return self._checked(name, members[member])
        if name.endswith(".py"):
            raise InputError(
                f"Name the {self.kind}'s class too, as in {name}:My{self.kind.title()}."
            )
        for point in entry_points(group=self.entry_points):
            if point.name.lower() == name:
                try:
                    return self._checked(name, point.load())
                except (ImportError, AttributeError) as error:
                    raise InputError(f"Cannot load the {self.kind} {name}: {error}.") from error
        raise unknown(self.kind, name, [*others, *self.installed(), "FILE.py:Class"])

    def _fits(self, found: object) -> bool:
        return isinstance(found, type) and issubclass(found, self.base)

    def _checked(self, name: str, found: type[T]) -> type[T]:
        if not self._fits(found):
            raise InputError(f"{name} is not a subclass of modekit.train.{self.base.__name__}.")
        if missing := getattr(found, "__abstractmethods__", None):
            raise InputError(f"{name} must define {listing(sorted(missing))}.")
        return found


def fingerprint(plugin: type) -> str | None:
    """A digest of the file that defines a class. A notebook's classes have none."""
    if plugin.__module__.startswith(_FILE_PREFIX):
        return plugin.__module__.removeprefix(_FILE_PREFIX)
    with suppress(OSError, TypeError, KeyError):
        return _digest(inspect.getsource(sys.modules[plugin.__module__]))
    return None


def _digest(source: str) -> str:
    return hashlib.sha256(source.encode()).hexdigest()[:16]


def _import(path: Path) -> ModuleType:
    """The module is named by its digest, so an edited file is another module."""
    try:
        source = decode_source(path.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except (SyntaxError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from error
    name = _FILE_PREFIX + _digest(source)
    if name not in sys.modules:
        if (folder := str(path.resolve().parent)) not in sys.path:
            sys.path.append(folder)  # for the modules beside it
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(path)
        try:
            exec(compile(source, path, "exec"), vars(module))
        except Exception as error:  # the user's code may raise anything
            del sys.modules[name]
            frames = traceback.extract_tb(error.__traceback__)
            lines = [f", line {frame.lineno}" for frame in frames if frame.filename == str(path)]
            where = f"{path}{lines[-1] if lines else ''}"
            raise InputError(f"Cannot import {where}: {type(error).__name__}: {error}") from error
    return sys.modules[name]
