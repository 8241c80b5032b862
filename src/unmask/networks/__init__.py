"""The transformer, pretrained models, devices and precision."""
