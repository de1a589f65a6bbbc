"""What a run keeps on disk: the output folder, checkpoints and tile stores."""
