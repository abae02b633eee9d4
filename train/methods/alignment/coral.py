"""Deep CORAL: the domains' features should have one mean and one covariance."""

from torch import Tensor

from modekit.train.methods.shared.discrepancy import Aligned, mean_squared_gap
from modekit.train.methods.shared.domains import Groups


def misalignment(features: Tensor, groups: Groups) -> Tensor:
    """The mean squared gap between two domains' means, plus that between their covariances.

    It is averaged over the pairs of domains that have two images or more. The covariances'
    inner products come from those between images, so no matrix of features by features is made.
    """
    means, width = groups.means(features), features.shape[1]
    centred = features - groups.members @ means
    shares = groups.members / (groups.sizes - 1).clamp(min=1)
    products = (
        means @ means.T / width + shares.T @ (centred @ centred.T).square() @ shares / width**2
    )
    return mean_squared_gap(products, groups.sizes >= 2)


class CORAL(Aligned):
    paper = "Sun and Saenko, Deep CORAL, ECCV Workshops 2016; with the means, as in DomainBed"

    def discrepancy(self, features: Tensor, groups: Groups) -> Tensor:
        return misalignment(features, groups)
