"""Masks and overlays, which lie with the images and are no examples of a class."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from modekit.core.data.dataset import Problem
from modekit.core.data.names import is_container, words
from modekit.core.data.walk import Folder
from modekit.core.errors import listing

_KIND = r"(?:mask|overlay|seg|segmentation|gt|ground[-_ ]?truth|annotation|label)s?"
_HINT = re.compile(r"mask|overlay|seg|gt|truth|annotation|label")
_FOLDER = re.compile(rf"(?:(.+?)[-_ ]*)??{_KIND}")
_AFFIX = re.compile(rf"[-_ .]+{_KIND}(?:[-_ ]?\d+)?$|^{_KIND}[-_ ]+")
_IMAGE_AFFIX = re.compile(r"[-_ .]+(?:image|img)$|^(?:image|img)[-_ ]+")

_Parts = tuple[str, ...]


def without_masks(root: Path, folders: Sequence[Folder], problems: list[Problem]) -> list[Folder]:
    """A mask is known by its name or its folder's, together with the image that it belongs to.

    So classes called `mask` and `no_mask` stay.
    """
    homes: dict[_Parts, list[Folder]] = {}
    for folder in folders:
        if folder.images and not any(map(_mask_folder, folder.parts)):
            homes.setdefault(_plain(folder.parts), []).append(folder)
    kept, masks = [], list[str]()
    for folder in folders:
        own = set(folder.images if _holds_masks(folder, homes) else _beside(folder.images))
        masks += map(folder.file, sorted(own))
        images = [name for name in folder.images if name not in own] if own else folder.images
        kept.append(replace(folder, images=images))
    if masks:
        message = f"{len(masks)} masks or overlays of other images; left out: {listing(masks, 3)}"
        problems.append(Problem("mask", str(root), message))
    return kept


def _stem(name: str) -> str:
    return name.rpartition(".")[0].lower()


def _subject(name: str) -> str:
    """What `a.png`, `a_img.png` and `a_mask.png` share."""
    return _IMAGE_AFFIX.sub("", _AFFIX.sub("", _stem(name)))


def _beside(names: list[str]) -> list[str]:
    if not _HINT.search("/".join(names).lower()):
        return []
    marked = {name for name in names if _AFFIX.search(_stem(name))}
    plain = {_subject(name) for name in names if name not in marked}
    return [name for name in marked if _subject(name) in plain]


def _mask_folder(name: str) -> re.Match[str] | None:
    """`masks` or `cat_masks`, with what comes first. `no_mask` may well be a class."""
    match = _FOLDER.fullmatch(name.lower())
    if match and match[1] and (name.lower().endswith("mask") or len(words(name)) < 2):
        return None
    return match


def _plain(parts: _Parts) -> _Parts:
    """What `cat`, `images/cat`, `cat/masks` and `cat_masks` share."""
    names = ((match[1] or "") if (match := _mask_folder(name)) else name for name in parts)
    return tuple(name.lower() for name in names if name and not is_container(name))


def _holds_masks(folder: Folder, homes: dict[_Parts, list[Folder]]) -> bool:
    if not folder.images or not any(map(_mask_folder, folder.parts)):
        return False
    others = homes.get(_plain(folder.parts), [])
    if any(other.parts == (*folder.parts[:-1], "images") for other in others):
        return True
    subjects = {_subject(name) for other in others for name in other.images}
    return 2 * sum(_subject(name) in subjects for name in folder.images) > len(folder.images)
