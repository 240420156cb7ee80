"""The `prep` command, one file per verb."""
