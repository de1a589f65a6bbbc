"""Several multilevel networks that answer as one."""

from collections.abc import Sequence

import torch
from pydantic import Field
from torch import Tensor, nn

from wsi_engine.model.networks.base import Arguments, Network
from wsi_engine.model.networks.timm_based import Multilevel, MultilevelArguments


class EnsembleArguments(Arguments):
    members: tuple[MultilevelArguments, ...] = Field(min_length=2, max_length=16)


class Ensemble(Network):
    """The mean of its members' logits, which is one last layer over all their features."""

    def __init__(self, arguments: EnsembleArguments) -> None:
        super().__init__()
        self.arguments = arguments
        members = [Multilevel(each) for each in arguments.members]
        self.head = nn.Linear(sum(member.head.in_features for member in members), arguments.classes)
        for member in members:
            del member.head
        self.members = nn.ModuleList(members)

    @classmethod
    def of(cls, members: Sequence[Multilevel]) -> "Ensemble":
        arguments = tuple(member.arguments for member in members)
        ensemble = cls(EnsembleArguments(classes=arguments[0].classes, members=arguments))
        weights = nn.ModuleDict({"members": nn.ModuleList(members)}).state_dict()
        for name in ("weight", "bias"):
            parts = [weights.pop(f"members.{index}.head.{name}") / len(members) for index in range(len(members))]
            weights[f"head.{name}"] = torch.cat(parts, dim=1) if name == "weight" else torch.stack(parts).sum(dim=0)
        ensemble.load_state_dict(weights)
        return ensemble

    def embed(self, tiles: Tensor) -> Tensor:
        return torch.cat([member.embed(tiles) for member in self.members if isinstance(member, Network)], dim=1)
