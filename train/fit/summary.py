"""What a run says of itself before its first step."""

from pathlib import Path

from modekit.core.console import log
from modekit.core.errors import listing
from modekit.train.engine.training import Training
from modekit.train.hardware import distributed
from modekit.train.models.backbones import first_weights
from modekit.train.models.classifier import batch_norms


def warn_of_empty_statistics(training: Training) -> None:
    settings, backbone = training.settings, training.method.classifier.backbone
    from_scratch = not first_weights(settings)
    if settings.model.freeze_batch_norm and from_scratch and any(batch_norms(backbone)):
        log.warning(
            "The batch-norm statistics are frozen before any were learned, so nothing is "
            "normalised. From scratch, add --set model.freeze_batch_norm=false"
        )


def summarise(training: Training, out: Path) -> None:
    settings, classifier = training.settings, training.method.classifier
    steps, batch_size = training.steps, training.batches.sampler.batch_size
    device = f"{classifier.device} in {'bf16' if classifier.bfloat16_features else 'fp32'}"
    if distributed.world_size() > 1:
        device += f", as one of {distributed.world_size()} processes"
    assert settings.size
    model, optimizer = settings.model, settings.optimizer
    start = first_weights(settings) or "scratch"
    unit = "epoch" if settings.epochs == 1 else "epochs"
    length = f"{settings.epochs} {unit}, " if settings.epochs else ""
    log.info("Method: %s on %s, from %s", settings.method, settings.backbone, start)
    log.info("Size: %dx%d (%s), on %s", *settings.size, settings.fit, device)
    log.info(
        "Length: %s%d steps of %d images; %s at %g, %s",
        *(length, steps, batch_size, optimizer.name, optimizer.lr, optimizer.schedule),
    )
    if model.freeze_backbone:
        log.info("The backbone is frozen")
    elif optimizer.backbone_factor:
        log.info("The backbone learns at %g", optimizer.backbone_factor * optimizer.lr)
    used = (
        f"{name}={value}".lower()
        for name, value in settings.augment
        if value and (name, value) != ("crop", 1)
    )
    log.info("Augmentation: %s", listing(used) or "none")
    log.info("Run: %s", out)
