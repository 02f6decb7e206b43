"""The silent recorder, and the initialisation that ``BasicModel`` applies."""

from __future__ import annotations

from torch import nn


class FakeRecorder:
    """A recorder that drops every message. Any object with a ``print`` method is a recorder.

    Examples
    --------
    >>> from fitvision.basic_model import FakeRecorder
    >>> FakeRecorder().print("unseen")
    """

    def print(self, *x: object) -> None:
        """Do nothing."""


def weigth_init(m: nn.Module) -> None:
    """Initialise one layer; use it as ``model.apply(weigth_init)``.

    Conv2d gets Xavier-uniform weights and biases of 0.1; BatchNorm2d, 1 and 0; Linear, normal
    weights with a deviation of 0.01, and 0. Other layers, and lazy ones, are left alone.

    Parameters
    ----------
    m : torch.nn.Module
        The layer.

    Examples
    --------
    >>> from torch import nn
    >>> from fitvision.basic_model import weigth_init
    >>> nn.Linear(2, 2).apply(weigth_init).bias.tolist()
    [0.0, 0.0]
    """
    if not isinstance(m, nn.Conv2d | nn.BatchNorm2d | nn.Linear):
        return
    if m.weight is None or nn.parameter.is_lazy(m.weight):
        return
    if isinstance(m, nn.Conv2d):
        nn.init.xavier_uniform_(m.weight)
    elif isinstance(m, nn.Linear):
        nn.init.normal_(m.weight, 0, 0.01)
    else:
        nn.init.ones_(m.weight)
    if m.bias is not None:
        nn.init.constant_(m.bias, 0.1 if isinstance(m, nn.Conv2d) else 0)
