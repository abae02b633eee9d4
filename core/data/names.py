"""What the names of folders, files and classes mean."""

import re
import unicodedata
from enum import IntFlag
from functools import lru_cache


class Split(IntFlag):
    """The official splits that an image is in. PACS lists an image in two."""

    NONE = 0
    TRAIN = 1
    VALIDATION = 2
    TEST = 4

    def __str__(self) -> str:
        return (self.name or "").lower() if self else ""


SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), Split.TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "crossval"), Split.VALIDATION),
    **dict.fromkeys(("test", "testing"), Split.TEST),
}
_SPLIT_WORDS = SPLIT_NAMES | dict.fromkeys(("dev", "eval", "evaluation"), Split.VALIDATION)
_CONTAINER_WORDS = {
    *("image", "images", "img", "imgs", "photos", "pictures", "pics", "frames", "files", "scans"),
    *("data", "dataset", "set", "batch", "part", "chunk", "shard", "fold", "folder", "new", "all"),
    *("jpg", "jpeg", "png", "tif", "tiff", "rgb", "raw", "original", "originals", "resized"),
    *("masks", "labels", "annotations", "thumbnails", "plots", "figures", "outputs", "results"),
    *("unlabeled", "unlabelled", "unsorted", "upload", "uploads", "export", "backup", "dcim"),
}
ALSO_CLASSES = {"new", "raw", "original"}  # beside used, cooked and fake
GROUP_WORDS = (  # the widest first
    *("patient", "subject", "participant", "person", "animal", "case", "lesion", "specimen"),
    *("study", "slide", "video", "vid", "clip", "sequence", "seq", "burst"),
)
_SITE = re.compile(
    r"(site|domain|hospital|clinic|lab|cent(er|re)|cam(era)?|scanner|device|location|source"
    rf"|factory|line|lot|run|session|{'|'.join(GROUP_WORDS)})([\W_]+\w|[\W_]*\d+)"
)
_NUMBER = re.compile(r"-?\d{1,15}(\.0+|(\.\d+)?e\+\d\d)")
_DATE = re.compile(r"(19|20)\d\d([-_.]?[01]\d)?([-_.]?[0-3]\d)?")


def text_key(name: str) -> str:
    """What `Dog` and `dog` share, and composed and decomposed accents."""
    return unicodedata.normalize("NFC", name).strip().casefold()


@lru_cache(maxsize=2**16)
def name_key(name: str) -> str:
    """What two spellings of one class share: their `text_key`, and `3` for `3.0`."""
    key = text_key(name)
    number = unicodedata.normalize("NFKC", key).replace("\N{MINUS SIGN}", "-")
    if _NUMBER.fullmatch(number) and float(number).is_integer():
        return str(int(float(number)))
    return number if number.removeprefix("-").isdecimal() else key


@lru_cache(maxsize=2**12)
def domain_key(name: str) -> str:
    """What `Real World`, `Real_World` and `RealWorld` share."""
    return text_key(name).replace(" ", "").replace("_", "")


@lru_cache(maxsize=2**12)
def words(name: str) -> tuple[str, ...]:
    """The words of `seg_train`, `TrainImages` or `trainset2`, without their numbers."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=train)(?=set)|(?<=test)(?=set)", " ", name)
    return tuple(re.findall(r"[^\W\d_]+", spaced.casefold()))


def split_in(name: str) -> Split:
    """The one split that a name such as `train_labels` or `test-00000-of-00002` speaks of."""
    splits = {_SPLIT_WORDS[word] for word in words(name) if word in _SPLIT_WORDS}
    return splits.pop() if len(splits) == 1 else Split.NONE


def beside_split(name: str) -> tuple[str, ...]:
    """The words that say more than which split this is, and that it holds files."""
    return tuple(w for w in words(name) if w not in _SPLIT_WORDS and w not in _CONTAINER_WORDS)


def split_named(name: str) -> Split:
    """The split, if the name says nothing else: `Training Set`, but not `test_tube`."""
    return Split.NONE if beside_split(name) else split_in(name)


def is_container(name: str) -> bool:
    """Whether a name, like `images`, `batch_2` or `train`, tells nothing of what is pictured."""
    return "images" in words(name) or (bool(words(name)) and not beside_split(name))


def is_site(name: str) -> bool:
    return bool(_SITE.fullmatch(name_key(name)))


def is_date(name: str) -> bool:
    return bool(_DATE.fullmatch(name))


def is_text(name: str) -> bool:
    """False for a file's name whose bytes are not UTF-8."""
    return not re.search("[\ud800-\udfff]", name)
