"""MAML, with domains as its tasks: a step on the others should lower the risk on one."""

import torch
from pydantic import Field

from modekit.train.config.settings import Options
from modekit.train.config.space import log_uniform
from modekit.train.data.examples import Batch
from modekit.train.engine.method import Losses
from modekit.train.methods.shared.by_domain import ByDomain


class MAMLOptions(Options):
    inner_lr: float = Field(default=0.01, gt=0, description="alpha: the rate of the trial step")
    second_order: bool = Field(default=True, description="differentiate through the trial step")


class MAML(ByDomain):
    """Unlike in MLDG, only the risk after the trial step is lowered. Prediction takes no step."""

    paper = "Finn et al., MAML, ICML 2017; our reading for domains, with no reference check"
    Options = MAMLOptions
    space = {"inner_lr": log_uniform(1e-3, 0.1)}
    options: MAMLOptions

    def loss(self, batch: Batch) -> Losses:
        parts = self.parts(batch)
        *support, query = (parts[domain] for domain in self.shuffled_domains(batch.step))
        before = torch.stack([part.risk(self.classifier(part.images)) for part in support]).mean()
        options = self.options
        stepped = self.trial_step(before, options.inner_lr, second_order=options.second_order)
        return {"loss": query.risk(stepped(query.images)), "support_risk": before}
