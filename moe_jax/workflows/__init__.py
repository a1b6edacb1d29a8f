"""Jobs that join the other parts: sweeps, profiles and augmentation."""
