"""Hashes of an encoder's weights, by which a saved model knows the encoder that it was trained with."""

import hashlib
from collections.abc import Iterator, Mapping

from torch import Tensor, nn

from coldbelief.imaging.tile_cache import digest_of

# Masks are not used, and nor is ViT's pooler. Both are random where the checkpoint has none.
_UNUSED = ("mask_token", "pooler.dense.")


def weights_digest(model: nn.Module) -> str:
    """Hash the weights whatever their names and their order, since those change with the library's version."""
    tensors = dict(model.named_parameters()) | {name: each for name, each in model.named_buffers() if "running" in name}
    used = (tensor for name, tensor in tensors.items() if not any(part in name for part in _UNUSED))
    hashes = sorted(digest_of({"": tensor.detach()}) for tensor in used)
    return hashlib.sha256("".join(hashes).encode()).hexdigest()


def format_1_digests(model: nn.Module) -> Iterator[str]:
    """Yield the hashes that a file of format 1 may hold. They followed the order of the weights."""
    weights = model.state_dict()
    yield digest_of(weights, leaving_out=("pooler.",))
    yield digest_of(_in_order_of_5_0(weights), leaving_out=("pooler.",))


def _in_order_of_5_0(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """In transformers 5.0, a ViT's positions followed its tokens, and each block ended with its two normalisations."""
    names = list(weights)

    def place(name: str) -> float:
        block, is_normalisation, _ = name.partition(".layernorm_")
        if is_normalisation:
            earlier = [other for other in names if other.startswith(f"{block}.")]
        elif name == "embeddings.position_embeddings":
            earlier = [name, *(other for other in names if other.endswith(("_token", "_tokens")))]
        else:
            return names.index(name)
        return max(map(names.index, earlier)) + 0.5

    return {name: weights[name] for name in sorted(names, key=place)}
