"""Run folders, and loading a model from one."""
