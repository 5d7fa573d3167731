"""The torch.distributed backend "ring"."""
