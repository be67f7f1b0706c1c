"""The stages of simclr_paper.gin."""
