"""MLDG: a step on one domain should also lower the risk on another."""

from itertools import cycle

import torch
from pydantic import Field

from modekit.train.config.settings import Count, Options, Weight
from modekit.train.config.space import choice, log_uniform
from modekit.train.data.examples import Batch
from modekit.train.engine.lookahead import TrialNetwork
from modekit.train.engine.method import Losses, Setup
from modekit.train.engine.update import Gradients, Updater
from modekit.train.methods.shared.by_domain import ByDomain


class MLDGOptions(Options):
    beta: Weight = Field(default=1, description="the weight of the risk after the trial step")
    held_out: Count = Field(default=2, description="meta-test domains; one is always left to train")


class MLDG(ByDomain):
    """First order: the gradient after the trial step is taken as one at the present weights."""

    paper = "Li et al., Learning to Generalize: Meta-Learning for Domain Generalization, AAAI 2018"
    Options = MLDGOptions
    space = {"beta": log_uniform(0.1, 10), "held_out": choice(1, 2)}
    options: MLDGOptions

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._trial_lr = setup.settings.optimizer.lr

    def loss(self, batch: Batch) -> Losses:
        risks = [part.risk(self.classifier(part.images)) for part in self.parts(batch)]
        return {"loss": torch.stack(risks).mean()}

    def step(self, batch: Batch, update: Updater) -> Losses:
        parts = self.parts(batch)
        order = [parts[domain] for domain in self.shuffled_domains(batch.step)]
        held_out, beta = min(self.options.held_out, self.domains - 1), self.options.beta
        total: Gradients = {}
        risks = []
        for train, test in zip(order[:-held_out], cycle(order[-held_out:])):
            before = train.risk(self.classifier(train.images))
            first = update.gradients(before)
            after = test.risk(self._after_adam_step(first)(test.images))
            for weight, second in update.gradients(after).items():
                total[weight] = total.get(weight, 0) + first[weight].add(second, alpha=beta)
            risks.append(torch.stack([before, after]))
        update.apply({weight: gradient / self.domains for weight, gradient in total.items()})
        before, after = torch.stack(risks).mean(0)
        return {"loss": before + beta * after, "meta_train_risk": before, "meta_test_risk": after}

    def _after_adam_step(self, gradients: Gradients) -> TrialNetwork:
        """A new Adam's first step moves each weight by the learning rate."""
        moved = {
            name: weight.addcdiv(step, step.abs() + 1e-8, value=-self._trial_lr)
            for name, weight in self.classifier.named_parameters()
            if (step := gradients.get(weight)) is not None
        }
        return TrialNetwork(self.classifier, moved)
