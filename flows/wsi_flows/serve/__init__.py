"""The Prefect server and runner that `flows serve` and `flows watch` keep running."""
