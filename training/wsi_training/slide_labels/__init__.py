"""Learning from slide labels alone: embed, fit attention heads on folds, measure, and write a model folder."""
