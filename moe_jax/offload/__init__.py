"""The expert cache, which keeps some experts in memory and reads the others from disk."""
