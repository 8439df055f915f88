"""Networks and losses: plain torch modules, tensors in and out."""
