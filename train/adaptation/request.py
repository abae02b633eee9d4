"""What a user asked `adapt` for, and the settings that follow from it."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from modekit.core.console import command_line
from modekit.core.errors import InputError, explain, listing
from modekit.core.run import Run
from modekit.train.config.compare import require_same
from modekit.train.config.layers import is_general, merge
from modekit.train.config.settings import Flat, Fraction, Options, Settings, Weight
from modekit.train.fit.recipe import inherited_settings
from modekit.train.methods.registry import PROBE, resolve
from modekit.train.styles.families.registry import FAMILIES

_RECIPE = {"method": "mode-x", "share": 0.5, "beta": 0.5, "steps": 200, "batch_size": 64}
_RECIPE |= {"select_by": "last", "evaluate_every": 100}
_FOR_DINOV2 = {"steps": 100, "batch_size": 32}  # about half the time of the default training
_LR_FACTOR = 3  # on that of --init, as the images are new
_OF_THE_PARENT = (
    *("method", "mechanism", "init", "target", "sources"),
    *("backbone", "size", "fit", "interpolation", "select_by", "swad.", "epochs", "consistency"),
)


class AdaptOptions(Options):
    most_images: int = Field(default=2000, ge=50, description="the most images of the site to use")
    threshold: Fraction = Field(default=0.8, description="the least confidence of a pseudo-label")
    site_weight: Weight = Field(default=1, description="the weight of the site's loss")
    parent_weight: Fraction = Field(
        default=0.5, description="the parent's share of the final weights"
    )
    site_styles: bool = Field(default=True, description="the site's images are MODE's providers")


class Request(BaseModel):
    """As `run.json` keeps it, with absolute paths. `inputs` is a digest of what they held.

    An adaptation that an earlier release began has no `portfolio`, and ends as it would have.
    """

    parent: str | None
    target: str | None
    teacher: str | None
    labels: str | None
    data: str | None
    given: Flat
    reading: dict[str, Any] = {}
    inputs: str | None = None
    portfolio: bool = False

    @property
    def trains(self) -> bool | None:
        """Whether steps were asked for, or none. None leaves it to the evidence."""
        return str(self.given["steps"]) != "0" if "steps" in self.given else None

    def options(self) -> AdaptOptions:
        own = {key: v for key, v in self.given.items() if key in AdaptOptions.model_fields}
        try:
            return AdaptOptions(**own)
        except ValidationError as error:
            raise InputError(f"Bad setting: {explain(error)}.") from error

    def settings(self, parent: Settings, sources: tuple[str, ...], adapted: bool) -> Settings:
        """`adapted` says whether the parent is, so that its learning rate is for this already."""
        given = {key: v for key, v in self.given.items() if key not in AdaptOptions.model_fields}
        if self.trains is False:
            del given["steps"]
        if fixed := [key for key in given if key.startswith(_OF_THE_PARENT)]:
            raise InputError(f"adapt does not let you set {listing(fixed)}.")
        data = {key: value for key, value in parent.flat().items() if key.startswith("data.")}
        inherited = data | inherited_settings(parent, {"method": "erm"})
        inherited = {key: value for key, value in inherited.items() if is_general(key)}
        inherited |= {"init": self.parent, "sources": sources, "seed": parent.seed}
        if parent.method == PROBE:
            return resolve(merge(inherited, {"method": "probe"}, given))
        if not adapted:
            inherited["optimizer.lr"] *= _LR_FACTOR
        if families := [name for name in parent.options.get("families", ()) if name in FAMILIES]:
            inherited |= {"families": families, "keep": parent.options["keep"]}
            inherited["geometry"] = parent.options.get("geometry", ())
        shorter = _FOR_DINOV2 if parent.backbone == "dinov2" and self.portfolio else {}
        return resolve(merge(inherited, _RECIPE, shorter, given))

    def resumed(self, run: Run) -> "Request":
        """The run's own request. Whatever is given again must agree with it."""
        if not (asked := run.manifest().adapt):
            raise InputError(f"'modekit adapt' did not begin {run.path}. Give another --out.")
        stored = Request.model_validate(asked)
        old, new = (
            each.model_dump(exclude={"given", "data", "reading", "portfolio"})
            | each.given
            | each.reading
            for each in (stored, self)
        )
        again = {key: str(value) for key, value in new.items() if value is not None}
        require_same(run.path, {key: str(old.get(key, "not given")) for key in again}, again)
        moved = {"data": self.data or stored.data, "given": stored.given | self.given}
        return stored.model_copy(update=moved)


def resume_command(out: Path) -> str:
    return command_line(["modekit", "adapt", "--out", out, "--resume"])
