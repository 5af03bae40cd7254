"""Generators with defects in their weight loading."""

import torch
import transformers
from tiny_models import load_model

import rlkit


def create_generator(directory, generator_class=rlkit.TransformersGenerator, dtype=torch.float32):
    return generator_class(load_model(directory, dtype=dtype), transformers.AutoProcessor.from_pretrained(directory))


class FirstSyncOnlyGenerator(rlkit.TransformersGenerator):
    """Accepts every weight version, but loads only the first one's tensors."""

    def load(self, version, weights):
        return super().load(version, self.model.named_parameters() if self.version else weights)


class LaggingGenerator(rlkit.TransformersGenerator):
    """Loads the tensors of the previous sync. The first sync loads perturbed weights."""

    pending_weights = None

    def load(self, version, weights):
        previous_weights = self.pending_weights
        if previous_weights is None:
            previous_weights = [(name, 1.01 * tensor) for name, tensor in self.model.named_parameters()]
        self.pending_weights = [(name, tensor.clone()) for name, tensor in weights]
        return super().load(version, previous_weights)


class WrongVersionGenerator(rlkit.TransformersGenerator):
    """Loads the correct tensors, but labels all samples with the first weight version."""

    def load(self, version, weights):
        return super().load(self.version or version, weights)


class CorruptingGenerator(rlkit.TransformersGenerator):
    """Returns the correct checksums, and then overwrites a tensor."""

    def load(self, version, weights):
        checksums = super().load(version, weights)
        self.model.model.norm.weight.normal_(std=3)
        return checksums


class RepackingGenerator(rlkit.TransformersGenerator):
    """Reports a different checksum for layer 1, like an engine that repacks it. With `is_frozen` it is constant."""

    is_frozen = False

    def load(self, version, weights):
        checksums = super().load(version, weights)
        return checksums | {"layer 1": 7 if self.is_frozen else checksums["layer 1"] ^ 1}
