"""The `moe-jax` command: one thin module per subcommand."""
