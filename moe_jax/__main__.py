from moe_jax.cli.main import main

main()
