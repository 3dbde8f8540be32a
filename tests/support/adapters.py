"""PEFT itself writes the adapters that the tests merge."""

import torch

from support.hub_models import logits_of, pretrained


def save_adapter(base, folder, vocabulary=None, **settings):
    """Save an adapter whose trainable tensors are all perturbed, and return the logits of PEFT's unmerged model."""
    import peft

    torch.manual_seed(0)
    model = pretrained(base)
    if vocabulary:
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
    model = peft.get_peft_model(model, peft.LoraConfig(**{"r": 2, "lora_alpha": 3, **settings})).eval()
    with torch.no_grad():
        for parameter in (each for each in model.parameters() if each.requires_grad):
            parameter.add_(0.1 * torch.randn(parameter.shape))
    model.save_pretrained(folder)
    return logits_of(model)
