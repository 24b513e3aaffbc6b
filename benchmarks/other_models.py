"""Three steps of other families than the field's, which show how far the gains carry."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from field_models import image_model
from workloads import Workload


class Translator(nn.Module):
    """The shape of BART-base."""

    def __init__(self) -> None:
        import transformers

        super().__init__()
        half = {"layers": 6, "attention_heads": 12, "ffn_dim": 3072}
        sizes = {f"{side}_{name}": half[name] for side in ("encoder", "decoder") for name in half}
        config = transformers.AutoConfig.for_model("bart", d_model=768, **sizes)
        self.model: Any = transformers.AutoModelForSeq2SeqLM.from_config(config)

    def forward(self, source: Tensor, target: Tensor) -> Any:
        return self.model(input_ids=source, labels=target).loss


class GraphAttention(nn.Module):
    def __init__(self) -> None:
        from torch_geometric.nn import GAT  # type: ignore[import-untyped]

        super().__init__()
        self.layers = GAT(64, 256, 3, 10, dropout=0.1, heads=8, add_self_loops=False)

    def forward(self, features: Tensor, edges: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(self.layers(features, edges), labels)


def graph(nodes: int = 20_000) -> tuple[Tensor, ...]:
    edges = torch.randint(nodes, (2, 10 * nodes))
    return torch.randn(nodes, 64), edges, torch.randint(10, (nodes,))


OTHERS = {
    "bart": Workload(
        Translator,
        lambda: (torch.randint(3, 50_000, (16, 256)), torch.randint(3, 50_000, (16, 128))),
        clip=1.0,
    ),
    "regnet": image_model("regnety_016", 64, 224, torch.channels_last, None),
    "gat": Workload(GraphAttention, graph, bf16=False, has_small_update=True),
}
