"""Files from the Hugging Face hub, or soon the cause why there are none."""

import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from huggingface_hub import (
    HfFileMetadata,
    constants,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    try_to_load_from_cache,
)
from huggingface_hub.errors import (
    EntryNotFoundError,
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    OfflineModeIsEnabled,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)

from modekit.core.console import log
from modekit.core.errors import ModekitError, listing

_SECONDS_TO_ANSWER = 15
_PAUSES = (1, 3)  # between the tries at a hub that is down
_SECONDS_DOWN = 60  # for which the other backbones of a search need not find it out again

_outages: dict[str, tuple[float, str]] = {}


class HubError(ModekitError):
    """The hub gives no file. The message is the cause, as a clause."""


def cached(repository: str, names: Sequence[str], revision: str | None) -> Path | None:
    """The first of the files that is on this machine."""
    found = (try_to_load_from_cache(repository, name, revision=revision) for name in names)
    return next((Path(each) for each in found if isinstance(each, str)), None)


def fetch(repository: str, names: Sequence[str], revision: str | None) -> Path:
    """The first of the files that the repository has. Only a missing file leads to the next."""
    for position, name in enumerate(names):
        known = try_to_load_from_cache(repository, name, revision=revision)
        if isinstance(known, str):
            return Path(known)
        if known is not None and cached(repository, names[position:], revision):
            continue  # the hub has said before that it lacks this one
        try:
            found = _look_up(repository, name, revision)
        except HubError as error:
            if (other := cached(repository, names, revision)) is None:
                raise
            log.warning("Using %s of %s this time, as %s", other.name, repository, error)
            return other
        if found is None:
            with suppress(EntryNotFoundError):  # so that the cache notes it
                hf_hub_download(repository, name, revision=revision)
            continue
        if found.size and name != "config.json":
            log.info("Downloading %.1f MB from %s", found.size / 1e6, repository)
        return Path(hf_hub_download(repository, name, revision=revision))
    raise HubError(f"{repository} has none of the files {listing(names)}")


def _look_up(repository: str, name: str, revision: str | None) -> HfFileMetadata | None:
    """None for a missing file. A download would retry for a minute, and then blame the cache."""
    hub, pauses = constants.ENDPOINT, list(_PAUSES)
    if hub in _outages and time.monotonic() < _outages[hub][0]:
        raise HubError(_outages[hub][1])
    while True:
        start = time.monotonic()
        try:
            url = hf_hub_url(repository, name, revision=revision, endpoint=hub)
            return get_hf_file_metadata(url, timeout=_SECONDS_TO_ANSWER)
        except Exception as error:  # the HTTP library differs between the client's versions
            if _is_missing(error):
                return None
            if refusal := _refusal(error, hub, repository, revision):
                raise HubError(refusal) from error
            if not pauses or time.monotonic() - start > _SECONDS_TO_ANSWER / 3:
                _outages[hub] = time.monotonic() + _SECONDS_DOWN, _outage(error, hub)
                raise HubError(_outages[hub][1]) from error
        time.sleep(pauses.pop(0))


def _is_missing(error: Exception) -> bool:
    """By its status, as a mirror may leave out the header that the client goes by."""
    if isinstance(error, RepositoryNotFoundError | RevisionNotFoundError):
        return False
    return isinstance(error, HfHubHTTPError) and error.response.status_code == 404


def _refusal(error: Exception, hub: str, repository: str, revision: str | None) -> str | None:
    """The cause, if another try would not help."""
    if isinstance(error, OfflineModeIsEnabled):
        return "they are not on this machine, and HF_HUB_OFFLINE is set"
    if isinstance(error, HFValidationError):
        return f"'{repository}' is not a name of the form OWNER/NAME"
    if isinstance(error, GatedRepoError):
        return f"it is gated: accept its terms at {hub}/{repository}, and set HF_TOKEN"
    if isinstance(error, RepositoryNotFoundError):
        return f"{hub} has no repository {repository}, or a private one that needs HF_TOKEN"
    if isinstance(error, RevisionNotFoundError):
        return f"{hub} has no revision {revision} of {repository}"
    if isinstance(error, HfHubHTTPError):
        status = error.response.status_code
        if status < 500 and status not in (408, 429):
            return f"{hub} refuses {repository} (HTTP {status}): check HF_TOKEN, and any proxy"
    return None


def _outage(error: Exception, hub: str) -> str:
    if isinstance(error, HfHubHTTPError):
        return f"{hub} is down or busy (HTTP {error.response.status_code})"
    if "Timeout" in type(error).__name__:
        return f"{hub} did not answer within {_SECONDS_TO_ANSWER:g} seconds"
    return f"{hub} cannot be reached ({error})"
