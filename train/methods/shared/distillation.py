"""Learning a teacher's answers (Hinton, Vinyals and Dean, 2015)."""

from torch import Tensor
from torch.nn import functional as F


def distillation_loss(logits: Tensor, answers: Tensor, temperature: float) -> Tensor:
    """KL(teacher || student), both softened, times the temperature squared.

    `answers` are the teacher's probabilities, all above zero.
    """
    student, teacher = ((each / temperature).log_softmax(dim=1) for each in (logits, answers.log()))
    return temperature**2 * F.kl_div(student, teacher, reduction="batchmean", log_target=True)
