"""Compose and validate the config, then call a task. Nothing else knows Hydra."""
