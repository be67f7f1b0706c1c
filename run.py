"""Runs an experiment: python run.py --gin_file=simclr.gin --mode=train_then_eval."""

from expkit.commands.cli import main

if __name__ == "__main__":
    main()
