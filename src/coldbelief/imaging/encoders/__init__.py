"""Pretrained image models, from Hugging Face or a folder, as fixed sources of features."""

from coldbelief.imaging.encoders.encoder import Encoder, load_encoder

__all__ = ["Encoder", "load_encoder"]
